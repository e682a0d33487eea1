#pragma once

#include <span>

#include "runtime/engine/job.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

/// Fills the targets of `bindings`, which belong to `matching`, now, so that
/// a module's own code finds them loaded. Those that are loaded, kept or missing are passed over.
/// If one does not fit, the load is bound to fail: then it fills none, and returns false.
bool load_ahead(std::span<Binding* const> bindings, Matching& matching, const MatchContext& context,
                EarlyRead how);

/// Fills bindings while the ranks are inside the round that matches names.
///
/// Across hosts, a rank may need bytes that only another can see, or that are best read once for
/// all. Ranks need not have the same hooks, so each fetches on demand.
class EarlyFiller {
 public:
  /// Collective. Both must outlive this.
  EarlyFiller(Job& job, Allocator& allocator)
      : job_(job), allocator_(allocator), spans_hosts_(job.group().topology().hosts > 1) {}

  /// As MatchContext::fill_bindings.
  void fill(std::list<Binding> batch, EarlyRead how);
  /// Collective. For a rank that has finished matching.
  void serve_others();
  bool has_filled() const { return !filled_.empty(); }

 private:
  Job& job_;
  Allocator& allocator_;
  bool spans_hosts_;
  // These stay, since the engine knows their entries by address.
  std::list<std::list<Binding>> filled_;
};

/// The pieces of those bindings that are not loaded yet, and are no later name of a tie.
std::vector<Piece> collect_bindings(Engine& engine, const std::list<Binding>& bindings);
/// Puts the tensors that took the saved shape in the places of their targets.
void install_resized(const std::list<Binding>& bindings, Allocator& allocator);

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
