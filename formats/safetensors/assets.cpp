#include "formats/safetensors/assets.h"

#include <algorithm>
#include <array>

#include "shard/binary.h"

namespace shardwright::safetensors {

bool is_asset(std::string_view name) {
  constexpr std::array kNames{"config.json",       "generation_config.json",
                              "merges.txt",        "special_tokens_map.json",
                              "added_tokens.json", "source.spm",
                              "target.spm",        "spm.model",
                              "bpe.codes",         "tekken.json"};
  constexpr std::array kStarts{"tokenizer", "vocab", "chat_template", "spiece", "sentencepiece"};
  constexpr std::array kEnds{".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm"};
  return std::ranges::find(kNames, name) != kNames.end() ||
         name.ends_with("processor_config.json") || name.starts_with("tokenizer.model.v") ||
         (std::ranges::any_of(kStarts, [&](auto start) { return name.starts_with(start); }) &&
          std::ranges::any_of(kEnds, [&](auto end) { return name.ends_with(end); }));
}

AssetKind kind_of_asset(std::string_view name) {
  if (name == "config.json" || name == "generation_config.json") return AssetKind::model;
  return name.ends_with("processor_config.json") ? AssetKind::processor : AssetKind::tokenizer;
}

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
