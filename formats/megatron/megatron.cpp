#include "formats/megatron/megatron.h"

#include "formats/dcp/dcp.h"

namespace shardwright {
namespace megatron {
namespace {

// Only its content shows whether a DCP checkpoint is Megatron's, so all are opened through here.
Catalog open_any_dcp(const OpenContext& context, const std::string& directory) {
  Catalog catalog = open_dcp(context, directory);
  complete_fsdp_dtensor(directory, catalog);
  complete_torch_dist(context.files, directory, catalog);
  return catalog;
}

Recognized recognize(const File& file, std::string_view /*head*/) {
  return base_name(file.path()) == dcp::kMetadataName ? Recognized::maybe : Recognized::no;
}

std::optional<Catalog> open_file(const OpenContext& context, const File& file) {
  return open_any_dcp(context, parent_directory(file.path()));
}

std::optional<Catalog> open_directory(const OpenContext& context, const Directory& directory) {
  if (auto catalog = open_rank_folders(context, directory)) return catalog;
  if (!directory.has(kCommonName) || !is_dcp_directory(context.files, directory.path))
    return std::nullopt;
  return open_any_dcp(context, directory.path);
}

}  // namespace
}  // namespace megatron

std::vector<Format> megatron_formats() {
  return {Format{.name = megatron::kFormatName,
                 .recognize = megatron::recognize,
                 .open_file = megatron::open_file,
                 .open_directory = megatron::open_directory,
                 .make_writer = megatron::make_writer,
                 .inner_folder = megatron::kRelease,
                 .expects_bare_names = true,
                 .carries_model_config = true}};
}

}  // namespace shardwright
