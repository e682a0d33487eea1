#include "formats/deepspeed/stage_0.h"

#include <algorithm>
#include <unordered_map>

#include "formats/common/ranks/replicas.h"
#include "formats/deepspeed/flat_buffer.h"
#include "formats/deepspeed/master_weights.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::frameworks {
namespace {

struct NamedWeight {
  Value name;
  EntryPtr entry;
};

// What one master stands for: a weight, or under the fused optimizers a whole group of them.
struct Mirrored {
  EntryPtr whole;
  std::vector<NamedWeight> weights;
};

// In the model's order, and tied ones once.
std::vector<Mirrored> separate_weights(const Field& file) {
  Dict buffers;
  for (const Field& name : file["buffer_names"].items()) buffers[name.value()] = true;
  std::unordered_map<EntryPtr, int> uses;
  std::vector<Mirrored> weights;
  for (const auto& [name, value] : file["module"].dict()) {
    if (!value.is<StoredTensor>() || buffers.contains(name)) continue;
    const EntryPtr& entry = value.as<StoredTensor>().entry();
    if (!is_roundable(entry->dtype) || ++uses[entry] > 1) continue;
    Mirrored& own = weights.emplace_back();
    own.whole = entry;
    own.weights.push_back({name, entry});
  }
  return weights;
}

// A fused optimizer makes a group's weights views of one buffer, so they abut in the file.
std::vector<Mirrored> joined_weights(const Field& file) {
  std::vector<std::pair<Piece, NamedWeight>> stored;
  for (const Mirrored& one : separate_weights(file)) {
    const std::optional<Piece> piece = sole_piece(*one.whole, Box::whole(one.whole->shape));
    if (piece && is_row_major(*piece)) stored.emplace_back(*piece, one.weights[0]);
  }
  std::ranges::sort(stored, {}, [](const auto& item) {
    return std::pair(item.first.source.file->encoding, item.first.offset);
  });
  std::vector<Mirrored> runs;
  for (auto next = stored.begin(); next != stored.end();) {
    const Piece& first = next->first;
    const DType dtype = first.conversion.stored();
    Mirrored& run = runs.emplace_back();
    std::int64_t count = 0;
    do {
      count += numel(next->second.entry->shape);
      run.weights.push_back(next->second);
    } while (++next != stored.end() && next->first.source.file == first.source.file &&
             next->first.conversion.stored() == dtype &&
             next->first.offset == first.offset + count * size_of(dtype));
    const Strides strides{size_of(dtype)};
    run.whole =
        make_entry(dtype, {count}, {first.source, first.offset, strides, first.conversion.ops});
  }
  return runs;
}

class Stage0Reader {
 public:
  Stage0Reader(PayloadReader& payload, const Field& file)
      : file_(file),
        is_fused_(file["optimizer"]["fp32_groups_flat"]),
        mirrored_(is_fused_ ? joined_weights(file) : separate_weights(file)) {
    for (const Field& group :
         file["optimizer"][is_fused_ ? "fp32_groups_flat" : "fp32_groups"].items())
      masters_.push_back(is_fused_ ? std::vector{group} : group.items());
    std::vector<std::vector<EntryPtr>> groups;
    for (const std::vector<Field>& group : masters_) {
      std::vector<EntryPtr>& entries = groups.emplace_back();
      for (const Field& master : group) entries.push_back(master.tensor());
    }
    std::vector<EntryPtr> weights;
    for (const Mirrored& one : mirrored_) weights.push_back(one.whole);
    pairing_ = pair_master_weights(payload, groups, weights);
  }

  void read(const std::string& directory, Dict& root) {
    const bool are_all_named = read_groups();
    for (const std::size_t position : pairing_.contested) refuse(mirrored_[position], directory);
    for (DictItem& item : root.at("model").as<Dict>()) {
      if (!item.value.is<StoredTensor>()) continue;
      const auto master = replacements_.find(item.value.as<StoredTensor>().entry());
      if (master != replacements_.end()) item.value = StoredTensor(master->second);
    }
    // Otherwise the optimizer stays as it was saved: no load takes that, and no conversion loses
    // it.
    if (!are_all_named) return;
    root["optimizer"] = Dict{{"state", std::move(state_)}, {"param_groups", std::move(groups_)}};
    root["loss_scaler"] = numbers_among(file_["optimizer"]);
  }

 private:
  bool read_groups() {
    const Field inner = file_["optimizer"]["optimizer_state_dict"];
    const std::vector<Field> saved = inner["param_groups"].items();
    if (saved.size() != masters_.size())
      inner["param_groups"].refuse("do not list the master weights");
    bool are_all_named = true;
    for (std::size_t number = 0; number < saved.size(); ++number) {
      const std::vector<Field> keys = saved[number]["params"].items();
      if (keys.size() != masters_[number].size())
        saved[number]["params"].refuse("do not list the master weights");
      Dict& group = groups_.emplace_back(saved[number].dict()).as<Dict>();
      group.erase("param_names");
      group["params"] = List();
      for (std::size_t i = 0; i < keys.size(); ++i) {
        const std::optional<std::size_t> owner = pairing_.owners[number][i];
        if (owner) add(masters_[number][i], inner["state"][keys[i].value()], *owner, group);
        are_all_named = are_all_named && owner.has_value();
      }
    }
    return are_all_named;
  }

  void add(const Field& master, const Field& saved_state, std::size_t owner, Dict& group) {
    std::optional<FlatBuffer> buffer;
    if (is_fused_) buffer.emplace(Fields{master}, Fields{saved_state}, false);
    for (const auto& [name, weight] : mirrored_[owner].weights) {
      auto [full, state] =
          buffer ? buffer->take(weight->shape) : std::pair(master.tensor(), saved_state.dict());
      replacements_[weight] = make_untied_entry(make_role_entry(full, Role::plain));
      add_to_group(name, std::move(state), group, state_);
    }
  }

  void refuse(const Mirrored& contested, const std::string& directory) {
    for (const auto& [name, weight] : contested.weights) {
      replacements_[weight] = make_defective_entry(
          DType::float32, weight->shape,
          fmt::format("{}: DeepSpeed stage 0 does not name its master weights, and neither values "
                      "nor order tell which one is this tensor's. The 16-bit weights are under "
                      "\"module\" in its *_model_states.pt; give the path of that file",
                      printable(directory)));
    }
  }

  const Field& file_;
  bool is_fused_;
  std::vector<Mirrored> mirrored_;
  std::vector<std::vector<Field>> masters_;
  MasterPairing pairing_;
  std::unordered_map<EntryPtr, EntryPtr> replacements_;
  Dict state_;
  List groups_;
};

}  // namespace

void read_stage_0_masters(PayloadReader& payload, const Field& file, const std::string& directory,
                          Dict& root) {
  if (!file["optimizer"]["fp32_groups"] && !file["optimizer"]["fp32_groups_flat"]) return;
  if (!file["module"].value().is<Dict>()) file["module"].refuse("is no dict");
  Stage0Reader(payload, file).read(directory, root);
}

Dict numbers_among(const Field& holder) {
  Dict numbers;
  const Value* fields = holder ? &holder.value() : nullptr;
  if (fields != nullptr && fields->is<Object>()) fields = fields->as<Object>().parts.find("state");
  if (fields == nullptr || !fields->is<Dict>()) return numbers;
  for (const auto& [key, value] : fields->as<Dict>()) {
    if (value.is<bool>() || value.is<std::int64_t>() || value.is<double>()) numbers[key] = value;
  }
  return numbers;
}

}  // namespace shardwright::frameworks
