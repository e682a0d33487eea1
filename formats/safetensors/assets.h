#pragma once

#include "formats/io/file_system.h"

// The files beside a model's weights that Transformers needs: its configuration and its tokenizer.
namespace shardwright::safetensors {

/// Whether a file of this name is a model's configuration or part of its tokenizer.
bool is_asset(std::string_view name);
/// Assets of one kind are read together.
enum class AssetKind { model, tokenizer, processor };
AssetKind kind_of_asset(std::string_view name);
/// The folder in which the checkpoint at `path` would have them, or empty if it is no model's.
std::string assets_beside(FileSystem& files, const std::string& path);
/// Their names in `directory`. Code is never among them.
std::vector<std::string> list_assets(FileSystem& files, const std::string& directory);
void copy_file(FileSystem& files, const std::string& from, const std::string& to, bool sync);

}  // namespace shardwright::safetensors
