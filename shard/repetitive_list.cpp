#include "shard/repetitive_list.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "shard/limits.h"

namespace shardwright {
namespace {

// Patterns come from the inner dimensions of a mesh, which are short.
constexpr std::size_t kLongestPattern = 1024;

// `length` numbers, each equal to the one that stands `distance` before it.
struct Repetition {
  std::size_t distance = 0;
  std::size_t length = 0;
};

Repetition longest_repetition(std::span<const std::uint32_t> numbers, std::size_t start) {
  const std::span<const std::uint32_t> rest = numbers.subspan(start);
  Repetition best;
  for (std::size_t distance = 1;
       distance <= std::min(start, kLongestPattern) && best.length < rest.size(); ++distance) {
    const std::size_t length =
        std::mismatch(rest.begin(), rest.end(), numbers.subspan(start - distance).begin()).first -
        rest.begin();
    if (length > best.length) best = {distance, length};
  }
  return best;
}

}  // namespace

RepetitiveList RepetitiveList::of(std::vector<std::string> items) {
  RepetitiveList list;
  std::vector<std::string*> firsts;
  std::unordered_map<std::string_view, std::uint32_t> known;
  for (std::string& item : items) {
    const auto [found, is_new] = known.try_emplace(item, firsts.size());
    if (is_new) firsts.push_back(&item);
    list.numbers.push_back(found->second);
  }
  for (std::string* first : firsts) list.distinct.push_back(std::move(*first));
  return list;
}

std::vector<std::string> RepetitiveList::expand() && {
  std::vector<std::size_t> uses(distinct.size());
  for (const std::uint32_t number : numbers) ++uses[number];
  std::vector<std::string> items(numbers.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    std::string& item = distinct[numbers[i]];
    if (--uses[numbers[i]] > 0) {
      items[i] = item;
    } else {
      items[i].swap(item);
    }
  }
  return items;
}

// After the strings come steps: a length and a distance, or zero and a single number.
void RepetitiveList::encode(BinaryWriter& out) const {
  out.number(distinct.size());
  for (const std::string& item : distinct) out.text(item);
  out.number(numbers.size());
  std::uint32_t unseen = 0;
  for (std::size_t i = 0; i < numbers.size();) {
    const Repetition step = numbers[i] < unseen ? longest_repetition(numbers, i) : Repetition();
    unseen = std::max(unseen, numbers[i] + 1);
    out.number(step.length);
    out.number(step.length > 0 ? step.distance - 1 : numbers[i]);
    i += std::max<std::size_t>(step.length, 1);
  }
}

RepetitiveList RepetitiveList::decode(BinaryReader& in) {
  RepetitiveList list;
  for (std::size_t left = in.count(); left > 0; --left) list.distinct.emplace_back(in.text());
  std::vector<std::uint32_t>& numbers = list.numbers;
  numbers.resize(in.index(limits::kRanks + 1));
  for (std::size_t i = 0; i < numbers.size();) {
    const std::size_t end = i + in.index(numbers.size() - i + 1);
    if (end == i) {
      numbers[i++] = static_cast<std::uint32_t>(in.index(list.distinct.size()));
      continue;
    }
    for (const std::size_t distance = in.index(i) + 1; i < end; ++i)
      numbers[i] = numbers[i - distance];
  }
  return list;
}

}  // namespace shardwright
