#pragma once

#include "formats/store/store.h"
#include "runtime/engine/job.h"
#include "runtime/names/policy/policy_rules.h"

namespace shardwright {

struct Likeness {
  /// The model's tree, with the source's tensors in it.
  Value root;
  /// By a name there, the source's name for it after the policy.
  std::unordered_map<std::string, std::string> saved_names;
};

/// Collective. Matches `source`, which messages call `path`, to the checkpoint `like` as a load
/// would to a target, reading no payload.
Likeness shape_like(Job& job, const Catalog& source, const std::string& path,
                    const std::string& like, const PolicyRules& policy,
                    std::vector<std::string>& warnings);

}  // namespace shardwright
