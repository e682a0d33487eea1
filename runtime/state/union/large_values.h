#pragma once

#include <map>
#include <string>

#include "runtime/group/communicator.h"
#include "shard/packed_value.h"

namespace shardwright {

/// Keeps the packed values of a save out of the messages by which ranks unite their states. A short
/// text that tells its content stands in for each, so a value that all ranks hold is never sent.
class LargeValues {
 public:
  /// What all ranks need to know of a value.
  struct Description {
    int holders = 0;
    /// The rank that sends it to those that lack it, or -1 if it is unpacked instead.
    int sender = -1;
    std::size_t size = 0;
    int height = 0;
    bool holds_dict = false;
  };
  /// The values of some ranks, by stand-in.
  using List = std::map<std::string, Description>;

  /// Notes the packed values in the flattened state of this rank.
  List list(const Value& own, int rank);
  static void merge(List& all, const List& later);
  /// Given the list of all ranks, replaces the packed values in `own` by their stand-ins. Dicts are
  /// united key by key, so a value that has one is unpacked instead, unless all ranks agree on it.
  void set_aside(Value& own, const List& all, int ranks);
  /// Collective. Gives every rank the values that only some have.
  void share(Communicator& group);
  /// After share(): replaces the stand-ins in the union.
  void restore(Value& united, int ranks) const;

 private:
  struct Known : Description {
    /// Null until this rank has it.
    PackedPtr value;
  };

  void replace(Value& node, bool is_per_rank, int ranks) const;

  std::map<const PackedValue*, std::string> stand_ins_;
  /// By stand-in, so in the same order on every rank.
  std::map<std::string, Known> known_;
};

}  // namespace shardwright
