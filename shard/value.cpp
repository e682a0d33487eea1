#include <shardwright/value.h>

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>
#include <utility>

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Below this many keys a scan beats a hash table.
constexpr std::size_t kIndexedSize = 8;

struct KeyHash {
  std::size_t operator()(const Value* key) const {
    if (const auto* text = key->get_if<std::string>()) return std::hash<std::string>()(*text);
    return std::hash<std::string>()(repr(*key));
  }
};

struct KeyEqual {
  bool operator()(const Value* a, const Value* b) const { return *a == *b; }
};

template <class T>
bool same(const T& a, const T& b) {
  return a == b;
}
bool same(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}
bool same(const Dict& a, const Dict& b) {
  const auto same_item = [](const DictItem& x, const DictItem& y) {
    return x.key == y.key && x.value == y.value;
  };
  return a.kind() == b.kind() && std::equal(a.begin(), a.end(), b.begin(), b.end(), same_item) &&
         ((a.attributes().empty() && b.attributes().empty()) ||
          same(a.attributes(), b.attributes()));
}
bool same(const Object& a, const Object& b) {
  return a.kind == b.kind && a.module == b.module && a.name == b.name && same(a.parts, b.parts);
}
bool same(const Tensor& a, const Tensor& b) { return a.is_same(b); }
bool same(const ShardedTensor& a, const ShardedTensor& b) { return a.is_same(b); }
bool same(const StoredTensor& a, const StoredTensor& b) { return a.entry() == b.entry(); }
bool same(const PerRank& a, const PerRank& b) { return a.value() == b.value(); }

}  // namespace

struct Dict::Index : std::unordered_map<const Value*, const_iterator, KeyHash, KeyEqual> {};

Dict::Dict() = default;
Dict::Dict(Dict&& other) noexcept = default;
Dict::~Dict() = default;

Dict::Dict(std::initializer_list<DictItem> items) {
  for (const DictItem& item : items) (*this)[item.key] = item.value;
}

Dict::Dict(const Dict& other) : kind_(other.kind_) {
  for (const DictItem& item : other) (*this)[item.key] = item.value;
  if (other.attributes_) attributes_ = std::make_unique<Dict>(*other.attributes_);
}

Dict& Dict::operator=(Dict other) noexcept {
  items_.swap(other.items_);
  index_.swap(other.index_);
  attributes_.swap(other.attributes_);
  kind_ = other.kind_;
  return *this;
}

Dict::const_iterator Dict::locate(const Value& key) const {
  if (!index_) {
    return std::find_if(begin(), end(), [&](const DictItem& item) { return item.key == key; });
  }
  const auto found = index_->find(&key);
  return found == index_->end() ? end() : found->second;
}

Value& Dict::operator[](const Value& key) {
  if (Value* found = find(key)) return *found;
  items_.emplace_back().key = key;
  if (index_) {
    index_->emplace(&items_.back().key, std::prev(end()));
  } else if (size() > kIndexedSize) {
    index_ = std::make_unique<Index>();
    for (auto item = begin(); item != end(); ++item) index_->emplace(&item->key, item);
  }
  return items_.back().value;
}

const Value* Dict::find(const Value& key) const {
  const auto found = locate(key);
  return found == end() ? nullptr : &found->value;
}

const Value& Dict::at(const Value& key) const {
  const Value* found = find(key);
  if (found == nullptr) fail<UsageError>("the dict has no key {}", repr(key));
  return *found;
}

Value* Dict::find(const Value& key) { return const_cast<Value*>(std::as_const(*this).find(key)); }
Value& Dict::at(const Value& key) { return const_cast<Value&>(std::as_const(*this).at(key)); }

bool Dict::erase(const Value& key) {
  const auto found = locate(key);
  if (found == end()) return false;
  if (index_) index_->erase(&found->key);
  items_.erase(found);
  return true;
}

Value Dict::pop(const Value& key) {
  Value value = std::move(at(key));
  erase(key);
  return value;
}

std::size_t Dict::size() const { return items_.size(); }
bool Dict::empty() const { return items_.empty(); }
Dict::iterator Dict::begin() { return items_.begin(); }
Dict::iterator Dict::end() { return items_.end(); }
Dict::const_iterator Dict::begin() const { return items_.begin(); }
Dict::const_iterator Dict::end() const { return items_.end(); }

Dict& Dict::attributes() {
  if (!attributes_) attributes_ = std::make_unique<Dict>();
  return *attributes_;
}

const Dict& Dict::attributes() const {
  static const Dict none;
  return attributes_ ? *attributes_ : none;
}

PerRank::PerRank(Value value) { value_.push_back(std::move(value)); }
Value& PerRank::value() { return value_.at(0); }
const Value& PerRank::value() const { return value_.at(0); }

std::string_view Value::type_name() const {
  constexpr std::array<std::string_view, std::variant_size_v<Variant>> kNames{
      "None",  "bool", "int",    "int",    "float",  "str",    "bytes",   "list",
      "tuple", "dict", "object", "tensor", "tensor", "tensor", "PerRank", "Stateful"};
  return kNames.at(variant_.index());
}

void Value::set_unsigned(std::uint64_t number) {
  if (std::in_range<std::int64_t>(number)) {
    variant_ = static_cast<std::int64_t>(number);
  } else {
    variant_ = BigInt{std::string(reinterpret_cast<const char*>(&number), sizeof number) + '\0'};
  }
}

void Value::throw_wrong_type() const {
  fail<UsageError>("a value of type {} was used as another type", type_name());
}

bool operator==(const Value& a, const Value& b) {
  if (a.variant_.index() != b.variant_.index()) return false;
  return std::visit([&]<class T>(const T& held) { return same(held, *b.get_if<T>()); }, a.variant_);
}

}  // namespace shardwright
