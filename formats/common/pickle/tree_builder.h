#pragma once

#include <optional>
#include <string>
#include <vector>

#include <shardwright/value.h>

#include "formats/common/pickle/graph.h"

namespace shardwright::pickle {

/// A tree holds a copy of a shared value at each place, so a short pickle can describe an endless
/// tree. This is the memory that the second and later copies may take in one checkpoint.
class CopyBudget {
 public:
  static constexpr std::int64_t kPerPickleByte = 8;
  /// Names and keys are shared all the time, and one this short costs less than the Value around
  /// it.
  static constexpr std::size_t kShortText = 64;

  /// Larger pickles may share more.
  void allow_for(const Graph& graph) { left_ += kPerPickleByte * graph.size(); }
  /// Throws Malformed once the budget is spent.
  void spend(std::size_t bytes);

 private:
  std::size_t left_ = 64 << 20;
};

/// The keys and values, in turn, of a dict or an OrderedDict; nothing for any other value.
std::optional<std::vector<Ref>> mapping_items(const Graph& graph, Ref ref);

/// The bytes that `ref` is, under any protocol; empty for any other value.
std::string bytes_at(const Graph& graph, Ref ref);

/// Turns a graph into a state tree. Python's own containers, numbers and strings become values,
/// and all else inert Objects, except where a subclass knows better.
class TreeBuilder {
 public:
  TreeBuilder(const Graph& graph, CopyBudget& budget);
  virtual ~TreeBuilder() = default;

  /// `depth` is the level at which the root will hang in the checkpoint's tree. Throws Malformed,
  /// with the name of the place.
  Value build(int depth = 0);

 protected:
  /// Marks a node as being converted, for as long as it lives.
  class Visit {
   public:
    Visit(TreeBuilder& builder, Ref ref, int depth);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

   private:
    TreeBuilder& builder_;
    std::uint32_t node_;
    bool was_copying_;
  };

  /// The value of an object or a persistent id that has a meaning of its own.
  virtual std::optional<Value> interpret(Ref ref, int depth) = 0;

  Value convert(Ref ref, int depth);
  /// The same, for a value that messages should name by `key`.
  Value convert_at(Ref key, Ref ref, int depth);
  Object convert_object(Ref ref, int depth);
  /// The place for a new key's value.
  Value& insert(Dict& dict, const Value& key);
  /// Accounts for memory or work, which is free the first time that a node is visited.
  void spend(std::size_t bytes);
  bool is_being_converted(Ref ref) const;
  std::size_t cycles() const { return cycles_; }

  const Graph& graph;

 private:
  Value convert_node(Ref ref, int depth);
  Value convert_call(Ref ref, int depth);
  template <class Sequence>
  Sequence convert_items(Ref ref, int depth);
  Dict convert_entries(std::span<const Ref> items, int depth);
  Object convert_global(Ref ref);
  std::string copy(std::string_view data);
  std::string place() const;

  CopyBudget& budget_;
  std::vector<std::uint8_t> open_at_;  // For each node being converted, its depth plus one.
  std::vector<bool> seen_;
  bool copying_ = false;
  std::size_t cycles_ = 0;
  std::vector<Ref> keys_;
};

}  // namespace shardwright::pickle
