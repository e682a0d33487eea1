#include <gtest/gtest.h>

#include <shardwright/shardwright.h>

namespace shardwright::test {
namespace {

// GCC 12 destroys an aggregate member twice if it is left out and a later initialiser throws,
// unless the member has a default of its own. AddressSanitizer sees that.
TEST(ConvertOptions, SurviveAMistakeInThePolicyThatInitialisesThem) {
  EXPECT_THROW(convert("a", "b", {.policy = Policy::parse("rules: [unwarp]")}), PolicyError);
}

}  // namespace
}  // namespace shardwright::test
