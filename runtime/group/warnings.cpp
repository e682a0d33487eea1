#include "runtime/group/warnings.h"

#include <map>

#include "shard/fail.h"

namespace shardwright {

void gather_warnings(Communicator& group, std::vector<std::string>& warnings) {
  if (group.size() == 1) return;
  const auto add_those_of_others = [&](const std::vector<std::vector<std::string>>& of_ranks) {
    std::vector<std::string_view> distinct;
    std::map<std::string_view, std::vector<int>> ranks_with;
    for (int rank = 0; rank < group.size(); ++rank) {
      for (const std::string& warning : of_ranks[rank]) {
        std::vector<int>& ranks = ranks_with[warning];
        if (ranks.empty()) distinct.push_back(warning);
        if (ranks.empty() || ranks.back() != rank) ranks.push_back(rank);
      }
    }
    for (const std::string_view warning : distinct) {
      if (const std::vector<int>& ranks = ranks_with[warning]; ranks.front() != 0)
        warnings.push_back(fmt::format("{}: {}", describe_ranks(ranks), warning));
    }
  };
  group.gather(
      "gathering the warnings", [&] { return warnings; }, add_those_of_others);
}

}  // namespace shardwright
