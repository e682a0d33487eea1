#include "formats/torch/torch_file.h"

#include <algorithm>

#include "formats/common/malformed.h"
#include "formats/common/recognize/recognize.h"
#include "formats/torch/state_tree.h"
#include "formats/torch/tar_container.h"

namespace shardwright {

bool is_torch_file(std::string_view head) {
  return is_zip(head) || torch_save::LegacyContainer::starts(head) ||
         torch_save::TarContainer::starts(head);
}

Catalog open_torch_file(const File& file, std::string* annex) try {
  const std::string head = read_head(file);
  const auto catalog_of = [&](const torch_save::Container& container, const char* format) {
    pickle::CopyBudget budget;
    if (annex != nullptr) *annex = container.annex();
    return Catalog{torch_save::build_state_tree(container, file.as_source(), budget), format};
  };
  if (is_zip(head)) {
    const torch_save::ZipContainer container(file, 0, file.size());
    container.verify_other_records();
    return catalog_of(container, "torch");
  }
  if (torch_save::LegacyContainer::starts(head))
    return catalog_of(torch_save::LegacyContainer(file, 0, file.size()), "torch-legacy");
  if (torch_save::TarContainer::starts(head))
    return catalog_of(torch_save::TarContainer(file, file.size()), "torch-legacy");
  refuse_unknown_file(file, "a torch.save file");
} catch (const Malformed& fault) {
  fault.blame(file.path());
}

}  // namespace shardwright
