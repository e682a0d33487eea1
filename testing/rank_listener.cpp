#include "testing/rank_listener.h"

namespace shardwright::kit {
namespace {

std::string name_of(const ::testing::TestInfo& test) {
  return std::string(test.test_suite_name()) + "." + test.name();
}

void record(Severity severity, const std::string& text) {
  if (severity == Severity::skipped) GTEST_SKIP() << text;
  if (severity > Severity::skipped) GTEST_FAIL() << text;
}

}  // namespace

// Before a test, this also keeps every rank from running what one rank cannot.
void RankListener::adopt(const Message& verdict) {
  adopting_ = true;
  record(verdict.severity, verdict.text);
  adopting_ = false;
}

void RankListener::OnTestIterationStart(const ::testing::UnitTest& tests, int iteration) {
  printer_->OnTestIterationStart(tests, iteration);
}

void RankListener::OnEnvironmentsSetUpEnd(const ::testing::UnitTest&) {
  adopt(watchdog_.meet("after the set-up of the program", "The set-up of the first suite"));
}

void RankListener::OnTestStart(const ::testing::TestInfo& test) {
  printer_->OnTestStart(test);
  Message verdict = watchdog_.meet("before " + name_of(test), name_of(test));
  if (verdict.severity != Severity::passed) suite_set_up_ = std::move(verdict);
  adopt(suite_set_up_);
}

void RankListener::OnTestPartResult(const ::testing::TestPartResult& result) {
  if (adopting_ || result.passed()) return;
  std::string text = result.file_name() != nullptr ? result.file_name() : "an unknown place";
  if (result.line_number() >= 0) text += ":" + std::to_string(result.line_number());
  if (*result.message() != '\0') text += std::string("\n") + result.message();
  watchdog_.report(result.skipped()          ? Severity::skipped
                   : result.fatally_failed() ? Severity::fatal
                                             : Severity::failed,
                   std::move(text));
}

void RankListener::OnTestEnd(const ::testing::TestInfo& test) {
  adopt(watchdog_.meet("after " + name_of(test), "The tear-down after " + name_of(test)));
  printer_->OnTestEnd(test);
}

void RankListener::OnTestSuiteEnd(const ::testing::TestSuite& suite) {
  const std::string after = std::string("after the suite ") + suite.name();
  adopt(watchdog_.meet(after, "The set-up or tear-down " + after));
  suite_set_up_ = {};
}

void RankListener::OnTestIterationEnd(const ::testing::UnitTest& tests, int iteration) {
  adopt(watchdog_.meet("after the last test", "The set-up of the next repetition"));
  printer_->OnTestIterationEnd(tests, iteration);
}

}  // namespace shardwright::kit
