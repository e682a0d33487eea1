#include <unordered_map>

#include "formats/annex.h"
#include "formats/file_writer.h"
#include "formats/foreign_writers.h"
#include "formats/hdf5/skeleton.h"
#include "formats/hdf5/visible_tree.h"
#include "shard/tree.h"

namespace shardwright {
namespace hdf5 {
namespace {

class GroupWriter {
 public:
  GroupWriter(const std::string& path, std::int64_t payload)
      : skeleton_(path, payload, Skeleton::Order::creation) {}

  void add(const Dict& group, const std::string& path) {
    for (const auto& [key, child] : group) {
      const std::string name = path + key.as<std::string>();
      if (const auto* tensor = child.get_if<StoredTensor>()) {
        add_tensor(name, tensor->entry());
      } else {
        skeleton_.add_group(name);
        add(child.as<Dict>(), name + "/");
      }
    }
    for (const auto& [key, value] : group.attributes()) {
      const auto* pair = key.get_if<Tuple>();
      skeleton_.set_attribute(path + (pair != nullptr ? (*pair)[0].as<std::string>() : "."),
                              (pair != nullptr ? (*pair)[1] : key).as<std::string>(), value);
    }
  }

  FileLayout finish(std::string annex) {
    skeleton_.set_attribute("/", std::string(kAnnexName), Bytes{std::move(annex)});
    FileLayout layout = skeleton_.finish();
    layout.regions = std::move(regions_);
    return layout;
  }

 private:
  void add_tensor(const std::string& name, const EntryPtr& entry) {
    if (const auto first = first_names_.emplace(entry.get(), name); !first.second) {
      return skeleton_.add_hard_link(name, first.first->second);
    }
    const std::int64_t offset = skeleton_.add_dense(name, entry->dtype, entry->shape);
    if (numel(entry->shape) > 0) regions_.push_back({offset, {{entry, Box::whole(entry->shape)}}});
  }

  Skeleton skeleton_;
  std::vector<Region> regions_;
  std::unordered_map<const Entry*, std::string> first_names_;
};

}  // namespace
}  // namespace hdf5

std::unique_ptr<Writer> make_plain_hdf5_writer(const WriteRequest& request) {
  const Value visible = hdf5::visible_tree(request.catalog.root, request.path);
  std::int64_t payload = 0;
  for (const NamedEntry& tensor : stored_tensors(visible))
    payload += numel(tensor.entry->shape) * size_of(tensor.entry->dtype);
  hdf5::GroupWriter writer(request.path, payload);
  writer.add(visible.as<Dict>(), "/");
  return std::make_unique<FileWriter>(
      request, writer.finish(encode_annex(request.catalog, hdf5::outline_with_attributes(visible),
                                          request.path)));
}

}  // namespace shardwright
