#include "runtime/group/collectives.h"

namespace shardwright {

void Collectives::together(std::string_view phase, const std::function<void()>& work) {
  together(phase, work, [] {});
}

bool Collectives::any(std::string_view phase, bool own) {
  return reduce(
      phase, [&] { return own; }, [](bool& into, bool other) { into = into || other; });
}

}  // namespace shardwright
