#include "runtime/jobs/load/agreement.h"

#include <fmt/format.h>

#include <map>
#include <unordered_set>

#include "shard/binary.h"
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

// One thing that a rank has to say. Ranks mostly say the same, so rank 0 keeps each once.
struct Finding {
  Kind kind;
  std::vector<std::string> texts;
};

void put(BinaryWriter& out, Kind kind, std::initializer_list<std::string_view> texts) {
  BinaryWriter finding;
  finding.fixed(kind);
  for (const std::string_view text : texts) finding.text(text);
  out.text(finding.bytes());
}

std::vector<Finding> distinct_findings(const std::vector<std::string>& messages) {
  std::vector<Finding> findings;
  std::unordered_set<std::string_view> seen;
  for (const std::string& message : messages) {
    for (BinaryReader all(message); !all.done();) {
      const std::string_view encoded = all.text();
      if (!seen.insert(encoded).second) continue;
      BinaryReader in(encoded);
      Finding& finding = findings.emplace_back(Finding{in.fixed<Kind>(), {}});
      while (!in.done()) finding.texts.emplace_back(in.text());
    }
  }
  return findings;
}

Kind kind_of(const Leftover& leftover, const PolicyRules& policy) {
  if (leftover.standing == Leftover::unused) return Kind::unused;
  if (leftover.standing == Leftover::handed_over) return Kind::handed_over;
  if (leftover.standing == Leftover::handed_over_with_warning)
    return Kind::handed_over_with_warning;
  const Severity severity = policy.if_unexpected(leftover.described.name);
  if (severity == Severity::error) return Kind::unexpected;
  return severity == Severity::warn ? Kind::warned : Kind::ignored;
}

std::string encode_findings(const Matching& matching, const MatchContext& context) {
  BinaryWriter out;
  const Mismatch& own = matching.mismatch;
  for (const DescribedName& missing : own.missing)
    put(out, Kind::missing, {missing.name, missing.form});
  for (const Misfit& misfit : own.misfits) {
    put(out, Kind::misfit,
        {misfit.name, misfit.saved_name, misfit.wanted, misfit.found, misfit.advice});
  }
  for (const std::string& sentence : own.other) put(out, Kind::other, {sentence});
  for (const Leftover& leftover : matching.leftovers) {
    const DescribedName& described = leftover.described;
    put(out, kind_of(leftover, context.policy),
        {described.name, described.form, name_in_file(described.name, context.catalog)});
  }
  return out.take();
}

// For each name that some rank left over, whether this one wants it.
std::string claim_leftovers(std::string_view names, const Matching& matching,
                            const Catalog& catalog) {
  std::string claims;
  if (names.empty()) return claims;
  std::unordered_set<std::string_view> taken;
  for (const std::string& name : matching.taken) taken.insert(name_in_file(name, catalog));
  for (BinaryReader in(names); !in.done();) claims += taken.contains(in.text()) ? '1' : '0';
  return claims;
}

// Returns the leftovers that are no error, encoded.
std::string judge(const std::vector<Finding>& findings, const std::vector<std::string>& claims,
                  const Catalog& catalog, const std::string& path) {
  Mismatch mismatch;
  BinaryWriter allowed;
  std::size_t leftover = 0;
  for (const auto& [kind, texts] : findings) {
    if (kind == Kind::missing) {
      mismatch.missing.push_back({texts[0], texts[1]});
    } else if (kind == Kind::misfit) {
      mismatch.misfits.push_back({texts[0], texts[1], texts[2], texts[3], texts[4]});
    } else if (kind == Kind::other) {
      mismatch.other.push_back(texts[0]);
    } else {
      const std::size_t at = leftover++;
      const auto claimed = [at](const std::string& own) { return own[at] == '1'; };
      if (std::any_of(claims.begin(), claims.end(), claimed)) continue;
      if (kind == Kind::unexpected) mismatch.unexpected.push_back({texts[0], texts[1]});
      allowed.fixed(kind);
      allowed.text(texts[0]);
    }
  }
  if (!mismatch.empty()) throw MismatchError(describe_mismatch(mismatch, catalog, path));
  return allowed.take();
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
  const std::string leftover_names = group.round(
      kPhase, [&] { return encode_findings(matching, context); },
      [&](std::vector<std::string>& messages) {
        findings = distinct_findings(messages);
        BinaryWriter names;
        for (const Finding& finding : findings) {
          if (finding.kind >= Kind::unused) names.text(finding.texts[2]);
        }
        return names.take();
      });
  const std::string allowed = group.round(
      kPhase, [&] { return claim_leftovers(leftover_names, matching, context.catalog); },
      [&](std::vector<std::string>& claims) {
        return judge(findings, claims, context.catalog, path);
      });

  LoadReport& report = matching.report;
  std::map<Kind, std::vector<std::string>> by_kind;
  std::unordered_set<std::string_view> seen;
  for (BinaryReader in(allowed); !in.done();) {
    const auto kind = in.fixed<Kind>();
    const std::string_view name = in.text();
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
