#pragma once

#include <string>
#include <string_view>

#include "formats/common/format.h"
#include "shard/catalog.h"

// A model folder may hold its weights twice, as in model.safetensors and pytorch_model.bin. Either
// may be left over from an older save.
namespace shardwright {

/// Whether two files, or indexes, are named as one model's weights in different formats.
bool are_named_as_copies(std::string_view first, std::string_view second);

enum class Agreement { unrelated, same, different };

struct CopyVerdict {
  Agreement agreement = Agreement::unrelated;
  /// The first tensor that is different.
  std::string tensor;
};

/// Compares the tensors that both have, also under another prefix or in another precision. Only
/// samples are read, about a MiB in all. So that no difference escapes, the tensors of `catalog`
/// borrow the checksums of `copy`, which are then verified as they are loaded.
CopyVerdict compare_with_copy(const OpenContext& context, Catalog& catalog, const Catalog& copy);

}  // namespace shardwright
