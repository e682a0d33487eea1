#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwright::megatron {

/// The number that `digits` is, if it is one, and small enough to count layers or experts.
std::optional<std::int64_t> index_in(std::string_view digits);

/// The name of one expert's tensor in a model's state dict. Experts that run one by one have
/// "mlp.experts.local_experts.3.linear_fc1.weight", and grouped ones
/// "mlp.experts.linear_fc1.weight3".
struct ExpertName {
  /// Nothing for any other name.
  static std::optional<ExpertName> parse(std::string_view name);
  /// The name of another expert's tensor, in the same form.
  std::string with_number(std::int64_t other) const;

  std::string experts;  ///< Up to and with "experts.".
  std::string own;      ///< Such as "linear_fc1.weight".
  std::int64_t number = 0;
  bool is_grouped = false;
};

/// Whether a name lies below a layer's routed experts, in whatever form.
bool is_of_experts(std::string_view name);

}  // namespace shardwright::megatron
