#pragma once

#include <map>

#include "formats/torch/fields.h"

namespace shardwright::megatron {

/// Joins the models in rank files whose experts are spread otherwise than the other weights: over
/// expert-parallel ranks, or over fewer tensor-parallel ranks.
class ExpertRanks {
 public:
  /// Refuses sizes in `arguments` from which the place of each file does not follow.
  ExpertRanks(const frameworks::Field& arguments, std::int64_t tensor_ranks,
              std::int64_t expert_ranks, std::string directory);

  /// Whether each file simply has its share of every tensor, so that this class is not needed.
  bool is_plain() const { return expert_ranks_ == 1 && parts_.size() == dense_.size(); }

  /// Takes one rank's model, with flat keys and all its stages.
  void add(const Dict& model, std::int64_t tensor_rank, std::int64_t expert_rank,
           std::vector<Equality>& equalities);
  /// The whole model. Experts are numbered through all ranks.
  Value join(std::vector<Equality>& equalities) const;

 private:
  std::int64_t count_experts(const Dict& model);

  std::string directory_;
  std::int64_t expert_ranks_;
  std::int64_t experts_of_rank_ = 0;
  // By tensor-parallel rank, all but the experts.
  std::vector<Value> dense_;
  // By the experts' own tensor-parallel rank, and then by expert-parallel rank.
  std::vector<std::map<std::int64_t, Dict>> parts_;
};

}  // namespace shardwright::megatron
