#pragma once

#include "formats/registry/folders/companions.h"
#include "runtime/jobs/open/open_together.h"

namespace shardwright {

/// A checkpoint, and the other state in its folder.
struct OpenedFolder {
  Catalog catalog;
  std::vector<Companion> companions;
};

/// Collective. open_together(), which for a directory also finds the companions that any rank
/// sees. Whatever is at `other_operand`, such as the job's destination, is none.
OpenedFolder open_folder_together(Job& job, const std::string& path,
                                  const std::string& other_operand,
                                  StepScope scope = StepScope::whole);

/// Collective. Throws FormatError if it is damaged.
Catalog open_companion_together(Job& job, const Companion& companion);

}  // namespace shardwright
