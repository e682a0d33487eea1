#include "formats/torch/torch_file.h"

#include <algorithm>

#include "formats/malformed.h"
#include "formats/torch/state_tree.h"

namespace shardwright {
namespace {

constexpr std::int64_t kHeadSize = 512;

bool is_tar(std::string_view head) {
  using namespace std::string_view_literals;
  constexpr std::size_t kMagicOffset = 257;
  const std::string_view magic = head.substr(std::min(head.size(), kMagicOffset));
  return magic.starts_with("ustar\0"sv) || magic.starts_with("ustar  \0"sv);
}

}  // namespace

bool is_torch_file(std::string_view head) {
  return is_zip(head) || torch_save::LegacyContainer::starts(head) || is_tar(head);
}

Catalog open_torch_file(const File& file) try {
  const std::string head = file.read_string(0, std::min(file.size(), kHeadSize));
  pickle::CopyBudget budget;
  if (is_zip(head)) {
    const torch_save::ZipContainer container(file, 0, file.size());
    container.verify_other_records();
    return {torch_save::build_state_tree(container, file.as_source(), budget), "torch"};
  }
  if (torch_save::LegacyContainer::starts(head)) {
    const torch_save::LegacyContainer container(file, 0, file.size());
    return {torch_save::build_state_tree(container, file.as_source(), budget), "torch-legacy"};
  }
  if (is_tar(head)) {
    fail<Malformed>(
        "is a tar archive. If it holds a checkpoint, unpack it; if it is the earliest form of "
        "torch.save, which is not supported, load it in PyTorch and save it again");
  }
  fail<Malformed>("is not a torch.save file");
} catch (const Malformed& fault) {
  fault.blame(file.path());
}

}  // namespace shardwright
