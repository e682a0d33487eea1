#pragma once

#include <string>
#include <vector>

#include "formats/common/format.h"

// The run folders of other training tools, which name their steps in ways of their own.
namespace shardwright {

struct OtherStep {
  enum class State {
    unfinished,  ///< It lacks the file that its tool writes last.
    known,       ///< It is a finished step of a tool that is known.
    unknown,     ///< It is named as a step, but may be anything.
  };
  std::string name;
  /// From its name, or for Lightning from its content.
  std::int64_t number = 0;
  /// Whether `number` counts saves or epochs, and not steps.
  bool is_counted = false;
};

/// The names in a run folder that other tools give their steps, oldest first. There are none if
/// they are named in several ways, since the numbers of two tools cannot be compared.
std::vector<OtherStep> other_steps_in(const Directory& run);
OtherStep::State state_of(const Directory& run, const OtherStep& step);
/// The subdirectory that a framework's `latest` file names, or empty if there is no such file.
std::string latest_in(const Directory& run);
/// Megatron's steps up to the one that its tracker names, oldest first. They are not among
/// other_steps_in(), since the tracker alone says which of them count.
std::vector<OtherStep> tracked_steps_in(const Directory& run);
/// Throws a FormatError if the folder shows that `chosen` may not be the newest of its `steps`.
void require_sure_order(const Directory& run, const std::vector<OtherStep>& steps,
                        const OtherStep& chosen);
/// The subfolders that have the layout of a step, under a name that no tool gives one.
std::vector<std::string> steps_under_other_names(const Directory& run);
/// Whether it names a step by the count of saves or of epochs.
bool is_counted_name(std::string_view name);
/// The step that such a name gives by itself, or -1.
std::int64_t step_in_other_name(std::string_view name);

}  // namespace shardwright
