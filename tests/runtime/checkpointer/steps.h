#pragma once

#include <filesystem>

#include "tests/runtime/states.h"

namespace shardwright::test {

using Steps = std::vector<std::int64_t>;

/// A state in which every value is `mark`.
inline Dict marked(int mark) {
  return {{"weight", floats(Floats(3000, static_cast<float>(mark)))}, {"mark", mark}};
}

/// The mark of such a state, or -1 if it is a mixture.
inline std::int64_t mark_of(const Dict& state) {
  const std::int64_t mark = state.at("mark").as<std::int64_t>();
  return floats_of(state.at("weight")) == Floats(3000, static_cast<float>(mark)) ? mark : -1;
}

inline std::int64_t resumed_mark(const std::string& folder, const ResumeOptions& options = {}) {
  Dict state = marked(0);
  Checkpointer(folder).resume(state, options);
  return mark_of(state);
}

inline Names names_in(const std::string& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace shardwright::test
