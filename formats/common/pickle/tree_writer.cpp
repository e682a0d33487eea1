// Pickler::tree(), the reverse of TreeBuilder.
#include <algorithm>
#include <bit>
#include <optional>

#include "formats/common/pickle/literals.h"
#include "formats/common/pickle/pickle_writer.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/packed_value.h"
#include "shard/tensor_keys.h"
#include "shard/tree.h"

namespace shardwright::pickle {
namespace {

bool is_identifier_path(std::string_view text) {
  return !text.empty() && is_utf8(text) && text.find('\n') == std::string_view::npos;
}

// The HDF5 reader's placeholders name no Python class.
bool has_python_class(const Object& object) {
  return object.parts.contains("callable") ||
         (object.module != "hdf5" && is_identifier_path(object.module) &&
          is_identifier_path(object.name));
}

}  // namespace

class Pickler::TreeWriter {
 public:
  TreeWriter(Pickler& out, const WriteTensor& write_tensor, int depth)
      : out_(out), write_tensor_(write_tensor), open_(depth) {}

  void write(const Value& node) {
    require_depth(0);
    if (const PackedPtr packed = packed_in(node)) {
      require_depth(packed->height);
      return out_.packed(packed);
    }
    open_.emplace_back();
    std::visit([this](const auto& held) { put(held); }, node.variant());
    open_.pop_back();
  }

 private:
  void require_depth(int levels_below) const {
    if (open_.size() + levels_below > limits::kNesting - 2) {
      fail<FormatError>("the state is nested over {} levels deep", limits::kNesting - 2);
    }
  }

  void put(const None&) { out_.op(Opcode::none); }
  void put(bool flag) { out_.boolean(flag); }
  void put(std::int64_t number) { out_.integer(number); }
  void put(const BigInt& number) { out_.long_integer(number.data); }
  void put(double number) {
    out_.op(Opcode::binfloat);
    out_.fixed(__builtin_bswap64(std::bit_cast<std::uint64_t>(number)));
  }

  void put(const std::string& text) {
    if (is_utf8(text)) return out_.text(text);
    out_.is_exact_ = false;
    put(Bytes{text});
  }

  void put(const Bytes& bytes) { out_.bytes(bytes.data); }

  void put(const Tuple& items) {
    out_.tuple([&] { write_each(items); });
  }
  void put(const List& items) {
    out_.op(Opcode::empty_list);
    open_.back() = out_.remember();
    out_.batch([&] { write_each(items); }, Opcode::appends);
  }

  void put(const Dict& dict) {
    const bool is_ordered = dict.kind() == Dict::Kind::ordered;
    is_ordered ? out_.call("collections", "OrderedDict", [] {}) : out_.op(Opcode::empty_dict);
    open_.back() = out_.remember();
    out_.batch([&] { write_items(dict); }, Opcode::setitems);
    const Dict& attributes = dict.attributes();
    const auto has_place = [&](const DictItem& item) {
      return is_ordered && item.key.is<std::string>();
    };
    if (dict.kind() == Dict::Kind::per_rank ||
        !std::all_of(attributes.begin(), attributes.end(), has_place)) {
      out_.is_exact_ = false;
    }
    if (std::none_of(attributes.begin(), attributes.end(), has_place)) return;
    out_.dict([&] {
      for (const DictItem& item : attributes) {
        if (!has_place(item)) continue;
        write(item.key);
        write(item.value);
      }
    });
    out_.op(Opcode::build);
  }

  void put(const StoredTensor& tensor) {
    out_.once("e" + encode_fixed(tensor.entry().get()), [&] { write_tensor_(tensor.entry()); });
  }

