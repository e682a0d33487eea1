#include <shardwright/value.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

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

PerRank::PerRank(Value value) { value_.push_back(std::move(value)); }
PerRank::PerRank(Value value, PerRankOptions options) : PerRank(std::move(value)) {
  if (options.position < 0 || options.position >= std::max(options.positions, 1)) {
    fail<UsageError>("PerRank: {} is not one of {} positions", options.position, options.positions);
  }
  options_ = std::make_shared<const PerRankOptions>(std::move(options));
}

const PerRankOptions& PerRank::options() const {
  static const PerRankOptions by_rank;
  return options_ != nullptr ? *options_ : by_rank;
}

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
