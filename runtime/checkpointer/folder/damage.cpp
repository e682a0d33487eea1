#include "runtime/checkpointer/folder/damage.h"

#include <algorithm>

#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/folders/other_checkpoints.h"
#include "formats/registry/registry.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The proof is a listing that succeeds: a failure to open a file may pass.
bool lacks_a_data_file(const native::Tables& tables, const std::vector<std::string>& names) {
  for (std::size_t shard = 0; shard < tables.files.size(); ++shard) {
    if (!tables.files[shard].empty() &&
        !std::ranges::binary_search(names, native::data_file_name(tables.id, shard)))
      return true;
  }
  return false;
}

// A FormatError may also be about something that is whole but not supported, such as the work of a
// newer release. Only its words tell.
bool tells_of_damage(const Error& error, const std::string& path) {
  std::string message = error.what();
  const std::string shown = printable(path);
  for (std::size_t at = 0; (at = message.find(shown, at)) != message.npos;)
    message.erase(at, shown.size());
  return std::ranges::any_of(std::array{"truncated", "corrupt", "checksum"},
                             [&](const char* word) { return message.find(word) != message.npos; });
}

}  // namespace

bool is_proven_damage(Store& files, const std::string& path, const Error& error) try {
  const bool is_malformed = dynamic_cast<const FormatError*>(&error) != nullptr;
  if (files.kind(path) != PathKind::directory) return is_malformed;
  const std::vector<std::string> names = files.list(path);
  if (std::ranges::binary_search(names, native::kIndexName)) {
    const std::string index = path_inside(path, native::kIndexName, path);
    if (const auto tables = read_native_tables(*files.open(index))) {
      try {
        return lacks_a_data_file(native::decode_tables(*tables, index), names) || is_malformed;
      } catch (const FormatError& refusal) {
        return tells_of_damage(refusal, path);
      }
    }
  }
  if (!is_malformed) return false;
  const Formats& formats = all_formats();
  const bool lacks_its_index =
      formats.checkpoint_names(names).empty() &&
      std::ranges::any_of(names, [&](auto& name) { return formats.is_data_file(name); });
  return std::ranges::any_of(names, native::is_data_file_name) || lacks_its_index ||
         tells_of_damage(error, path) || !holds_saved_state(files, path);
} catch (const FormatError&) {
  return true;
} catch (const IoError&) {
  return false;
}

std::optional<std::uint64_t> id_of_whole_step(Store& files, const std::string& path) try {
  if (files.kind(path) != PathKind::directory) return std::nullopt;
  const std::vector<std::string> names = files.list(path);
  if (!std::ranges::binary_search(names, native::kIndexName)) return std::nullopt;
  const std::string index = path_inside(path, native::kIndexName, path);
  const std::optional<std::string> stored = read_native_tables(*files.open(index));
  if (!stored) return std::nullopt;
  const native::Tables tables = native::decode_tables(*stored, index);
  if (lacks_a_data_file(tables, names)) return std::nullopt;
  for (std::size_t shard = 0; shard < tables.files.size(); ++shard) {
    if (tables.files[shard].empty()) continue;
    const auto file = files.open(path_inside(path, native::data_file_name(tables.id, shard), path));
    for (const auto& [dtype, dataset] : tables.files[shard]) {
      const std::int64_t blocks = (dataset.size + tables.block_size - 1) / tables.block_size;
      file->require_range(dataset.offset, dataset.size);
      file->require_range(dataset.checksums_offset, blocks * size_of(DType::uint32));
    }
  }
  return tables.id;
} catch (const FormatError&) {
  return std::nullopt;
}

bool is_plainly_damaged(Store& files, const std::string& path) {
  if (files.kind(path) != PathKind::directory) return files.kind(path) != PathKind::file;
  const std::vector<std::string> names = files.list(path);
  const bool is_native =
      std::ranges::any_of(names, native::is_data_file_name) ||
      (std::ranges::binary_search(names, native::kIndexName) &&
       is_native_index(*files.open(path_inside(path, native::kIndexName, path))));
  return is_native ? !id_of_whole_step(files, path) : names.empty();
}

}  // namespace shardwright
