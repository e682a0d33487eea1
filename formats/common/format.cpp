#include "formats/common/format.h"

#include <strings.h>

#include <algorithm>

namespace shardwright {
namespace {

const Format* first_where(const Formats& formats, const std::function<bool(const Format&)>& test) {
  const auto found = std::ranges::find_if(formats, test);
  return found != formats.end() ? &*found : nullptr;
}

}  // namespace

bool Directory::has(std::string_view name) const { return std::ranges::binary_search(names, name); }

std::vector<std::string> Directory::paths_of(std::vector<std::string> some_names) const {
  for (std::string& name : some_names) name = path_of(name);
  return some_names;
}

std::vector<std::string> names_where(const std::vector<std::string>& names,
                                     const std::function<bool(std::string_view)>& test) {
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found), test);
  return found;
}

bool Extension::ends(std::string_view path) const {
  return path.size() >= text.size() &&
         strncasecmp(&path[path.size() - text.size()], text.data(), text.size()) == 0;
}

const Format* Formats::named(std::string_view name) const {
  return first_where(*this, [&](const Format& format) { return format.name == name; });
}

const Format* Formats::by_extension(std::string_view path) const {
  return first_where(*this, [&](const Format& format) {
    return std::ranges::any_of(format.extensions, [&](auto& one) { return one.ends(path); });
  });
}

const Format* Formats::by_content(const File& file, std::string_view head) const {
  return first_where(*this, [&](const Format& format) {
    return format.recognize != nullptr && format.recognize(file, head) == Recognized::yes;
  });
}

const Format* Formats::by_rank_files(const std::vector<std::string>& names) const {
  return first_where(*this, [&](const Format& format) {
    return format.open_rank_files != nullptr && !format.rank_files(names).empty();
  });
}

EntryPoint Formats::entry_point(std::string_view name) const {
  EntryPoint highest = EntryPoint::no;
  for (const Format& format : formats_) {
    if (format.entry_point != nullptr) highest = std::max(highest, format.entry_point(name));
  }
  return highest;
}

std::vector<std::string> Formats::checkpoint_names(const std::vector<std::string>& names) const {
  EntryPoint highest = EntryPoint::last_resort;
  for (const std::string& name : names) highest = std::max(highest, entry_point(name));
  return names_where(names, [&](std::string_view name) { return entry_point(name) == highest; });
}

bool Formats::is_data_file(std::string_view name) const {
  return std::ranges::any_of(formats_, [&](const Format& format) {
    return format.is_data_file != nullptr && format.is_data_file(name);
  });
}

std::vector<CheckpointFiles> Formats::indexed_checkpoints(const Directory& directory) const {
  std::vector<CheckpointFiles> all;
  for (const Format& format : formats_) {
    if (format.find_checkpoints == nullptr) continue;
    for (CheckpointFiles& found : format.find_checkpoints(directory)) {
      if (!found.names.empty()) all.push_back(std::move(found));
    }
  }
  return all;
}

}  // namespace shardwright
