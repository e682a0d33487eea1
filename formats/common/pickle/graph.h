#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::pickle {

/// A value of a Graph: the number of a node or, with the top bit set, a small integer itself.
enum class Ref : std::uint32_t {};

inline constexpr Ref kAbsent{0};
inline constexpr Ref kNone{1};
inline constexpr Ref kFalse{2};
inline constexpr Ref kTrue{3};
inline constexpr Ref kEmptyTuple{4};

enum class Kind : std::uint8_t {
  absent,
  none,
  boolean,
  integer,
  real,
  // These have data().
  big_integer,
  text,
  bytes,
  bytearray,
  // These have items(); a dict's are key, value, key, value.
  tuple,
  list,
  dict,
  set,
  frozenset,
  global,
  persistent,
  // These have parts().
  call,
  instance,
};

/// The name of a class or function.
struct Global {
  std::string_view module;
  std::string_view name;
  friend bool operator==(const Global&, const Global&) = default;
};

/// How Python would have made an object, and what it would then have given it.
struct Parts {
  Ref callable = kAbsent;
  Ref args = kAbsent;
  Ref state = kAbsent;
  Ref kwargs = kAbsent;
  Ref items = kAbsent;    ///< A list.
  Ref entries = kAbsent;  ///< A dict.
};

/// What a pickle describes, as flat tables that refer to its bytes, which must outlive the graph.
/// Values may be shared and may hold themselves. Asked about a value of the wrong kind, a getter
/// answers with nothing, so that callers need check only the end of a chain.
class Graph {
 public:
  Ref root() const { return root_; }
  /// The pickle's length, up to and including its STOP.
  std::size_t size() const { return size_; }
  std::size_t node_count() const { return nodes_.size(); }
  /// The argument of each `persistent` value, in the pickle's order.
  std::span<const Ref> persistent_ids() const { return persistent_ids_; }

  static bool is_node(Ref ref) { return (number(ref) & kInline) == 0; }
  static std::uint32_t number(Ref ref) { return static_cast<std::uint32_t>(ref); }
  static Ref small_integer(std::size_t value) {
    return Ref{static_cast<std::uint32_t>(value) | kInline};
  }

  Kind kind(Ref ref) const { return is_node(ref) ? node(ref).kind : Kind::integer; }
  bool is_object(Ref ref) const { return kind(ref) >= Kind::call; }

  std::optional<std::int64_t> integer(Ref ref) const {
    if (!is_node(ref)) return number(ref) & ~kInline;
    if (node(ref).kind != Kind::integer) return std::nullopt;
    return static_cast<std::int64_t>(node(ref).bits());
  }
  double real(Ref ref) const;

  std::string_view data(Ref ref) const {
    if (kind(ref) < Kind::big_integer || kind(ref) > Kind::bytearray) return {};
    const Node& held = node(ref);
    return {(held.indirect ? decoded_.data() : bytes_.data()) + held.a, held.b};
  }
  std::string_view text(Ref ref) const { return kind(ref) == Kind::text ? data(ref) : ""; }

  std::span<const Ref> items(Ref ref) const {
    if (kind(ref) < Kind::tuple || kind(ref) > Kind::frozenset) return {};
    return {items_.data() + node(ref).a, node(ref).b};
  }
  Ref item(Ref ref, std::size_t index) const {
    const std::span<const Ref> all = items(ref);
    return index < all.size() ? all[index] : kAbsent;
  }
  /// The value under a text key of a dict. Scans it.
  Ref find(Ref dict, std::string_view key) const;

  Global global(Ref ref) const {
    if (kind(ref) != Kind::global) return {};
    return {text(Ref{node(ref).a}), text(Ref{node(ref).b})};
  }
  Ref persistent_id(Ref ref) const {
    return kind(ref) == Kind::persistent ? Ref{node(ref).a} : kAbsent;
  }

  Parts parts(Ref ref) const {
    if (!is_object(ref)) return {};
    const Node& held = node(ref);
    return held.indirect ? long_parts_[held.a] : Parts{Ref{held.a}, Ref{held.b}, Ref{held.c}};
  }
  /// The class or function that makes an object.
  Global type_of(Ref ref) const { return global(parts(ref).callable); }

 private:
  friend class GraphBuilder;
  static constexpr std::uint32_t kInline = 1U << 31;

  // What a, b and c hold: for numbers, the bits; for data, offset and length; for containers,
  // offset, length and capacity; for objects, callable, args and state.
  struct Node {
    Kind kind = Kind::absent;
    bool indirect = false;  // The offset is into decoded_, or `a` is an index into long_parts_.
    std::uint32_t a = 0;
    std::uint32_t b = 0;
    std::uint32_t c = 0;
    std::uint64_t bits() const { return std::uint64_t{a} << 32 | b; }
  };

  const Node& node(Ref ref) const { return nodes_[number(ref)]; }

  std::string_view bytes_;
  std::string decoded_;
  std::vector<Node> nodes_;
  std::vector<Ref> items_;
  std::vector<Parts> long_parts_;
  std::vector<Ref> persistent_ids_;
  Ref root_ = kAbsent;
  std::size_t size_ = 0;
};

/// Adds values to a graph. Spans and views from the graph do not last past the next addition.
class GraphBuilder {
 public:
  explicit GraphBuilder(std::string_view bytes);

  const Graph& graph() const { return graph_; }
  Graph finish(Ref root, std::size_t size);

  Ref integer(std::int64_t value) {
    if (value >= 0 && value < Graph::kInline) return Graph::small_integer(value);
    return number(Kind::integer, static_cast<std::uint64_t>(value));
  }
  Ref number(Kind kind, std::uint64_t bits) {
    return add(kind, static_cast<std::uint32_t>(bits >> 32), static_cast<std::uint32_t>(bits));
  }
  /// `part` lies inside the pickle's bytes.
  Ref data(Kind kind, std::string_view part) {
    return add(kind, part.data() - graph_.bytes_.data(), part.size());
  }
  Ref copied_data(Kind kind, std::string_view data);
  Ref container(Kind kind, std::span<const Ref> items) {
    const std::size_t first = graph_.items_.size();
    for (const Ref item : items) graph_.items_.push_back(item);
    return add(kind, first, items.size(), items.size());
  }
  Ref global(Ref module, Ref name) {
    return add(Kind::global, Graph::number(module), Graph::number(name));
  }
  Ref persistent(Ref id);
  Ref object(Kind kind, Ref callable, Ref args) {
    return add(kind, Graph::number(callable), Graph::number(args));
  }

  void extend(Ref container, std::span<const Ref> items);
  void set_parts(Ref object, const Parts& parts);

 private:
  Ref add(Kind kind, std::size_t a = 0, std::size_t b = 0, std::size_t c = 0) {
    Graph::Node& node = graph_.nodes_.emplace_back();
    node.kind = kind;
    node.a = static_cast<std::uint32_t>(a);
    node.b = static_cast<std::uint32_t>(b);
    node.c = static_cast<std::uint32_t>(c);
    return Ref{static_cast<std::uint32_t>(graph_.nodes_.size() - 1)};
  }

  Graph graph_;
};

}  // namespace shardwright::pickle
