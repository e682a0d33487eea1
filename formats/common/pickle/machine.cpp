#include "formats/common/pickle/machine.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "formats/common/pickle/literals.h"
#include "formats/common/pickle/opcodes.h"
#include "shard/huge_pages.h"

namespace shardwright::pickle {
namespace {

constexpr int kHighestProtocol = 5;

class Machine {
 public:
  Machine(std::string_view bytes, PersistentLoad persistent_load)
      : bytes_(bytes), persistent_load_(persistent_load), builder_(bytes) {
    stack_.reserve(32);
    floors_.reserve(8);
    reserve_large(memo_, std::min<std::size_t>(bytes.size() / 6 + 8, 4 << 20));
  }

  // A call for each small step would double the time of a large pickle.
  [[gnu::flatten]] Graph run();

 private:
  const Graph& graph() const { return builder_.graph(); }

  [[noreturn, gnu::noinline]] void corrupt(std::string_view cause) const {
    fail<Malformed>("corrupt pickle: {}, near its byte {}", cause, at_);
  }
  template <class T>
  T valid(std::optional<T> literal) const {
    if (!literal) corrupt("a number or string cannot be parsed");
    return *std::move(literal);
  }
  [[noreturn, gnu::noinline]] void ended(std::uint64_t wanted) const {
    throw Incomplete(at_ + std::min<std::uint64_t>(wanted, std::uint64_t{1} << 62));
  }

  std::string_view take(std::uint64_t size) {
    if (size > bytes_.size() - at_) ended(size);
    at_ += size;
    return {bytes_.data() + at_ - size, size};
  }
  template <class T>
  T fixed() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <class Length>
  std::string_view counted() {
    return take(fixed<Length>());
  }
  std::string_view line() {
    const std::size_t length = std::min(bytes_.find('\n', at_), bytes_.size()) - at_;
    return take(length + 1).substr(0, length);
  }

  void push(Ref ref) { stack_.push_back(ref); }
  std::span<const Ref> last(std::size_t count) const {
    if (count > stack_.size() - floor_) corrupt("an opcode lacks its operands");
    return std::span(stack_).last(count);
  }
  Ref top() const { return last(1)[0]; }
  Ref pop() {
    const Ref ref = top();
    stack_.pop_back();
    return ref;
  }
  void drop(std::size_t count) { stack_.erase(stack_.end() - std::ptrdiff_t(count), stack_.end()); }
  // Removes the last mark and counts the values above it.
  std::size_t unmark() {
    if (floors_.empty()) corrupt("an opcode lacks its mark");
    const std::size_t count = stack_.size() - floor_;
    floor_ = floors_.back();
    floors_.pop_back();
    return count;
  }

  Ref collect(Kind kind, std::size_t count) {
    if (kind == Kind::dict && count % 2 != 0) corrupt("a key lacks its value");
    const Ref container = builder_.container(kind, last(count));
    drop(count);
    return container;
  }

  Ref integer(std::string_view bytes, bool in_pickle);
  [[gnu::noinline]] Ref decimal(std::string_view digits);
  std::uint64_t memo_index() {
    return static_cast<std::uint64_t>(valid(graph().integer(decimal(line()))));
  }
  Ref old_string(std::string_view bytes, bool in_pickle);
  Ref global(Ref module, Ref name);
  Ref global_from_lines();
  Ref object(Kind kind, Ref callable, Ref args);
  Ref persistent(Ref id);
  void add_to(Kind kind, std::size_t count);
  void set_state(Ref object, Ref state);
  void discard();
  void remember(std::uint64_t index);
  Ref recall(std::uint64_t index) const {
    if (index >= memo_.size() || memo_[index] == kAbsent) corrupt("a value is used but never made");
    return memo_[index];
  }

