#include "runtime/jobs/open/open_adapter.h"

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"
#include "formats/store/paths.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The path of the weights, and the text of the configuration.
using AdapterFiles = std::pair<std::string, std::string>;

// The weights are named here, since the folder may also be a training run's, and would then stand
// for its newest step.
AdapterFiles find_adapter(Store& files, const std::string& path) {
  const bool is_file = files.kind(path) == PathKind::file;
  const std::string folder = is_file ? parent_directory(path) : path;
  const std::string config = path_inside(folder, "adapter_config.json", folder);
  if (files.kind(config) != PathKind::file) {
    fail<IoError>("{}: is no PEFT adapter: there is no {}", printable(path), printable(config));
  }
  const auto file = files.open(config);
  const std::string text = file->read_string(0, std::min(file->size(), kLargestJsonState));
  if (is_file) return {path, text};
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin"}) {
    std::string weights = path_inside(folder, name, folder);
    if (files.kind(weights) == PathKind::file) return {weights, text};
  }
  fail<IoError>("{}: has neither adapter_model.safetensors nor adapter_model.bin", printable(path));
}

}  // namespace

std::optional<Adapter> open_adapter(Job& job, const std::string& path) {
  constexpr std::string_view kPhase = "opening the adapter";
  Communicator& group = job.group();
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("rank 0 gives the adapter {}, and rank {} gives {}", quote(own), rank,
                     quote(other));
  };
  const auto find = [&] {
    return path.empty() ? AdapterFiles() : find_adapter(job.stores().files(), expand_path(path));
  };
  // A rank without an adapter takes part too, since another rank may have one.
  const AdapterFiles found = group.agree(
      kPhase, [&] { return path; }, refuse, find);
  if (path.empty()) return std::nullopt;
  const Catalog tensors = open_together(job, found.first);
  std::optional<Adapter> adapter;
  group.together(kPhase, [&] {
    try {
      adapter = parse_adapter(path, parse_json(found.second), tensors.root);
    } catch (const Malformed& fault) {
      fail<FormatError>("{}: adapter_config.json is not valid JSON ({})", printable(path),
                        fault.what());
    }
  });
  return adapter;
}

}  // namespace shardwright
