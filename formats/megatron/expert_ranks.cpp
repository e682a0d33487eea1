#include "formats/megatron/expert_ranks.h"

#include <algorithm>

#include "formats/common/ranks/unjoined.h"
#include "formats/megatron/expert_names.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::megatron {
namespace {

// Extra state is each rank's own, and only the first rank's is kept.
bool is_weight(const DictItem& item) {
  return is_tensor(item.value) && !key_name(item.key).ends_with("_extra_state");
}

// The first copy stands for all, once their weights have been compared.
void add_copy(Dict& first, Dict copy, const std::string& directory,
              std::vector<Equality>& equalities) {
  if (first.empty()) {
    first = std::move(copy);
    return;
  }
  if (copy.size() != first.size()) {
    fail<FormatError>("{}: the files do not belong together: they hold other tensors",
                      printable(directory));
  }
  for (const DictItem& item : copy) {
    if (!is_weight(item)) continue;
    const frameworks::Field other(first.find(item.key),
                                  printable(directory) + ": " + quote(key_name(item.key)));
    equalities.push_back({other.tensor(), item.value.as<StoredTensor>().entry(),
                          fmt::format("{}: ranks that should hold copies of {} differ in it",
                                      printable(directory), quote(key_name(item.key)))});
  }
}

}  // namespace

ExpertRanks::ExpertRanks(const frameworks::Field& arguments, std::int64_t tensor_ranks,
                         std::int64_t expert_ranks, std::string directory)
    : directory_(std::move(directory)), expert_ranks_(expert_ranks), dense_(tensor_ranks, Dict()) {
  const frameworks::Field experts = arguments["num_experts"];
  const frameworks::Field cut = arguments["expert_tensor_parallel_size"];
  const std::int64_t parts = cut && (experts || expert_ranks > 1) ? cut.integer() : tensor_ranks;
  if (parts < 1 || tensor_ranks % parts != 0) {
    cut.refuse(fmt::format(
        "is {}, which does not divide the {} tensor-parallel ranks, so the folders' names do not "
        "say which part of an expert each has; save with --ckpt-format torch_dist",
        parts, tensor_ranks));
  }
  parts_.resize(parts);
  if (experts) experts_of_rank_ = experts.integer() / expert_ranks;
}

std::int64_t ExpertRanks::count_experts(const Dict& model) {
  std::int64_t count = 0;
  for (const DictItem& item : model) {
    if (const auto name = ExpertName::parse(key_name(item.key)))
      count = std::max(count, name->number + 1);
  }
  if (experts_of_rank_ == 0) experts_of_rank_ = count;
  return count;
}

void ExpertRanks::add(const Dict& model, std::int64_t tensor_rank, std::int64_t expert_rank,
                      std::vector<Equality>& equalities) {
  const std::int64_t count = count_experts(model);
  Dict dense;
  Dict experts;
  for (const DictItem& item : model) {
    const std::string name = key_name(item.key);
    if (const auto expert = ExpertName::parse(name)) {
      experts[expert->with_number(expert_rank * count + expert->number)] = item.value;
    } else if (is_of_experts(name) && is_weight(item)) {
      fail<FormatError>(
          "{}: {} holds several experts in one tensor, which is not supported under expert "
          "parallelism; save with --ckpt-format torch_dist",
          printable(directory_), quote(name));
    } else {
      dense[item.key] = item.value;
    }
  }
  if (count == 0 || count != experts_of_rank_) {
    fail<FormatError>("{}: expert-parallel rank {} has {} experts in a layer{}",
                      printable(directory_), expert_rank, count,
                      experts_of_rank_ > 0 ? fmt::format(", and not {}", experts_of_rank_) : "");
  }
  add_copy(dense_[tensor_rank].as<Dict>(), std::move(dense), directory_, equalities);
  add_copy(parts_[tensor_rank % std::ssize(parts_)][expert_rank], std::move(experts), directory_,
           equalities);
}

Value ExpertRanks::join(std::vector<Equality>& equalities) const {
  std::vector<Value> parts;
  for (const auto& by_rank : parts_) {
    Dict& all = parts.emplace_back(Dict()).as<Dict>();
    for (std::int64_t rank = 0; rank < expert_ranks_; ++rank) {
      if (!by_rank.contains(rank)) {
        fail<FormatError>("{}: a folder of expert-parallel rank {} is missing",
                          printable(directory_), rank);
      }
      for (const auto& [key, value] : by_rank.at(rank)) all[key] = value;
    }
  }
  Value model = pair_parts(dense_, directory_, equalities);
  Value experts = pair_parts(parts, directory_, equalities);
  for (auto& [key, value] : experts.as<Dict>()) model.as<Dict>()[key] = std::move(value);
  return model;
}

}  // namespace shardwright::megatron
