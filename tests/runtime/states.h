#pragma once

#include <gmock/gmock.h>

#include <shardwright/shardwright.h>

#include "tests/support/scratch.h"

namespace shardwright::test {

using Floats = std::vector<float>;
using Names = std::vector<std::string>;

/// A float32 tensor with these elements; a vector unless `shape` says otherwise.
inline Tensor floats(const Floats& elements, const Shape& shape = {}) {
  Tensor tensor = Tensor::empty(shape.empty() ? Shape{std::ssize(elements)} : shape);
  std::ranges::copy(elements, tensor.values<float>().begin());
  return tensor;
}

inline Floats floats_of(const Value& tensor) {
  const auto* sharded = tensor.get_if<ShardedTensor>();
  const Tensor dense = (sharded != nullptr ? sharded->local() : tensor.as<Tensor>()).clone();
  return {dense.values<float>().begin(), dense.values<float>().end()};
}

inline Names keys_of(const Dict& dict) {
  Names keys;
  for (const DictItem& item : dict) keys.push_back(item.key.as<std::string>());
  return keys;
}

/// One rank's rows of a float32 tensor, zeroed.
inline ShardedTensor rows(const Shape& shape, int rank = 0, int ranks = 1) {
  return ShardedTensor::zeros(shape, DType::float32, {Mesh::line(ranks), {Shard{0}}}, rank);
}

/// A tree of modules with a parameter of one element under each dotted name.
inline std::shared_ptr<Module> module_of(const std::vector<std::pair<std::string, float>>& values) {
  auto root = std::make_shared<Module>();
  std::map<std::string, std::shared_ptr<Module>> made;
  for (const auto& [name, value] : values) {
    std::shared_ptr<Module> owner = root;
    std::size_t begin = 0;
    for (std::size_t dot; (dot = name.find('.', begin)) != std::string::npos; begin = dot + 1) {
      std::shared_ptr<Module>& child = made[name.substr(0, dot)];
      if (!child) {
        child = owner->register_module(name.substr(begin, dot - begin), std::make_shared<Module>());
      }
      owner = child;
    }
    owner->register_parameter(name.substr(begin), floats({value}));
  }
  return root;
}

inline LoadOptions with_policy(std::string_view yaml) {
  return {.policy = Policy::parse(yaml, "rules.yaml")};
}

/// A test that saves checkpoints into a directory of its own.
class WithCheckpoints : public testing::Test {
 protected:
  std::string new_path(std::string_view extension = "") {
    return scratch_.path(std::to_string(paths_++) + std::string(extension));
  }
  std::string saved(const Dict& state, std::string_view extension = "") {
    std::string path = new_path(extension);
    save(state, path, {.sync = false});
    return path;
  }

 private:
  Scratch scratch_;
  int paths_ = 0;
};

}  // namespace shardwright::test
