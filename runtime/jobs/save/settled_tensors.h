#pragma once

#include "runtime/jobs/save/save.h"

namespace shardwright {

struct SavePlan;

/// The settled tensors of a state, as snapshot.h defines them: their part of a plan, and where
/// their copies lie. It serves all states of one outline, and never changes.
class SettledTensors {
 public:
  /// None.
  SettledTensors() = default;
  /// Takes them out of the plan of a whole state, of which this rank holds `own`. Their copies get
  /// places in `staging`, which grows if it must.
  SettledTensors(SavePlan& plan, const Value& own, Tensor& staging);

  /// Moves what is not settled out of `own`, and appends the pieces that copy all other tensors.
  /// Those are valid while `own` lives.
  Dict split(Dict& own, std::vector<Piece>& pieces) const;
  /// The reverse, for the plan of what split() has left on the ranks.
  void join(WriteRequest& rest) const;

 private:
  /// What split() does with an item of a dict.
  struct Step {
    enum class Kind : std::uint8_t { keep, descend, copy, skip };
    Kind kind = Kind::keep;
    /// Where the copies of this rank's shards lie, back to back.
    std::byte* copy = nullptr;
  };
  class Finder;

  void add_steps(const Dict& own, const Dict& skeleton, std::vector<std::byte*>& copies);
  Dict split(Dict& own, const Step*& step, std::vector<Piece>& pieces) const;
  Dict join(Dict rest, const Dict& skeleton) const;

  /// The union's dicts. A settled tensor is its position in `entries_`, and other values are None.
  Dict skeleton_;
  /// Over the copies.
  std::vector<EntryPtr> entries_;
  /// For the items of this rank's dicts, parents first.
  std::vector<Step> steps_;
  /// Has their `shardings` and `replicated`.
  WriteRequest request_;
};

}  // namespace shardwright
