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

/// The tensors of the checkpoint `like`, unread, as a target.
Dict open_like(Store& files, const std::string& like);

/// Collective. Matches `source`, which messages call `path`, to the `tensors` of `like` as a load
/// would to a target, reading no payload.
Likeness shape_like(Job& job, const Catalog& source, const std::string& path, const Dict& tensors,
                    const std::string& like, const PolicyRules& policy,
                    std::vector<std::string>& warnings);

}  // namespace shardwright
