#include <shardwright/value.h>

#include <algorithm>
#include <utility>

#include "shard/fail.h"
#include "shard/hash_index.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Up to this many keys a scan beats a hash table.
constexpr std::size_t kMostScanned = 8;

std::size_t hash_of_key(const Value& key) {
  if (const auto* text = key.get_if<std::string>()) return std::hash<std::string>()(*text);
  if (const auto* number = key.get_if<std::int64_t>()) return std::hash<std::int64_t>()(*number);
  return std::hash<std::string>()(repr(key));
}

bool is_same_key(const Value& a, const Value& b) {
  const auto* first = a.get_if<std::string>();
  const auto* second = b.get_if<std::string>();
  return first != nullptr && second != nullptr ? *first == *second : a == b;
}

auto has_key(const Value& key) {
  return [&key](Dict::const_iterator item) { return is_same_key(item->key, key); };
}

}  // namespace

struct Dict::Body {
  const_iterator locate(const Value& key) const {
    if (!index) {
      return std::ranges::find_if(items,
                                  [&](const DictItem& item) { return is_same_key(item.key, key); });
    }
    const const_iterator* found = index->find(hash_of_key(key), has_key(key));
    return found != nullptr ? *found : items.end();
  }

  template <class Key>
  Value& find_or_add(Key&& key) {
    if (const auto found = locate(key); found != items.end())
      return const_cast<Value&>(found->value);
    items.emplace_back().key = std::forward<Key>(key);
    index ? add_to_index(std::prev(items.end())) : make_index_if_large();
    return items.back().value;
  }

  void add_to_index(const_iterator item) const {
    index->find_or_add(hash_of_key(item->key), has_key(item->key), item);
  }

  void make_index_if_large() {
    if (items.size() <= kMostScanned) return;
    index = std::make_unique<HashIndex<const_iterator>>(items.size());
    for (auto item = items.begin(); item != items.end(); ++item) add_to_index(item);
  }

  std::list<DictItem> items;
  std::unique_ptr<HashIndex<const_iterator>> index;
  Dict attributes;
  Kind kind = Kind::plain;
};

Dict::Body& Dict::body() {
  if (!body_) body_ = std::make_unique<Body>();
  return *body_;
}

const Dict::Body& Dict::body() const {
  if (body_) return *body_;
  // Never destroyed, since a Dict may be used while the program ends.
  static const Body& none = *new Body();
  return none;
}

Dict::Dict() = default;
Dict::Dict(Dict&& other) noexcept = default;
Dict::~Dict() = default;

Dict::Dict(std::initializer_list<DictItem> items) {
  for (const DictItem& item : items) (*this)[item.key] = item.value;
}

Dict::Dict(const Dict& other) {
  if (!other.body_) return;
  body_ = std::make_unique<Body>(
      Body{other.body_->items, nullptr, other.body_->attributes, other.body_->kind});
  body_->make_index_if_large();
}

Dict& Dict::operator=(Dict other) noexcept {
  body_.swap(other.body_);
  return *this;
}

Value& Dict::operator[](const Value& key) { return body().find_or_add(key); }
Value& Dict::operator[](Value&& key) { return body().find_or_add(std::move(key)); }

const Value* Dict::find(const Value& key) const {
  if (!body_) return nullptr;
  const auto found = body_->locate(key);
  return found == body_->items.end() ? nullptr : &found->value;
}

const Value& Dict::at(const Value& key) const {
  const Value* found = find(key);
  if (found == nullptr) fail<UsageError>("the dict has no key {}", repr(key));
  return *found;
}

Value* Dict::find(const Value& key) { return const_cast<Value*>(std::as_const(*this).find(key)); }
Value& Dict::at(const Value& key) { return const_cast<Value&>(std::as_const(*this).at(key)); }

bool Dict::erase(const Value& key) {
  if (!body_) return false;
  const auto found = body_->locate(key);
  if (found == body_->items.end()) return false;
  if (body_->index) body_->index->erase(hash_of_key(key), has_key(key));
  body_->items.erase(found);
  return true;
}

Value Dict::pop(const Value& key) {
  Value value = std::move(at(key));
  erase(key);
  return value;
}

std::size_t Dict::size() const { return body_ ? body_->items.size() : 0; }
bool Dict::empty() const { return size() == 0; }
// These make no body, so that threads may go over one dict at the same time.
Dict::iterator Dict::begin() {
  return const_cast<Body&>(std::as_const(*this).body()).items.begin();
}
Dict::iterator Dict::end() { return const_cast<Body&>(std::as_const(*this).body()).items.end(); }
Dict::const_iterator Dict::begin() const { return body().items.begin(); }
Dict::const_iterator Dict::end() const { return body().items.end(); }

Dict::Kind Dict::kind() const { return body().kind; }
void Dict::set_kind(Kind kind) {
  if (kind != this->kind()) body().kind = kind;
}

Dict& Dict::attributes() { return body().attributes; }
const Dict& Dict::attributes() const { return body().attributes; }

}  // namespace shardwright
