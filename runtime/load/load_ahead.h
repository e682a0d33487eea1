#pragma once

#include <span>

#include "runtime/load/matching.h"

namespace shardwright {

/// Fills the targets of `bindings`, which belong to `matching`, now and on this rank alone, so that
/// a module's own code finds them loaded. Those that are loaded, kept or missing are passed over.
/// If one does not fit, the load is bound to fail: then it fills none, and returns false.
bool load_ahead(std::span<Binding* const> bindings, Matching& matching,
                const MatchContext& context);

/// Keeps the bytes level with the names, for a module whose code may look at any tensor.
class CatchUp {
 public:
  /// Both must outlive this.
  CatchUp(Matching& matching, const MatchContext& context)
      : matching_(matching), context_(context) {}

  /// Fills every binding made so far, in one plan, unless a mismatch is known already.
  void operator()();

 private:
  Matching& matching_;
  const MatchContext& context_;
  // How many bindings the earlier calls have dealt with.
  std::size_t done_ = 0;
  bool is_hopeless_ = false;
};

}  // namespace shardwright
