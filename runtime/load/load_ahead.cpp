#include "runtime/load/load_ahead.h"

#include <algorithm>
#include <iterator>

namespace shardwright {

bool load_ahead(std::span<Binding* const> bindings, Matching& matching,
                const MatchContext& context) {
  // The check works on copies, since the check of all bindings reports on these again.
  Matching batch;
  for (const Binding* binding : bindings) {
    if (!binding->is_loaded) batch.bindings.push_back(*binding);
  }
  check_bindings(batch, context);
  if (!batch.mismatch.misfits.empty()) return false;
  if (batch.bindings.empty()) return true;

  context.fill_bindings(std::move(batch.bindings));
  // The later check will find the new shapes in place, and so cannot report these.
  std::ranges::move(batch.report.resized, std::back_inserter(matching.report.resized));
  std::ranges::sort(batch.report.kept);
  for (Binding* binding : bindings) {
    if (binding->entry && !std::ranges::binary_search(batch.report.kept, binding->name))
      binding->is_loaded = true;
  }
  return true;
}

void CatchUp::operator()() {
  if (is_hopeless_ || !matching_.mismatch.empty()) return;
  std::list<Binding>& all = matching_.bindings;
  std::vector<Binding*> fresh;
  const auto count = static_cast<std::ptrdiff_t>(all.size() - done_);
  for (auto binding = std::prev(all.end(), count); binding != all.end(); ++binding)
    fresh.push_back(&*binding);
  is_hopeless_ = !load_ahead(fresh, matching_, context_);
  done_ = all.size();
}

}  // namespace shardwright
