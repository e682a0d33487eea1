#include <shardwright/data_parallel.h>

#include "runtime/group/communicator.h"
#include "runtime/group/reduce.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The Tensors anywhere in a dict, once it is known that every rank has the same names in the same
// order.
std::vector<Tensor> replicas_in(const Dict& named, const Group& group) {
  std::vector<Tensor> replicas;
  std::string names;
  walk(Value(named), [&](const std::string& name, const Value& node) {
    if (!node.is<Tensor>()) return true;
    replicas.push_back(node.as<Tensor>());
    names += quote(name);
    return false;
  });
  group.communicator().agree(
      "comparing replicas", [&] { return digest_of(names); },
      [](const auto&, int rank, const auto&) {
        fail<MismatchError>("DataParallel: ranks 0 and {} hold tensors of different names", rank);
      });
  return replicas;
}

}  // namespace

DataParallel::DataParallel(std::shared_ptr<Module> module, Group group) : group_(std::move(group)) {
  register_module("module", std::move(module));
  for (const Tensor& parameter : replicas_in(named_parameters(), group_))
    group_.broadcast(parameter);
  sync_buffers();
}

void DataParallel::sync_buffers() const {
  for (const Tensor& buffer : replicas_in(named_buffers(), group_)) group_.broadcast(buffer);
}

void DataParallel::average_gradients(const Dict& gradients) const {
  for (const Tensor& gradient : replicas_in(gradients, group_)) average(group_, gradient);
}

std::shared_ptr<Module> DataParallel::copy() const { return std::make_shared<DataParallel>(*this); }

}  // namespace shardwright
