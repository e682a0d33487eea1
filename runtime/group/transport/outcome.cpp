#include "runtime/group/transport/outcome.h"

#include <algorithm>
#include <vector>

#include "shard/fail.h"

namespace shardwright {

Outcome Outcome::of_current_exception() {
  try {
    throw;
  } catch (const Cancelled&) {
    return {Kind::cancelled, {}};
  } catch (const IoError& error) {
    return {Kind::io_error, error.what()};
  } catch (const FormatError& error) {
    return {Kind::format_error, error.what()};
  } catch (const PolicyError& error) {
    return {Kind::policy_error, error.what()};
  } catch (const MismatchError& error) {
    return {Kind::mismatch_error, error.what()};
  } catch (const UsageError& error) {
    return {Kind::usage_error, error.what()};
  } catch (const std::bad_alloc&) {
    return {Kind::error, "out of memory"};
  } catch (const std::exception& error) {
    return {Kind::error, error.what()};
  } catch (...) {
    return {Kind::error, "an exception of unknown type"};
  }
}

Outcome Outcome::decode(std::string bytes) {
  const auto kind = static_cast<Kind>(bytes.back());
  bytes.pop_back();
  const bool aborts_nccl = bytes.back() != 0;
  bytes.pop_back();
  const auto depth = static_cast<std::uint8_t>(bytes.back());
  bytes.pop_back();
  return {kind, std::move(bytes), aborts_nccl, depth};
}

void Outcome::raise() const {
  switch (kind) {
    case Kind::cancelled:
      throw Cancelled{};
    case Kind::io_error:
      throw IoError(text);
    case Kind::format_error:
      throw FormatError(text);
    case Kind::policy_error:
      throw PolicyError(text);
    case Kind::mismatch_error:
      throw MismatchError(text);
    case Kind::usage_error:
      throw UsageError(text);
    default:
      throw Error(text);
  }
}

std::optional<Outcome> combine_errors(std::span<const Outcome> outcomes) {
  constexpr std::size_t kMostCauses = 3;
  std::vector<std::vector<int>> causes;  // The ranks that gave each distinct text.
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
    if (!outcomes[rank].is_error()) continue;
    const auto same = std::find_if(causes.begin(), causes.end(), [&](const auto& ranks) {
      return outcomes[ranks[0]].text == outcomes[rank].text;
    });
    if (same != causes.end()) {
      same->push_back(rank);
    } else if (causes.size() < kMostCauses) {
      causes.push_back({rank});
    } else {
      others.push_back(rank);
    }
  }
  if (causes.empty()) return std::nullopt;
  if (causes[0].size() == outcomes.size()) return outcomes[0];
  Outcome combined{outcomes[causes[0][0]].kind, {}};
  for (const std::vector<int>& ranks : causes) {
    combined.text += fmt::format("{}{}: {}", combined.text.empty() ? "" : "\n",
                                 describe_ranks(ranks), outcomes[ranks[0]].text);
  }
  if (!others.empty()) combined.text += fmt::format("\n{} failed too", describe_ranks(others));
  return combined;
}

std::string describe_ranks(std::span<const int> ascending) {
  constexpr std::size_t kLongest = 60;
  std::string text = ascending.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    if (text.size() > kLongest) return text + fmt::format(" and {} more", ascending.size() - first);
    while (last + 1 < ascending.size() && ascending[last + 1] == ascending[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ascending[first]);
    if (last > first) text += fmt::format("-{}", ascending[last]);
  }
  return text;
}

}  // namespace shardwright
