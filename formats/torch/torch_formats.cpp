#include <algorithm>
#include <array>
#include <map>

#include "formats/common/publish/file_writer.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/zip/zip_reader.h"
#include "formats/torch/archive_writer.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_set.h"

namespace shardwright {
namespace {

// Tokenizers, data sets and other runtimes use ".bin" too.
constexpr auto kTorchExtensions = std::to_array<Extension>({{".pt", HoldsState::usually},
                                                            {".pth", HoldsState::usually},
                                                            {".bin", HoldsState::sometimes},
                                                            {".ckpt", HoldsState::always}});

// Any zip or tar starts as a torch.save file does, unless its first member is the pickle.
Recognized recognize_torch_file(const File& /*file*/, std::string_view head) {
  if (!is_torch_file(head)) return Recognized::no;
  const bool is_archive = is_zip(head) || head.find("ustar") != head.npos;
  return is_archive && head.find("/data.pkl") == head.npos ? Recognized::maybe : Recognized::yes;
}

// Files whose names differ only in their numbers, or one whose name says that it is a rank's.
std::vector<std::string> torch_rank_names(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<std::string>> sets;
  for (const std::string& name : names) {
    const bool is_torch =
        std::ranges::any_of(kTorchExtensions, [&](auto& one) { return name.ends_with(one.text); });
    if (is_torch && !name.starts_with('.') && name.find("-of-") == name.npos)
      sets[without_numbers(name)].push_back(name);
  }
  std::vector<std::string> found;
  for (const auto& [form, set] : sets) {
    if (set.size() > 1 || names_a_rank(set[0])) found.insert(found.end(), set.begin(), set.end());
  }
  return found;
}

template <torch_save::Style style>
std::unique_ptr<Writer> make_torch_writer(const WriteRequest& request, const Formats& formats) {
  torch_save::Archive archive(style);
  archive.add_tree(request.catalog.root);
  FileLayout layout;
  archive.lay_out(layout,
                  torch_save::annex_beside(archive.pickler(), request.catalog, request.path));
  return std::make_unique<FileWriter>(
      request, formats, std::move(layout),
      torch_save::warnings_about(archive.pickler().foreign_names()));
}

}  // namespace

std::vector<Format> torch_formats() {
  const auto open_file = [](const OpenContext& context, const File& file) {
    return std::optional(open_lone_torch_file(context, file));
  };
  return {
      Format{.name = "torch",
             .extensions = {kTorchExtensions.begin(), kTorchExtensions.end()},
             .recognize = recognize_torch_file,
             .open_file = open_file,  // Also of the legacy format.
             .make_writer = make_torch_writer<torch_save::Style::zip>},
      Format{.name = "torch-legacy", .make_writer = make_torch_writer<torch_save::Style::legacy>},
      Format{.name = "torch-sharded",
             .rank_files = torch_rank_names,
             .open_rank_files = open_torch_ranks,
             .find_checkpoints =
                 [](const Directory& in) { return std::vector{find_rank_checkpoint(in)}; },
             .make_writer = make_torch_sharded_writer,
             .is_sharded = true,
             .holds_replicas = true}};
}

}  // namespace shardwright