  std::string_view bytes_;
  std::size_t at_ = 0;
  PersistentLoad persistent_load_;
  GraphBuilder builder_;
  std::vector<Ref> stack_;
  std::size_t floor_ = 0;  // The stack's height at the last mark.
  std::vector<std::size_t> floors_;
  std::vector<Ref> memo_;
};

Ref Machine::integer(std::string_view bytes, bool in_pickle) {
  bytes = shortest_integer(bytes);
  if (bytes.size() > sizeof(std::int64_t)) {
    return in_pickle ? builder_.data(Kind::big_integer, bytes)
                     : builder_.copied_data(Kind::big_integer, bytes);
  }
  std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return builder_.integer(value);
}

Ref Machine::decimal(std::string_view digits) {
  if (digits == "00") return kFalse;
  if (digits == "01") return kTrue;
  if (digits.ends_with('L')) digits.remove_suffix(1);
  return integer(valid(parse_decimal(digits)), false);
}

// Python 2 had one type for text and bytes. PyTorch takes it for UTF-8.
Ref Machine::old_string(std::string_view bytes, bool in_pickle) {
  const Kind kind = is_utf8(bytes) ? Kind::text : Kind::bytes;
  return in_pickle ? builder_.data(kind, bytes) : builder_.copied_data(kind, bytes);
}

Ref Machine::global(Ref module, Ref name) {
  if (graph().kind(module) != Kind::text || graph().kind(name) != Kind::text) {
    corrupt("a class is not named by text");
  }
  return builder_.global(module, name);
}

Ref Machine::global_from_lines() {
  const Ref module = builder_.data(Kind::text, line());
  return global(module, builder_.data(Kind::text, line()));
}

Ref Machine::object(Kind kind, Ref callable, Ref args) {
  if (graph().kind(args) != Kind::tuple) corrupt("a call's arguments are no tuple");
  if (graph().kind(callable) < Kind::global) corrupt("plain data is called");
  // Protocols 0 and 1 spell NEWOBJ as _reconstructor(class, object, None).
  if (graph().item(args, 2) == kNone &&
      graph().global(callable) == Global{"copy_reg", "_reconstructor"}) {
    return builder_.object(Kind::instance, graph().item(args, 0), kEmptyTuple);
  }
  return builder_.object(kind, callable, args);
}

Ref Machine::persistent(Ref id) {
  const Ref loaded = persistent_load_ != nullptr ? persistent_load_(graph(), id) : kAbsent;
  return loaded != kAbsent ? loaded : builder_.persistent(id);
}

// Moves the top `count` values into the container or object below them.
void Machine::add_to(Kind kind, std::size_t count) {
  if (kind == Kind::dict && count % 2 != 0) corrupt("a key lacks its value");
  Ref target = last(count + 1)[0];
  if (graph().is_object(target) && kind != Kind::set) {
    Parts parts = graph().parts(target);
    Ref& own = kind == Kind::dict ? parts.entries : parts.items;
    if (own == kAbsent) own = builder_.container(kind, {});
    builder_.set_parts(target, parts);
    target = own;
  }
  if (graph().kind(target) != kind) corrupt("items are added to the wrong kind of value");
  builder_.extend(target, last(count));
  drop(count);
}

void Machine::set_state(Ref object, Ref state) {
  Parts parts = graph().parts(object);
  if (!graph().is_object(object)) corrupt("plain data is given a state");
  if (parts.state != kAbsent) corrupt("an object is given a state twice");
  parts.state = state;
  builder_.set_parts(object, parts);
}

void Machine::discard() {
  if (stack_.size() == floor_) {
    unmark();
    return;
  }
  // A class with a state setter is pickled as setter(object, state), whose result is discarded.
  const Ref args = graph().parts(pop()).args;
  if (stack_.size() > floor_ && graph().items(args).size() == 2 && graph().item(args, 0) == top()) {
    set_state(top(), graph().item(args, 1));
  }
}

void Machine::remember(std::uint64_t index) {
  if (index == memo_.size()) {
    memo_.push_back(top());
    return;
  }
  // Picklers count up from 0 or 1, so a true index cannot outrun the bytes read.
  if (index > at_ + 255) corrupt("a memo index is out of range");
  if (index > memo_.size()) memo_.resize(index + 1, kAbsent);
  memo_[index] = top();
}

Graph Machine::run() {
  using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;
  while (true) {
    const auto opcode = fixed<Opcode>();
    // clang-format off
    switch (opcode) {
      case Opcode::proto:
        if (const int protocol = fixed<uint8_t>(); protocol > kHighestProtocol) {
          fail<Malformed>("pickle protocol {} is unknown; the highest is {}", protocol,
                          kHighestProtocol);
        }
        break;
      case Opcode::frame: take(sizeof(uint64_t)); break;
      case Opcode::stop:
        if (stack_.size() != 1 || !floors_.empty()) corrupt("it does not end with one value");
        return builder_.finish(top(), at_);

      case Opcode::mark: floors_.push_back(floor_); floor_ = stack_.size(); break;
      case Opcode::pop: discard(); break;
      case Opcode::pop_mark: drop(unmark()); break;
      case Opcode::dup: push(top()); break;
      case Opcode::memoize: remember(memo_.size()); break;
      case Opcode::put: remember(memo_index()); break;
      case Opcode::binput: remember(fixed<uint8_t>()); break;
      case Opcode::long_binput: remember(fixed<uint32_t>()); break;
      case Opcode::get: push(recall(memo_index())); break;
      case Opcode::binget: push(recall(fixed<uint8_t>())); break;
      case Opcode::long_binget: push(recall(fixed<uint32_t>())); break;

      case Opcode::none: push(kNone); break;
      case Opcode::newtrue: push(kTrue); break;
      case Opcode::newfalse: push(kFalse); break;
      case Opcode::binint: push(builder_.integer(fixed<std::int32_t>())); break;
      case Opcode::binint1: push(builder_.integer(fixed<uint8_t>())); break;
      case Opcode::binint2: push(builder_.integer(fixed<uint16_t>())); break;
      case Opcode::long1: push(integer(counted<uint8_t>(), true)); break;
      case Opcode::long4: push(integer(counted<uint32_t>(), true)); break;
      case Opcode::text_int:
      case Opcode::text_long: push(decimal(line())); break;
      case Opcode::binfloat:
        push(builder_.number(Kind::real, __builtin_bswap64(fixed<uint64_t>())));
        break;
      case Opcode::text_float:
        push(builder_.number(Kind::real, std::bit_cast<uint64_t>(valid(parse_real(line())))));
        break;

      case Opcode::short_binunicode: push(builder_.data(Kind::text, counted<uint8_t>())); break;
      case Opcode::binunicode: push(builder_.data(Kind::text, counted<uint32_t>())); break;
      case Opcode::binunicode8: push(builder_.data(Kind::text, counted<uint64_t>())); break;
      case Opcode::short_binbytes: push(builder_.data(Kind::bytes, counted<uint8_t>())); break;
      case Opcode::binbytes: push(builder_.data(Kind::bytes, counted<uint32_t>())); break;
      case Opcode::binbytes8: push(builder_.data(Kind::bytes, counted<uint64_t>())); break;
      case Opcode::bytearray8: push(builder_.data(Kind::bytearray, counted<uint64_t>())); break;
      case Opcode::short_binstring: push(old_string(counted<uint8_t>(), true)); break;
      case Opcode::binstring: push(old_string(counted<uint32_t>(), true)); break;
      case Opcode::string: push(old_string(valid(parse_quoted(line())), false)); break;
      case Opcode::unicode:
        push(builder_.copied_data(Kind::text, valid(parse_raw_unicode(line()))));
        break;

      case Opcode::empty_tuple: push(kEmptyTuple); break;
      case Opcode::tuple1: push(collect(Kind::tuple, 1)); break;
      case Opcode::tuple2: push(collect(Kind::tuple, 2)); break;
      case Opcode::tuple3: push(collect(Kind::tuple, 3)); break;
      case Opcode::tuple: push(collect(Kind::tuple, unmark())); break;
      case Opcode::empty_list: push(collect(Kind::list, 0)); break;
      case Opcode::list: push(collect(Kind::list, unmark())); break;
      case Opcode::empty_dict: push(collect(Kind::dict, 0)); break;
      case Opcode::dict: push(collect(Kind::dict, unmark())); break;
      case Opcode::empty_set: push(collect(Kind::set, 0)); break;
      case Opcode::frozenset: push(collect(Kind::frozenset, unmark())); break;
      case Opcode::append: add_to(Kind::list, 1); break;
      case Opcode::appends: add_to(Kind::list, unmark()); break;
      case Opcode::setitem: add_to(Kind::dict, 2); break;
      case Opcode::setitems: add_to(Kind::dict, unmark()); break;
      case Opcode::additems: add_to(Kind::set, unmark()); break;

      case Opcode::global: push(global_from_lines()); break;
      case Opcode::stack_global: {
        const Ref name = pop();
        push(global(pop(), name));
        break;
      }
      case Opcode::reduce:
      case Opcode::newobj: {
        const Ref args = pop();
        push(object(opcode == Opcode::reduce ? Kind::call : Kind::instance, pop(), args));
        break;
      }
      case Opcode::newobj_ex: {
        const Ref kwargs = pop();
        const Ref args = pop();
        push(object(Kind::instance, pop(), args));
        Parts parts = graph().parts(top());
        parts.kwargs = kwargs;
        builder_.set_parts(top(), parts);
        break;
      }
      case Opcode::inst: {
        const Ref args = collect(Kind::tuple, unmark());
        push(object(Kind::instance, global_from_lines(), args));
        break;
      }
      case Opcode::obj: {
        const std::size_t count = unmark();
        if (count == 0) corrupt("an object lacks its class");
        const Ref args = collect(Kind::tuple, count - 1);
        push(object(Kind::instance, pop(), args));
        break;
      }
      case Opcode::build: {
        const Ref state = pop();
        set_state(top(), state);
        break;
      }
      case Opcode::binpersid: push(persistent(pop())); break;
      case Opcode::persid: push(persistent(builder_.data(Kind::text, line()))); break;

      case Opcode::ext1:
      case Opcode::ext2:
      case Opcode::ext4:
      case Opcode::next_buffer:
      case Opcode::readonly_buffer:
        corrupt("it refers to an extension code or a buffer that is not in the file");
      default: corrupt(fmt::format("0x{:02x} is no opcode", static_cast<int>(opcode)));
    }
    // clang-format on
  }
}

}  // namespace

void require_size(std::uint64_t size) {
  if (size > kMaxSize) {
    fail<Malformed>("holds a pickle of {} bytes or more; the limit is {}", size, kMaxSize);
  }
}

Graph parse(std::string_view bytes, PersistentLoad persistent_load) {
  require_size(bytes.size());
  return Machine(bytes, persistent_load).run();
}

}  // namespace shardwright::pickle
