#include "formats/common/pickle/tree_builder.h"

#include "formats/common/malformed.h"
#include "formats/common/pickle/literals.h"
#include "shard/limits.h"
#include "shard/tensor_keys.h"
#include "shard/tree.h"

namespace shardwright::pickle {
namespace {

static_assert(limits::kNesting < 255, "depths are kept in bytes");

// With a list's links, a hash table's node and the allocator's headers.
constexpr std::size_t kDictItemCost = sizeof(DictItem) + 80;
constexpr std::size_t kShortText = CopyBudget::kShortText;

// Protocols up to 2 write Python 2's names.
Global modern(Global type) {
  if (type.module == "copy_reg") return {"copyreg", type.name};
  if (type.module != "__builtin__") return type;
  if (type.name == "xrange") return {"builtins", "range"};
  if (type.name == "unicode") return {"builtins", "str"};
  if (type.name == "long") return {"builtins", "int"};
  return {"builtins", type.name};
}

Object builtin_call(const char* name, Value argument) {
  Tuple args;
  args.push_back(std::move(argument));
  Object call{Object::Kind::call, "builtins", name};
  call.parts["args"] = std::move(args);
  return call;
}

}  // namespace

void CopyBudget::spend(std::size_t bytes) {
  if (bytes > left_) {
    fail<Malformed>(
        "the pickle refers to the same values so often that their copies would not fit "
        "in the 64 MiB allowed for them");
  }
  left_ -= bytes;
}

std::optional<std::vector<Ref>> mapping_items(const Graph& graph, Ref ref) {
  std::vector<Ref> items;
  if (graph.kind(ref) != Kind::dict) {
    const Parts parts = graph.parts(ref);
    if (graph.global(parts.callable) != Global{"collections", "OrderedDict"} ||
        graph.items(parts.args).size() > 1 || parts.items != kAbsent) {
      return std::nullopt;
    }
    // Python 2 passes a list of pairs.
    if (const Ref pairs = graph.item(parts.args, 0); pairs != kAbsent) {
      if (graph.kind(pairs) != Kind::list) return std::nullopt;
      for (const Ref pair : graph.items(pairs)) {
        if (graph.items(pair).size() != 2) fail<Malformed>("corrupt: an OrderedDict has no pairs");
        items.insert(items.end(), {graph.item(pair, 0), graph.item(pair, 1)});
      }
    }
    ref = parts.entries;
  }
  items.insert(items.end(), graph.items(ref).begin(), graph.items(ref).end());
  return items;
}

std::string bytes_at(const Graph& graph, Ref ref) {
  if (graph.kind(ref) == Kind::bytes) return std::string(graph.data(ref));
  if (graph.type_of(ref) != Global{"_codecs", "encode"}) return {};
  return to_latin1(graph.text(graph.item(graph.parts(ref).args, 0))).value_or("");
}

TreeBuilder::Visit::Visit(TreeBuilder& builder, Ref ref, int depth)
    : builder_(builder), node_(Graph::number(ref)), was_copying_(builder.copying_) {
  builder.open_at_[node_] = static_cast<std::uint8_t>(depth + 1);
  builder.copying_ = was_copying_ || builder.seen_[node_];
  builder.seen_[node_] = true;
}

TreeBuilder::Visit::~Visit() {
  builder_.open_at_[node_] = 0;
  builder_.copying_ = was_copying_;
}

TreeBuilder::TreeBuilder(const Graph& graph, CopyBudget& budget)
    : graph(graph), budget_(budget), open_at_(graph.node_count()), seen_(graph.node_count()) {
  budget.allow_for(graph);
}

Value TreeBuilder::build(int depth) {
  try {
    return convert(graph.root(), depth);
  } catch (const Malformed& fault) {
    if (keys_.empty()) throw;
    fail<Malformed>("{} (at {})", fault.what(), quote(place()));
  }
}

std::string TreeBuilder::place() const {
  constexpr std::size_t kLongest = 200;
  std::string name;
  for (const Ref key : keys_) {
    const auto number = graph.integer(key);
    name = join_name(name, number ? std::to_string(*number) : graph.text(key).substr(0, kLongest));
    if (name.size() > kLongest) return name + "...";
  }
  return name;
}

void TreeBuilder::spend(std::size_t bytes) {
  if (copying_) budget_.spend(bytes);
}

bool TreeBuilder::is_being_converted(Ref ref) const {
  return Graph::is_node(ref) && open_at_[Graph::number(ref)] != 0;
}

std::string TreeBuilder::copy(std::string_view data) {
  if (data.size() > kShortText) spend(data.size());
  return std::string(data);
}

Value& TreeBuilder::insert(Dict& dict, const Value& key) {
  spend(kDictItemCost);
  const std::size_t size = dict.size();
  Value& value = dict[key];
  if (dict.size() == size) fail<Malformed>("a dict has the key {:.200} twice", repr(key));
  return value;
}

Value TreeBuilder::convert_at(Ref key, Ref ref, int depth) {
  // Left in place by an exception, for build() to report.
  keys_.push_back(key);
  Value value = convert(ref, depth);
  keys_.pop_back();
  return value;
}

Value TreeBuilder::convert(Ref ref, int depth) {
  // A cycle's record and a set's wrapping take levels of their own.
  if (depth > limits::kNesting - 2) {
    fail<Malformed>("the state is nested too deeply; the limit is {} levels", limits::kNesting - 2);
  }
  if (const auto number = graph.integer(ref)) return *number;
  if (is_being_converted(ref)) {
    spend(kDictItemCost);
    ++cycles_;
    return Object{Object::Kind::cycle, "", "", {{"up", depth + 1 - open_at_[Graph::number(ref)]}}};
  }
  const Visit visit(*this, ref, depth);
  return convert_node(ref, depth);
}

Value TreeBuilder::convert_node(Ref ref, int depth) {
  switch (graph.kind(ref)) {
    case Kind::boolean:
      return ref == kTrue;
    case Kind::real:
      return graph.real(ref);
    case Kind::big_integer:
      return BigInt{copy(graph.data(ref))};
    case Kind::text:
      return copy(graph.data(ref));
    case Kind::bytes:
      return Bytes{copy(graph.data(ref))};
    case Kind::tuple:
      return convert_items<Tuple>(ref, depth);
    case Kind::list:
      return convert_items<List>(ref, depth);
    case Kind::dict:
      return without_tensor_keys(convert_entries(graph.items(ref), depth), depth);
    case Kind::global:
      return convert_global(ref);
    // These three take the form that the older protocols give them.
    case Kind::bytearray:
      spend(kDictItemCost + sizeof(Value));
      return builtin_call("bytearray", Bytes{copy(graph.data(ref))});
    case Kind::set:
    case Kind::frozenset:
      spend(kDictItemCost + sizeof(Value));
      return builtin_call(graph.kind(ref) == Kind::set ? "set" : "frozenset",
                          convert_items<List>(ref, depth + 2));
    case Kind::persistent:
    case Kind::call:
    case Kind::instance:
      return convert_call(ref, depth);
    default:
      return None{};
  }
}

template <class Sequence>
Sequence TreeBuilder::convert_items(Ref ref, int depth) {
  const std::span<const Ref> items = graph.items(ref);
  spend(items.size() * (sizeof(Value) + 16));
  Sequence values;
  values.reserve(items.size());
  for (const Ref item : items) {
    values.push_back(convert_at(Graph::small_integer(values.size()), item, depth + 1));
  }
  return values;
}

Dict TreeBuilder::convert_entries(std::span<const Ref> items, int depth) {
  Dict dict;
  for (std::size_t i = 0; i < items.size(); i += 2) {
    Value& value = insert(dict, convert(items[i], depth + 1));
    value = convert_at(items[i], items[i + 1], depth + 1);
  }
  return dict;
}

Object TreeBuilder::convert_global(Ref ref) {
  const Global type = modern(graph.global(ref));
  // The names are nodes of their own, which any number of globals can share.
  const std::size_t size = type.module.size() + type.name.size();
  if (size > 4 * kShortText || copying_) budget_.spend(size);
  return {Object::Kind::global, std::string(type.module), std::string(type.name)};
}

Value TreeBuilder::convert_call(Ref ref, int depth) {
  if (auto value = interpret(ref, depth)) return *std::move(value);
  if (graph.kind(ref) == Kind::persistent) {
    fail<Malformed>("the pickle refers to something outside itself that is no storage");
  }
  const Parts parts = graph.parts(ref);
  const Global type = modern(graph.global(parts.callable));
  const Ref first = graph.item(parts.args, 0);
  if (type == Global{"builtins", "bytes"} && first == kAbsent) return Bytes{};
  if (type == Global{"_codecs", "encode"} && graph.kind(first) == Kind::text &&
      graph.text(graph.item(parts.args, 1)) == "latin1") {
    const Visit visit(*this, first, depth);
    spend(graph.text(first).size());
    if (auto bytes = to_latin1(graph.text(first))) return Bytes{*std::move(bytes)};
  }
  if (parts.state == kAbsent || graph.kind(parts.state) == Kind::dict) {
    if (const auto items = mapping_items(graph, ref)) {
      const auto convert_part = [&](Ref part, std::span<const Ref> entries) {
        if (part == kAbsent) return convert_entries(entries, depth);
        if (is_being_converted(part)) fail<Malformed>("corrupt: an OrderedDict is made of itself");
        const Visit visit(*this, part, depth);
        return convert_entries(entries, depth);
      };
      Dict dict = convert_part(first, *items);
      dict.set_kind(Dict::Kind::ordered);
      if (!graph.items(parts.state).empty()) {
        dict.attributes() = convert_part(parts.state, graph.items(parts.state));
      }
      return without_tensor_keys(std::move(dict), depth);
    }
  }
  return convert_object(ref, depth);
}

Object TreeBuilder::convert_object(Ref ref, int depth) {
  const Parts parts = graph.parts(ref);
  Object object = convert_global(parts.callable);
  object.kind = graph.kind(ref) == Kind::call ? Object::Kind::call : Object::Kind::instance;
  const auto add = [&](const char* name, Ref part) {
    if (part != kAbsent) insert(object.parts, name) = convert(part, depth + 1);
  };
  if (graph.kind(parts.callable) != Kind::global) add("callable", parts.callable);
  if (!graph.items(parts.args).empty()) add("args", parts.args);
  add("kwargs", parts.kwargs);
  add("state", parts.state);
  add("items", parts.items);
  add("entries", parts.entries);
  return object;
}

}  // namespace shardwright::pickle
