// One rank's real planning, for a native checkpoint of which only the index exists.
#include <fmt/format.h>

#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/store/forwarding_store.h"
#include "runtime/jobs/load/load.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree_codec.h"
#include "tests/bench/measure.h"

namespace shardwright::bench {
namespace {

// Llama 3.1 405B has 126 such layers. Its weights are bfloat16, and Adam's moments float32.
Dict training_state(int layers, const std::function<Value(const Shape&, DType)>& make) {
  constexpr std::int64_t kHidden = 16384, kInner = 53248, kKeys = 1024, kWords = 128256;
  const std::map<std::string, Shape> layer{
      {"self_attn.q_proj", {kHidden, kHidden}}, {"self_attn.k_proj", {kKeys, kHidden}},
      {"self_attn.v_proj", {kKeys, kHidden}},   {"self_attn.o_proj", {kHidden, kHidden}},
      {"mlp.gate_proj", {kInner, kHidden}},     {"mlp.up_proj", {kInner, kHidden}},
      {"mlp.down_proj", {kHidden, kInner}},     {"input_layernorm", {kHidden}},
      {"post_attention_layernorm", {kHidden}}};
  Dict model;
  Dict moments;
  List names;
  const auto add = [&](const std::string& name, const Shape& shape) {
    model[name] = make(shape, DType::bfloat16);
    moments[name] = Dict{{"step", 1000},
                         {"exp_avg", make(shape, DType::float32)},
                         {"exp_avg_sq", make(shape, DType::float32)}};
    names.emplace_back(name);
  };
  add("model.embed_tokens.weight", {kWords, kHidden});
  for (int n = 0; n < layers; ++n) {
    for (const auto& [part, shape] : layer)
      add(fmt::format("model.layers.{}.{}.weight", n, part), shape);
  }
  add("model.norm.weight", {kHidden});
  add("lm_head.weight", {kWords, kHidden});
  return {{"model", std::move(model)},
          {"optimizer",
           Dict{{"state", std::move(moments)},
                {"param_groups", List{Dict{{"lr", 1e-4}, {"params", std::move(names)}}}}}}};
}

std::string make_index(int layers, int ranks) {
  native::Tables tables{.id = 1,
                        .files = std::vector<native::FileRow>(ranks),
                        .shardings = {{Mesh::line(ranks), {Shard{0}}}}};
  std::map<std::pair<Shape, DType>, std::int64_t> counts;
  const Dict state = training_state(layers, [&](const Shape& shape, DType dtype) {
    ++counts[{shape, dtype}];
    return StoredTensor(make_defective_entry(dtype, shape, ""));
  });
  BinaryWriter tree;
  const auto number = [&](const Value& tensor) {
    tables.tensors.push_back({dtype_of(tensor), shape_of(tensor), Role::plain, 0});
    return tables.tensors.size() - 1;
  };
  encode_tree(state, number, tree);
  tables.tree = tree.take();
  for (int rank = 0; rank < ranks; ++rank) {
    native::FileRow& row = tables.files[rank];
    for (const auto& [form, count] : counts)
      row[form.second].size += count * numel(tables.shardings[0].boxes(form.first, rank)[0].shape) *
                               size_of(form.second);
    for (std::int64_t end = 4096; auto& [dtype, extent] : row) {
      extent = {end, extent.size, end + extent.size};
      end += 2 * extent.size;
    }
  }
  return native::encode_tables(tables);
}

// Every file is there, and long enough.
class ImaginedFiles final : public ForwardingStore {
 public:
  PathKind kind(const std::string& /*path*/) override { return PathKind::file; }
  std::unique_ptr<File> open(const std::string& path) override {
    ++opens;
    return std::make_unique<ImaginedFile>(path);
  }

  std::atomic<int> opens = 0;

 private:
  struct ImaginedFile final : File {
    explicit ImaginedFile(std::string path) : name(std::move(path)) {}
    const std::string& path() const override { return name; }
    std::int64_t size() const override { return std::int64_t{1} << 60; }
    std::uint64_t version() const override { return 0; }
    void read(std::int64_t, std::span<std::byte>) const override {
      throw IoError("planning has read payload");
    }

    std::string name;
  };
};

}  // namespace

Json simulate_plan(const Json& request) {
  const std::string index = make_index(request.at("layers"), request.at("saved_on"));
  const int rank = request.at("rank");
  const Sharding rows(Mesh::line(request.at("loaded_on")), {Shard{0}});
  const Sharding saved(Mesh::line(request.at("saved_on")), {Shard{0}});
  std::deque<std::byte> addresses;  // Never written. Targets at one address would be tied.
  std::set<int> needed_files;
  std::int64_t tensors = 0;
  Dict target = training_state(request.at("layers"), [&](const Shape& shape, DType dtype) {
    ++tensors;
    const Box box = rows.boxes(shape, rank)[0];
    for (const RankBox& shard : saved.overlapping(shape, box)) needed_files.insert(shard.rank);
    return ShardedTensor::from_local(
        shape, dtype, rows, rank, {Tensor::from_blob(&addresses.emplace_back(), box.shape, dtype)});
  });
  ImaginedFiles files;
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  Json result = measure({}, [&] {
    constexpr std::string_view kPlanned = "the plan is ready";
    try {
      load_catalog(
          files, [&](Job&) { return open_native_tables(index, "index.h5"); }, {&target}, "",
          {.threads = 1}, [&](const LoadReport&) { throw Error(std::string(kPlanned)); });
    } catch (const Error& error) {
      if (error.what() != kPlanned) throw;
    }
  });
  result.update({{"tensors", tensors},
                 {"index", index.size()},
                 {"opens", files.opens.load()},
                 {"needed_files", needed_files.size()}});
  return result;
}

}  // namespace shardwright::bench
