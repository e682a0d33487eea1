// All the reading that policies need: their own files, the files that they include, and the
// config.json beside a checkpoint. runtime/names does no I/O, and gets the text from here.
#include "runtime/jobs/open/policy_files.h"

#include <shardwright/policy.h>

#include <array>
#include <optional>

#include "formats/common/json/config_files.h"
#include "formats/store/paths.h"
#include "formats/store/stores.h"
#include "formats/store/urls.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct ShippedPolicy {
  std::string_view name;
  std::string_view yaml;
};

// The files of configs/, as shipped_policies.cmake writes them.
constexpr std::array kShipped{
#include "shipped_policies.inc"
};

std::string read_policy_file(Store& store, const std::string& path) {
  const auto file = store.open(path);
  if (static_cast<std::size_t>(file->size()) > kMaxPolicyBytes) {
    fail<PolicyError>("{}: a policy may have at most {} bytes, but this file has {}",
                      printable(path), kMaxPolicyBytes, file->size());
  }
  return file->read_string(0, file->size());
}

// Reads one policy and those that it includes.
//
// A `folder` is where relative paths start: it ends in a slash, or is empty for the working
// directory. A shipped policy has none, and so can include only other shipped ones.
class PolicyReader {
 public:
  // A file wins over the shipped policy of the same name.
  PolicyRules open(const std::string& name, const std::optional<std::string>& folder) try {
    std::string path = expand_path(name);
    if (!path.starts_with('/') && !is_url(path)) path.insert(0, folder.value_or(""));
    Store& store = Stores().files();
    const PathKind kind = folder ? store.kind(path) : PathKind::missing;
    std::string names;
    for (const ShippedPolicy& shipped : kShipped) {
      if (shipped.name == name && kind != PathKind::file) {
        PolicyRules rules = parse(shipped.yaml, name, std::nullopt);
        rules.set_shipped(name);
        return rules;
      }
      (names += names.empty() ? "" : ", ") += shipped.name;
    }
    if (kind == PathKind::missing) {
      fail<PolicyError>("{}the policy {} is neither a file nor one of the shipped policies: {}",
                        included_at_, quote(path), names);
    }
    return parse(read_policy_file(store, path), path, path.substr(0, path.rfind('/') + 1));
  } catch (const IoError& error) {
    fail<PolicyError>("{}cannot read the policy: {}", included_at_, error.what());
  }

  PolicyRules parse(std::string_view yaml, const std::string& origin,
                    const std::optional<std::string>& folder) {
    constexpr int kMostIncludes = 32;
    const auto include = [&](const Setting& name) {
      if (++includes_ > kMostIncludes)
        name.reject(fmt::format("there are over {} includes; does a policy include itself?",
                                kMostIncludes));
      included_at_ = name.place() + ": ";
      return open(name.text(), folder);
    };
    const std::string shown = printable(origin);
    return PolicyRules(parse_yaml(yaml, shown), include, read_model_config);
  }

 private:
  int includes_ = 0;
  // The start of a message about the latest include, such as "remap.yaml:7: ".
  std::string included_at_;
};

}  // namespace

std::map<std::string, ConfigValue> read_model_config(const std::string& folder) {
  return read_config_values(Stores().files(), folder);
}

Policy Policy::open(const std::string& path_or_name) {
  return Policy(std::make_shared<PolicyRules>(PolicyReader().open(path_or_name, "")));
}

Policy Policy::parse(std::string_view yaml, const std::string& origin) {
  return Policy(std::make_shared<PolicyRules>(PolicyReader().parse(yaml, origin, "")));
}

}  // namespace shardwright
