#include "shard/hash_index.h"

#include <set>

#include <gtest/gtest.h>

#include <shardwright/value.h>

#include "tests/support/dice.h"

namespace shardwright::test {
namespace {

TEST(HashIndex, AgreesWithASetThoughHashesCollide) {
  for (const int hashes : {1, 7, 1000}) {
    Dice dice(hashes);
    HashIndex<int> index;
    std::set<int> expected;
    for (int step = 0; step < 5000; ++step) {
      const int key = dice.between(0, 200);
      const std::size_t hash = key % hashes;
      const auto is_it = [&](int other) { return other == key; };
      ASSERT_EQ(index.find(hash, is_it) != nullptr, expected.contains(key));
      if (dice.one_in(2)) {
        ASSERT_EQ(index.find_or_add(hash, is_it, key) == nullptr, expected.insert(key).second);
      } else {
        index.erase(hash, is_it);
        expected.erase(key);
      }
    }
  }
}

TEST(HashIndex, AWrongGuessAtANameDoesNoHarm) {
  NameIndex names;
  for (const char* name : {"a", "b", "a", "c"}) names.add(name);
  for (const std::size_t guess : {0, 1, 2, 3}) {
    EXPECT_EQ(names.find("c", guess), 2);
    EXPECT_EQ(names.find("d", guess), std::nullopt);
  }
}

TEST(HashIndex, ACopyOfADictHasAnIndexOfItsOwn) {
  Dict original;
  for (int i = 0; i < 100; ++i) original[i] = original[std::to_string(i)] = i;
  Dict copy = original;
  original = Dict();
  for (int i = 0; i < 100; i += 2) copy.erase(i);
  for (int i = 0; i < 100; ++i) {
    EXPECT_EQ(copy.contains(i), i % 2 == 1);
    EXPECT_EQ(copy.at(std::to_string(i)), Value(i));
  }
}

}  // namespace
}  // namespace shardwright::test