  void put(const Object& object) {
    if (object.kind == Object::Kind::cycle) return put_cycle(object);
    if (const List* pairs = pairs_with_tensor_keys(object)) return put_pairs(object, *pairs);
    if (!has_python_class(object)) {
      if (contains_tensor(object))
        fail<FormatError>("a pickle cannot name the class {}, which holds tensors",
                          quote(object.name));
      return leave_out();
    }
    const Dict& parts = object.parts;
    parts.contains("callable") ? write(parts.at("callable")) : put_global(object);
    if (object.kind == Object::Kind::global) return;
    parts.contains("args") ? write(parts.at("args")) : out_.op(Opcode::empty_tuple);
    const bool has_keywords = object.kind == Object::Kind::instance && parts.contains("kwargs");
    if (has_keywords) write(parts.at("kwargs"));
    out_.op(object.kind == Object::Kind::call ? Opcode::reduce
            : has_keywords                    ? Opcode::newobj_ex
                                              : Opcode::newobj);
    open_.back() = out_.remember();

    // These two are no objects in Python, but take a level of the tree.
    open_.emplace_back();
    if (const Value* items = parts.find("items"))
      out_.batch([&] { write_contents(*items); }, Opcode::appends);
    if (const Value* entries = parts.find("entries"))
      out_.batch([&] { write_contents(*entries); }, Opcode::setitems);
    open_.pop_back();
    if (const Value* state = parts.find("state")) {
      write(*state);
      out_.op(Opcode::build);
    }
  }

  // Python gets the dict that the record stands for.
  void put_pairs(const Object& record, const List& pairs) {
    record.name == "dict" ? out_.op(Opcode::empty_dict)
                          : out_.call(record.module, record.name, [] {});
    open_.back() = out_.remember();
    out_.batch([&] { write_pairs(pairs); }, Opcode::setitems);
  }

  void write_pairs(const List& pairs) {
    // The record's arguments, list and pair are no objects in Python, but take levels of the tree.
    open_.resize(open_.size() + 3);
    for (const Value& pair : pairs) write_each(pair.as<Tuple>());
    open_.resize(open_.size() - 3);
  }

  // What has been appended to an object, or set in it by key.
  void write_contents(const Value& container) {
    const auto* record = container.get_if<Object>();
    if (const PackedPtr packed = packed_in(container)) {
      require_depth(packed->height - 1);
      out_.packed(packed, false);
    } else if (const List* pairs = record != nullptr ? pairs_with_tensor_keys(*record) : nullptr) {
      write_pairs(*pairs);
    } else if (const auto* dict = container.get_if<Dict>()) {
      write_items(*dict);
    } else {
      write_each(container.as<List>());
    }
  }

  // Protocol 2 reaches a nested class through getattr.
  void put_global(const Object& object) {
    out_.foreign_names_.insert(object.module + "." + object.name);
    const std::function<void(std::string_view)> reach = [&](std::string_view name) {
      const std::size_t dot = name.rfind('.');
      if (dot == std::string_view::npos) return out_.global(object.module, name);
      out_.is_exact_ = false;
      out_.call("builtins", "getattr", [&] {
        reach(name.substr(0, dot));
        out_.text(name.substr(dot + 1));
      });
    };
    if (std::count(object.name.begin(), object.name.end(), '.') > limits::kNesting / 4) {
      fail<FormatError>("the name of the class {:.100} has too many parts", quote(object.name));
    }
    reach(object.name);
  }

  void put_cycle(const Object& cycle) {
    const Value* up = cycle.parts.find("up");
    const std::int64_t levels =
        up != nullptr && up->is<std::int64_t>() ? up->as<std::int64_t>() : 0;
    if (levels < 1 || levels >= std::ssize(open_) || !open_[open_.size() - 1 - levels])
      return leave_out();
    out_.recall(*open_[open_.size() - 1 - levels]);
  }

  template <class Live>
  void put(const Live&) {
    fail<UsageError>("a live tensor or object cannot be pickled in this place");
  }

  void leave_out() {
    out_.is_exact_ = false;
    out_.op(Opcode::none);
  }

  void write_each(const std::vector<Value>& items) {
    for (const Value& item : items) write(item);
  }
  void write_items(const Dict& dict) {
    for (const DictItem& item : dict) {
      write(item.key);
      write(item.value);
    }
  }

  Pickler& out_;
  const WriteTensor& write_tensor_;
  // For each level above the present one, its place in the memo once it has one.
  std::vector<std::optional<std::uint32_t>> open_;
};

void Pickler::tree(const Value& root, const WriteTensor& write_tensor, int depth) {
  TreeWriter(*this, write_tensor, depth).write(root);
}

}  // namespace shardwright::pickle
