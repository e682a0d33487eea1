#pragma once

#include <optional>

#include "formats/common/format.h"
#include "formats/registry/steps/step_scope.h"

namespace shardwright {

/// How the parts of a step are opened. Neither looks for a step.
struct PartOpeners {
  Catalog (*file)(const OpenContext& context, const std::string& path);
  Catalog (*directory)(const OpenContext& context, const Directory& directory);
};

/// A long run's log makes trainer_state.json larger than read_json_state() takes.
Value read_long_json(const File& file);

/// One catalog for a folder that has the layout of some tool's step. Nothing for any other folder,
/// or where the scope asks for the folder's own checkpoint.
std::optional<Catalog> open_step(const OpenContext& context, const Directory& directory,
                                 StepScope scope, const PartOpeners& openers);

/// What shows that files of a step are gone, or else empty. A script may have saved the model under
/// a name of its own, and so among the folder's other checkpoints.
std::string find_gap_in(const Catalog& step, bool has_other_checkpoints);

/// Makes of a step that was opened whole what the scope `weights` would have given.
void keep_only_weights(Catalog& step);

}  // namespace shardwright
