#include "formats/registry/folders/other_checkpoints.h"

#include <algorithm>
#include <cctype>
#include <deque>
#include <filesystem>
#include <utility>

#include <shardwright/error.h>

#include "formats/common/recognize/recognize.h"
#include "formats/registry/registry.h"
#include "formats/torch/torch_file.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Lightning's "lightning_logs/version_0/checkpoints/last.ckpt" may itself be a directory.
constexpr int kDeepestSearch = 5;
// The run folder may hold a data set of millions of files.
constexpr int kMostLooksForEachName = 2000;

// Lists of words, each with a space on either side.
constexpr std::string_view kCountedWords =
    " step steps globalstep iter iteration epoch ep checkpoint ckpt chkpt snapshot model ";
constexpr std::string_view kNewestWords = " last latest best final ";
constexpr std::string_view kStateWords =
    " checkpoints ckpts snapshots models weights params state states optim optimizer ema "
    "consolidated ";
constexpr std::string_view kSideExtensions =
    " log out err txt md csv tsv json jsonl yaml yml toml ini cfg conf xml html pdf png jpg jpeg "
    "gif svg webp wav mp3 mp4 py pyc sh ipynb lock pid wandb prof ";

bool is_listed(std::string_view list, const std::string& word) {
  return list.find(' ' + word + ' ') != list.npos;
}

// The runs of letters, in lower case, and of digits, each as "0".
std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  bool is_in_word = false;
  for (const unsigned char letter : text) {
    if (std::isalpha(letter) != 0) {
      if (!std::exchange(is_in_word, true)) words.emplace_back();
      words.back() += static_cast<char>(std::tolower(letter));
      continue;
    }
    is_in_word = false;
    if (std::isdigit(letter) != 0 && (words.empty() || words.back() != "0"))
      words.emplace_back("0");
  }
  return words;
}

bool mentions(std::string_view path, std::string_view list) {
  return std::ranges::any_of(words_of(path),
                             [&](const std::string& word) { return is_listed(list, word); });
}

bool has_counter(std::string_view path) {
  const std::vector<std::string> words = words_of(path);
  return std::ranges::adjacent_find(words, [](const std::string& word, const std::string& next) {
           return is_listed(kCountedWords, word) && next == "0";
         }) != words.end();
}

std::string extension_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return std::string(dot == name.npos ? "" : name.substr(dot + 1));
}

bool is_side_file(const std::string& name) {
  if (name.starts_with('.')) return name != ".metadata";
  return is_listed(kSideExtensions, extension_of(name)) || name.find(".tfevents") != name.npos ||
         name.find(".log.") != name.npos || name.ends_with(".json.gz") || name == "stdout" ||
         name == "stderr";
}

// Settings are saved with torch.save too, as Transformers' training_args.bin is.
bool may_hold_tensors(const File& file, std::string_view head) try {
  return !is_torch_file(head) || contains_tensor(open_torch_file(file).root);
} catch (const FormatError&) {
  return true;
}

// `relative` is its path inside the run folder.
bool is_state_file(Store& files, const std::string& path, const std::string& relative) {
  const std::string name(base_name(relative));
  const HoldsState by_name = holds_state_by_name(name);
  // The last three are Orbax's.
  if (by_name == HoldsState::always || has_counter(relative) || all_formats().is_data_file(name) ||
      name == "index.h5" || name.ends_with(".metadata") || name.ends_with(".ocdbt") ||
      name == "_METADATA" || name == "_CHECKPOINT_METADATA")
    return true;
  const bool is_suggestive = mentions(relative, kCountedWords) ||
                             mentions(relative, kNewestWords) || mentions(relative, kStateWords);
  if (!is_suggestive && name != relative) return false;
  const auto file = files.open(path);
  const std::string head = read_head(*file);
  const bool may_be_state =
      by_name == HoldsState::sometimes || name.ends_with(".index");  // TensorFlow's.
  if (by_name == HoldsState::usually || (is_suggestive && may_be_state))
    return may_hold_tensors(*file, head);
  if (!is_torch_file(head)) {
    const Format* format = all_formats().by_content(*file, head);
    return format != nullptr && !format->is_for_any_data;
  }
  try {
    return contains_tensor(open_torch_file(*file).root);
  } catch (const FormatError&) {
    return false;  // Some other archive or pickle.
  }
}

// Searches breadth first, so that the limit on looks cuts off the deepest files.
bool leads_to_state(Store& files, const std::string& folder, const std::string& name) {
  if (is_side_file(name)) return false;
  std::deque<std::string> waiting{name};
  for (int looks = 0; !waiting.empty() && looks < kMostLooksForEachName; ++looks) {
    const std::string relative = std::move(waiting.front());
    waiting.pop_front();
    const std::string path = path_inside(folder, relative, folder);
    try {
      const PathKind kind = files.kind(path);
      if (kind == PathKind::file && is_state_file(files, path, relative)) return true;
      if (kind != PathKind::directory || std::ranges::count(relative, '/') + 1 == kDeepestSearch)
        continue;
      for (const std::string& inner : files.list(path)) {
        if (!is_side_file(inner)) waiting.push_back(path_inside(relative, inner, folder));
      }
    } catch (const IoError&) {
      // What cannot be read is judged by its name. A mount point has a "lost+found", for one.
      if (is_named_as_progress(relative) || mentions(relative, kStateWords) ||
          holds_state_by_name(relative) == HoldsState::usually)
        return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::string> checkpoints_in(Store& files, const std::string& folder) {
  std::vector<std::string> names = files.list(folder);
  std::erase_if(names,
                [&](const std::string& name) { return !leads_to_state(files, folder, name); });
  return names;
}

bool holds_saved_state(Store& files, const std::string& step) {
  return leads_to_state(files, parent_directory(step), std::filesystem::path(step).filename());
}

bool is_named_as_progress(const std::string& path) {
  return has_counter(path) || mentions(path, kNewestWords);
}

}  // namespace shardwright
