#include "formats/common/publish/lineage.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <span>

#include <nlohmann/json.hpp>

#include "formats/common/publish/publication.h"
#include "formats/store/urls.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kLineageVersion = 1;
constexpr std::string_view kLineagePrefix = "local_steps.";
constexpr std::string_view kLineageDraft = ".local_steps.tmp";
// Some 500,000 restarts.
constexpr std::int64_t kLargestLineage = 64 << 20;

std::atomic<std::int64_t> lineage_writes = 0;

// 0 for any other name.
std::int64_t revision_in(std::string_view name) {
  Lineage named;
  if (name.starts_with(kLineagePrefix))
    std::from_chars(name.data() + kLineagePrefix.size(), name.data() + name.size(), named.revision);
  return named.revision > 0 && named.file_name() == name ? named.revision : 0;
}

Lineage parse_lineage(const File& file, std::int64_t revision) {
  const auto refuse = [&](std::string_view cause) {
    fail<FormatError>(
        "{}: {}, so the run's steps on the hosts' own disks cannot be told from stale ones. To go "
        "on from the run folder's steps alone, remove it",
        printable(file.path()), cause);
  };
  Lineage lineage{revision};
  try {
    const Json json = Json::parse(file.read_string(0, std::min(file.size(), kLargestLineage)));
    if (json.at("version") != kLineageVersion) refuse("was written by a newer release");
    json.at("name").get_to(lineage.name);
    json.at("folder").get_to(lineage.folder);
    if (json.contains("left_behind")) json.at("left_behind").get_to(lineage.left_behind);
    for (const Json& branch : json.at("branches")) {
      lineage.branches.push_back({branch.at("id"), branch.at("first_step"),
                                  branch.at("inherits_up_to"), branch.at("local")});
    }
  } catch (const Json::exception&) {
    refuse("is corrupt");
  }
  // Steps are removed from the directory of that name.
  if (lineage.name.empty() || lineage.name.starts_with('.') ||
      percent_encoded(lineage.name) != lineage.name)
    refuse("is corrupt");
  return lineage;
}

std::string text_of(const Lineage& lineage) {
  Json branches = Json::array();
  for (const auto& [id, first_step, inherits_up_to, local] : lineage.branches) {
    branches.push_back({{"id", id},
                        {"first_step", first_step},
                        {"inherits_up_to", inherits_up_to},
                        {"local", local}});
  }
  Json json{{"version", kLineageVersion},
            {"name", lineage.name},
            {"folder", lineage.folder},
            {"branches", branches}};
  if (!lineage.left_behind.empty()) json["left_behind"] = lineage.left_behind;
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Lineage read_as_stored(Store& files, const std::string& folder) {
  const auto newest = [&] {
    std::int64_t revision = 0;
    if (files.kind(folder) != PathKind::directory) return revision;
    for (const std::string& name : files.list_starting(folder, kLineagePrefix))
      revision = std::max(revision, revision_in(name));
    return revision;
  };
  while (const std::int64_t revision = newest()) {
    try {
      const std::string path = path_inside(folder, Lineage{revision}.file_name(), folder);
      return parse_lineage(*files.open(path), revision);
    } catch (const IoError&) {
      files.refresh();
      if (newest() == revision) throw;  // Otherwise another job has just replaced it.
    }
  }
  return {};
}

// A run that has been moved, or is reached by another path, is still the same run. A copy is not.
bool is_copy(Store& files, const Lineage& lineage, const std::string& folder) try {
  if (lineage.folder == folder) return false;
  // No server is contacted merely because a file names it.
  if (is_url(lineage.folder) != is_url(folder) ||
      (is_url(folder) && UrlParts(folder).scheme != UrlParts(lineage.folder).scheme))
    return true;
  return !is_same_file(lineage.folder, folder) &&
         read_as_stored(files, lineage.folder).name == lineage.name;
} catch (const Error&) {
  return true;
}

}  // namespace

std::optional<std::size_t> Lineage::position_of(std::string_view branch) const {
  const auto found = std::ranges::find(branches, branch, &Branch::id);
  return found != branches.end() ? std::optional<std::size_t>(found - branches.begin())
                                 : std::nullopt;
}

bool Lineage::is_stale(std::size_t position, std::int64_t step) const {
  return std::ranges::any_of(std::span(branches).subspan(position + 1),
                             [&](const Branch& later) { return step > later.inherits_up_to; });
}

std::vector<std::string> Lineage::without_left_behind(std::vector<std::string> names) const {
  for (const std::string& step : left_behind) std::erase(names, step);
  return names;
}

std::string Lineage::last_local() const {
  const auto last = std::find_if(branches.rbegin(), branches.rend(),
                                 [](const Branch& branch) { return !branch.local.empty(); });
  return last != branches.rend() ? last->local : std::string();
}

std::string Lineage::file_name() const {
  return fmt::format("{}{}.json", kLineagePrefix, revision);
}

bool has_lineage(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, revision_in);
}

Lineage read_lineage(Store& files, const std::string& folder) {
  Lineage lineage = read_as_stored(files, folder);
  if (lineage.revision == 0) return lineage;
  if (is_copy(files, lineage, folder))
    return {lineage.revision, "", lineage.folder, {}, lineage.left_behind};
  lineage.folder = folder;
  return lineage;
}

std::vector<std::string> without_steps_left_behind(Store& files, const std::string& folder,
                                                   std::vector<std::string> names) {
  if (!has_lineage(names)) return names;
  return read_as_stored(files, folder).without_left_behind(std::move(names));
}

// Each revision has a name of its own, since some stores cannot replace a file in one step.
void write_lineage(Store& files, const DirectoryLock& run, const Lineage& lineage) {
  const std::string& folder = run.directory();
  const std::string path = path_inside(folder, lineage.file_name(), folder);
  const std::string draft = is_url(folder) ? path : path_inside(folder, kLineageDraft, folder);
  if (draft != path) files.remove(draft);
  run.require_held();
  ++lineage_writes;
  write_new_file(files, draft, text_of(lineage), /*sync=*/true);
  if (draft != path) files.rename(draft, path, /*replace=*/false);
  files.sync_directory(folder);
  for (const std::string& name : files.list_starting(folder, kLineagePrefix)) {
    if (const std::int64_t revision = revision_in(name);
        revision > 0 && revision < lineage.revision)
      remove_quietly(files, {path_inside(folder, name, folder)});
  }
}

std::int64_t lineages_written() { return lineage_writes; }

void note_durable_branch(Store& files, const DirectoryLock& run, std::int64_t base,
                         std::int64_t step) {
  Lineage lineage = read_lineage(files, run.directory());
  if (lineage.branches.empty()) return;
  const Branch own{id_text(random_id()), step, std::min(base, step - 1)};
  const Branch& last = lineage.branches.back();
  if (last.local.empty() && last.inherits_up_to <= own.inherits_up_to) return;
  lineage.branches.push_back(own);
  lineage.left_behind.clear();  // The caller sets aside what lies beyond its base.
  ++lineage.revision;
  write_lineage(files, run, lineage);
}

}  // namespace shardwright
