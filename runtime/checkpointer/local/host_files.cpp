#include "runtime/checkpointer/local/host_files.h"

#include <algorithm>
#include <charconv>

#include "formats/common/publish/publication.h"
#include "formats/common/publish/step_names.h"
#include "formats/native/tables.h"
#include "formats/store/urls.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kHostLockPrefix = ".writing-on-host-";

std::int64_t number_after(std::string_view name, std::size_t mark) {
  std::int64_t number = 0;
  if (mark != name.npos) std::from_chars(name.data() + mark + 1, name.data() + name.size(), number);
  return number;
}

}  // namespace

std::optional<LocalName> LocalName::parse(std::string_view name) {
  const std::size_t first = name.find('.');
  const std::size_t last = name.rfind('.');
  if (first == last) return std::nullopt;
  LocalName parsed{number_after(name, name.find('_')),
                   std::string(name.substr(first + 1, last - first - 1)), number_after(name, last)};
  const bool has_id = parsed.branch.size() == id_text(0).size() &&
                      parsed.branch.find_first_not_of("0123456789abcdef") == name.npos;
  return has_id && parsed.text() == name ? std::optional(parsed) : std::nullopt;
}

std::string LocalName::text() const {
  return fmt::format("{}.{}.{}", step_name(number), branch, sequence);
}

std::string commit_mark_name(std::int64_t files) { return fmt::format("committed-{}", files); }

std::optional<std::int64_t> files_in_commit_mark(std::string_view name) {
  const std::int64_t files = number_after(name, name.find('-'));
  return commit_mark_name(files) == name ? std::optional(files) : std::nullopt;
}

std::string host_lock_name(int host) { return fmt::format("{}{}", kHostLockPrefix, host); }

bool is_host_lock_name(std::string_view name) { return name.starts_with(kHostLockPrefix); }

void make_lasting_directory(Store& files, const std::string& path) {
  if (is_url(path)) return;
  std::vector<std::string> made;
  for (std::string at = path; at != parent_directory(at) && files.kind(at) == PathKind::missing;
       at = parent_directory(at))
    made.push_back(at);
  try {
    files.make_directories(path);
    for (const std::string& one : made) files.sync_directory(parent_directory(one));
  } catch (const IoError&) {
    remove_quietly(files, made);  // Or the next call would take them for synced.
    throw;
  }
}

// The mark goes first, so that a step that is partly removed is not taken for a committed one.
void remove_local_step(Store& files, const std::string& path) {
  if (files.kind(path) != PathKind::directory || files.examine(path).is_link) return;
  std::vector<std::string> names = files.list(path);
  std::partition(names.begin(), names.end(),
                 [](auto& name) { return files_in_commit_mark(name).has_value(); });
  for (const std::string& name : names) {
    if (files_in_commit_mark(name) || is_host_lock_name(name) || name == native::kIndexName ||
        native::is_data_file_name(name))
      files.remove(path_inside(path, name, path));
  }
  if (files.list(path).empty()) files.remove(path);
}

}  // namespace shardwright
