#include "runtime/state/target/load_ahead.h"

#include <algorithm>
#include <iterator>

namespace shardwright {

bool load_ahead(std::span<Binding* const> bindings, Matching& matching, const MatchContext& context,
                EarlyRead how) {
  // The check works on copies, since the check of all bindings reports on these again.
  Matching batch;
  for (const Binding* binding : bindings) {
    if (!binding->is_loaded) batch.bindings.push_back(*binding);
  }
  check_bindings(batch, context);
  if (!batch.mismatch.misfits.empty()) return false;
  if (batch.bindings.empty()) return true;

  context.fill_bindings(std::move(batch.bindings), how);
  // The later check will find the new shapes in place, and so cannot report these.
  std::ranges::move(batch.report.resized, std::back_inserter(matching.report.resized));
  std::ranges::sort(batch.report.kept);
  for (Binding* binding : bindings) {
    if (binding->entry && !std::ranges::binary_search(batch.report.kept, binding->name))
      binding->is_loaded = true;
  }
  return true;
}

std::vector<Piece> collect_bindings(Engine& engine, const std::list<Binding>& bindings) {
  std::vector<Piece> pieces;
  pieces.reserve(bindings.size());
  for (const Binding& binding : bindings) {
    if (binding.tied_to != nullptr || binding.is_loaded) continue;
    engine.collect(*binding.entry, binding.destination(), pieces);
  }
  return pieces;
}

void install_resized(const std::list<Binding>& bindings, Allocator& allocator) {
  for (const Binding& binding : bindings) {
    const Value& resized = (binding.tied_to != nullptr ? *binding.tied_to : binding).resized;
    if (!resized.is<None>()) allocator.install(binding.target, resized);
  }
}

void EarlyFiller::fill(std::list<Binding> batch, EarlyRead how) {
  const std::list<Binding>& bindings = filled_.emplace_back(std::move(batch));
  Engine& engine = job_.engine();
  for (const Binding& binding : bindings) engine.set_name(*binding.entry, binding.saved_name);
  std::vector<Piece> pieces = collect_bindings(engine, bindings);
  engine.synchronize();  // A hook may have work under way.
  if (spans_hosts_ && how == EarlyRead::with_others) {
    job_.fetch_on_demand(std::move(pieces));
  } else {
    job_.fetch_alone(std::move(pieces));
  }
  install_resized(bindings, allocator_);
}

void EarlyFiller::serve_others() {
  if (spans_hosts_) job_.serve_others();
}

void CatchUp::operator()() {
  if (is_hopeless_ || !matching_.mismatch.empty()) return;
  std::list<Binding>& all = matching_.bindings;
  std::vector<Binding*> fresh;
  const auto count = static_cast<std::ptrdiff_t>(all.size() - done_);
  for (auto binding = std::prev(all.end(), count); binding != all.end(); ++binding)
    fresh.push_back(&*binding);
  is_hopeless_ = !load_ahead(fresh, matching_, context_, EarlyRead::with_others);
  done_ = all.size();
}

}  // namespace shardwright
