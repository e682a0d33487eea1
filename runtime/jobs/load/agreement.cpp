#include "runtime/jobs/load/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kPhase = "comparing names";

// Ranks may have different rules, so they know a leaf by its name in the file, unless
// that stands for several.
const std::string& name_in_file(const std::string& name, const Catalog& catalog) {
  const auto origin = catalog.origins.find(name);
  return origin == catalog.origins.end() || origin->second.is_part ? name
                                                                   : origin->second.stored_name;
}

// The leftovers begin at `unused`, and those that the policy judges at `ignored`.
enum class Kind : char {
  missing,
  misfit,
  other,
  unused,
  handed_over,
  handed_over_with_warning,
  ignored,
  warned,
  unexpected
};

struct Finding {
  Kind kind = Kind::other;
  std::vector<std::string> texts;
};

// What some ranks have to say. They mostly say the same, so each finding is kept once.
struct Findings {
  void add(Finding finding) {
    if (seen.insert(encode(finding)).second) list.push_back(std::move(finding));
  }
  static void merge(Findings& all, Findings&& later) {
    for (Finding& finding : later.list) all.add(std::move(finding));
  }
  auto fields() { return std::tie(list); }

  std::vector<Finding> list;
  std::unordered_set<std::string> seen;
};

using AllowedLeftovers = std::vector<std::pair<Kind, std::string>>;

Kind kind_of(const Leftover& leftover, const PolicyRules& policy) {
  if (leftover.standing == Leftover::unused) return Kind::unused;
  if (leftover.standing == Leftover::handed_over) return Kind::handed_over;
  if (leftover.standing == Leftover::handed_over_with_warning)
    return Kind::handed_over_with_warning;
  const Severity severity = policy.if_unexpected(leftover.described.name);
  if (severity == Severity::error) return Kind::unexpected;
  return severity == Severity::warn ? Kind::warned : Kind::ignored;
}

Findings own_findings(const Matching& matching, const MatchContext& context) {
  Findings out;
  const Mismatch& own = matching.mismatch;
  for (const DescribedName& missing : own.missing)
    out.add({Kind::missing, {missing.name, missing.form}});
  for (const Misfit& misfit : own.misfits)
    out.add({Kind::misfit,
             {misfit.name, misfit.saved_name, misfit.wanted, misfit.found, misfit.advice}});
  for (const std::string& sentence : own.other) out.add({Kind::other, {sentence}});
  for (const Leftover& leftover : matching.leftovers) {
    const DescribedName& described = leftover.described;
    out.add({kind_of(leftover, context.policy),
             {described.name, described.form, name_in_file(described.name, context.catalog)}});
  }
  return out;
}

// For each name that some rank left over, whether this one wants it.
std::vector<bool> claim_leftovers(const std::vector<std::string>& names, const Matching& matching,
                                  const Catalog& catalog) {
  std::vector<bool> claims;
  if (names.empty()) return claims;
  std::unordered_set<std::string_view> taken;
  for (const std::string& name : matching.taken) taken.insert(name_in_file(name, catalog));
  for (const std::string& name : names) claims.push_back(taken.contains(name));
  return claims;
}

// Returns the leftovers that are no error.
AllowedLeftovers judge(const std::vector<Finding>& findings, const std::vector<bool>& is_claimed,
                       const Catalog& catalog, const std::string& path) {
  Mismatch mismatch;
  AllowedLeftovers allowed;
  std::size_t leftover = 0;
  for (const auto& [kind, texts] : findings) {
    if (kind == Kind::missing) {
      mismatch.missing.push_back({texts[0], texts[1]});
    } else if (kind == Kind::misfit) {
      mismatch.misfits.push_back({texts[0], texts[1], texts[2], texts[3], texts[4]});
    } else if (kind == Kind::other) {
      mismatch.other.push_back(texts[0]);
    } else if (!is_claimed[leftover++]) {
      if (kind == Kind::unexpected) mismatch.unexpected.push_back({texts[0], texts[1]});
      allowed.emplace_back(kind, texts[0]);
    }
  }
  if (!mismatch.empty()) throw MismatchError(describe_mismatch(mismatch, catalog, path));
  return allowed;
}

void warn(LoadReport& report, std::string_view what, const std::vector<std::string>& names) {
  constexpr std::size_t kMostShown = 3;
  if (names.empty()) return;
  report.warnings.push_back(
      fmt::format("{}: {}", what, fmt::join(summarise_names(names, kMostShown), "; ")));
}

}  // namespace

void agree_on_matching(Communicator& group, Matching& matching, const MatchContext& context,
                       const std::string& path, bool warns_of_unused) {
  std::vector<Finding> findings;
  // A name that one rank leaves over may be another's, as in a pipeline. So the ranks first pool
  // what they found, and then each says which of the pooled leftovers it has taken.
  const auto list_leftovers = [&](Findings&& all) {
    findings = std::move(all.list);
    std::vector<std::string> names;
    for (const Finding& finding : findings) {
      if (finding.kind >= Kind::unused) names.push_back(finding.texts[2]);
    }
    return names;
  };
  const std::vector<std::string> leftovers = group.reduce(
      kPhase, [&] { return own_findings(matching, context); }, Findings::merge, list_leftovers);
  const AllowedLeftovers allowed = group.reduce(
      kPhase, [&] { return claim_leftovers(leftovers, matching, context.catalog); },
      [](auto& any, const auto& later) {
        std::transform(any.begin(), any.end(), later.begin(), any.begin(), std::logical_or());
      },
      [&](const std::vector<bool>& is_claimed) {
        return judge(findings, is_claimed, context.catalog, path);
      });

  LoadReport& report = matching.report;
  std::map<Kind, std::vector<std::string>> by_kind;
  std::unordered_set<std::string_view> seen;
  for (const auto& [kind, name] : allowed) {
    if (!seen.insert(name).second) continue;
    (kind < Kind::ignored ? report.unused : report.unexpected).emplace_back(name);
    by_kind[kind].emplace_back(name);
  }
  warn(report, "in the checkpoint but not in the target", by_kind[Kind::warned]);
  warn(report, "declared by no rank, and left to their objects' load_state_dict()",
       by_kind[Kind::handed_over_with_warning]);
  if (warns_of_unused) warn(report, "saved, but not resumed", by_kind[Kind::unused]);
  // Only an object's plain values can be missing without the policy's leave.
  std::map<Severity, std::vector<std::string>> missing;
  for (const std::string& name : report.missing)
    missing[context.policy.if_missing(name)].push_back(name);
  warn(report, "not in the checkpoint, and left as they were", missing[Severity::warn]);
  warn(report, "not in the checkpoint, and left to their objects' load_state_dict()",
       missing[Severity::error]);
  std::vector<std::string> names;
  for (const LoadReport::Cast& cast : report.cast) {
    if (cast.narrows) names.push_back(cast.name);
  }
  warn(report, "rounded to a narrower dtype", names);
}

}  // namespace shardwright
