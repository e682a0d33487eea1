#include "formats/safetensors/assets.h"

#include <algorithm>
#include <array>

#include "shard/binary.h"

namespace shardwright::safetensors {
namespace {

bool is_asset(std::string_view name) {
  constexpr std::array<std::string_view, 10> kStarts{"config.json",
                                                     "generation_config.json",
                                                     "tokenizer",
                                                     "vocab",
                                                     "merges.txt",
                                                     "special_tokens_map.json",
                                                     "added_tokens.json",
                                                     "chat_template",
                                                     "spiece",
                                                     "sentencepiece"};
  constexpr std::array<std::string_view, 6> kEnds{".json",  ".txt",      ".model",
                                                  ".jinja", ".tiktoken", ".spm"};
  return name.ends_with("processor_config.json") ||
         (std::any_of(kStarts.begin(), kStarts.end(),
                      [&](auto start) { return name.starts_with(start); }) &&
          std::any_of(kEnds.begin(), kEnds.end(), [&](auto end) { return name.ends_with(end); }));
}

}  // namespace

std::string assets_beside(FileSystem& files, const std::string& path) {
  if (files.kind(path) == PathKind::directory) return path;
  const std::string rooted = "/" + path;
  const bool is_models = rooted.ends_with("/model.safetensors") ||
                         rooted.ends_with("/pytorch_model.bin") || rooted.ends_with(".index.json");
  return is_models ? parent_directory(path) : "";
}

std::vector<std::string> list_assets(FileSystem& files, const std::string& directory) {
  std::vector<std::string> names = files.list(directory);
  std::erase_if(names, [&](const std::string& name) {
    return !is_asset(name) || files.kind(path_inside(directory, name, directory)) != PathKind::file;
  });
  return names;
}

void copy_file(FileSystem& files, const std::string& from, const std::string& to, bool sync) {
  constexpr std::int64_t kStep = 1 << 20;
  const auto source = files.open(from);
  const auto target = files.create(to, source->size());
  for (std::int64_t at = 0; at < source->size(); at += kStep) {
    target->write(at, bytes_of(source->read_string(at, std::min(kStep, source->size() - at))));
  }
  target->finish(sync);
}

}  // namespace shardwright::safetensors
