#include "formats/common/foreign_writers.h"
#include "formats/common/publish/file_writer.h"
#include "formats/torch/archive_writer.h"

namespace shardwright {
namespace {

std::unique_ptr<Writer> make_writer_of(const WriteRequest& request, torch_save::Style style) {
  torch_save::Archive archive(style);
  archive.add_tree(request.catalog.root);
  FileLayout layout;
  archive.lay_out(layout,
                  torch_save::annex_beside(archive.pickler(), request.catalog, request.path));
  return std::make_unique<FileWriter>(
      request, std::move(layout), torch_save::warnings_about(archive.pickler().foreign_names()));
}

}  // namespace

std::unique_ptr<Writer> make_torch_writer(const WriteRequest& request) {
  return make_writer_of(request, torch_save::Style::zip);
}

std::unique_ptr<Writer> make_torch_legacy_writer(const WriteRequest& request) {
  return make_writer_of(request, torch_save::Style::legacy);
}

}  // namespace shardwright
