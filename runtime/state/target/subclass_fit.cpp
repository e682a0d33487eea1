#include "runtime/state/target/subclass_fit.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/subclasses.h"

namespace shardwright {
namespace {

constexpr std::size_t kExcerptLength = 64;
constexpr std::size_t kExcerptLead = 24;

std::string excerpt(std::string_view text, std::size_t start) {
  return fmt::format("{}{}{}", start > 0 ? "..." : "",
                     printable(text.substr(start, kExcerptLength)),
                     text.size() > start + kExcerptLength ? "..." : "");
}

}  // namespace

std::string find_subclass_misfit(const std::string& name, std::string_view wanted,
                                 std::string_view found) {
  const std::size_t end = wanted.find('\n');
  const bool takes_second = end != wanted.npos && found.starts_with(kPickledSubclass);
  wanted = takes_second ? wanted.substr(end + 1) : wanted.substr(0, end);
  if (wanted == found) return {};
  // The texts are long, so the sentence shows them from just before they differ.
  const auto same =
      static_cast<std::size_t>(std::ranges::mismatch(wanted, found).in1 - wanted.begin());
  const std::size_t start = same < kExcerptLength - kExcerptLead ? 0 : same - kExcerptLead;
  const std::string kind = start == 0 ? "" : printable(wanted.substr(0, wanted.find(" ["))) + " ";
  return fmt::format(
      "{} is {}{} in the target, but {} in the checkpoint; {}", quote(name), kind,
      excerpt(wanted, start), excerpt(found, start),
      found == kPlainTensor
          ? "if that is a subclass that dcp.save pickled, load it with dcp.load, then use sw.save"
          : "a tensor subclass loads only into its like, cut only between its blocks");
}

}  // namespace shardwright
