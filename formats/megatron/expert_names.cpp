#include "formats/megatron/expert_names.h"

#include <fmt/format.h>

#include "shard/names.h"

namespace shardwright::megatron {
namespace {

constexpr std::string_view kExperts = "mlp.experts.";
constexpr std::string_view kLocalExperts = "local_experts.";

}  // namespace

std::optional<std::int64_t> index_in(std::string_view digits) {
  constexpr std::size_t kMostDigits = 6;
  if (!is_number(digits) || digits.size() > kMostDigits) return std::nullopt;
  return std::stoll(std::string(digits));
}

bool is_of_experts(std::string_view name) { return name.find(kExperts) != name.npos; }

std::optional<ExpertName> ExpertName::parse(std::string_view name) {
  if (!is_of_experts(name)) return std::nullopt;
  const std::string experts(name.substr(0, name.find(kExperts) + kExperts.size()));
  std::string_view rest = name.substr(experts.size());
  if (rest.starts_with(kLocalExperts)) {
    rest.remove_prefix(kLocalExperts.size());
    const std::size_t dot = rest.find('.');
    const auto number = index_in(rest.substr(0, dot));
    if (!number || dot == rest.npos) return std::nullopt;
    return ExpertName{experts, std::string(rest.substr(dot + 1)), *number};
  }
  const std::string_view own = rest.substr(0, rest.find_last_not_of("0123456789") + 1);
  const auto number = index_in(rest.substr(own.size()));
  if (!number || !own.starts_with("linear_fc")) return std::nullopt;
  return ExpertName{experts, std::string(own), *number, true};
}

std::string ExpertName::with_number(std::int64_t other) const {
  return is_grouped ? fmt::format("{}{}{}", experts, own, other)
                    : fmt::format("{}{}{}.{}", experts, kLocalExperts, other, own);
}

}  // namespace shardwright::megatron
