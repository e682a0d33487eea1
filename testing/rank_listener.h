#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <memory>

#include "testing/watchdog.h"

namespace shardwright::kit {

/// Keeps the ranks in step from test to test, and gives each the result of all. It stands in front
/// of GoogleTest's printer, from which it keeps the findings: the referee prints those.
class RankListener final : public ::testing::EmptyTestEventListener {
 public:
  RankListener(Watchdog& watchdog, std::unique_ptr<::testing::TestEventListener> printer)
      : watchdog_(watchdog), printer_(std::move(printer)) {}

  void OnTestIterationStart(const ::testing::UnitTest& tests, int iteration) override;
  void OnEnvironmentsSetUpEnd(const ::testing::UnitTest& tests) override;
  void OnTestStart(const ::testing::TestInfo& test) override;
  void OnTestPartResult(const ::testing::TestPartResult& result) override;
  void OnTestEnd(const ::testing::TestInfo& test) override;
  void OnTestSuiteEnd(const ::testing::TestSuite& suite) override;
  void OnTestIterationEnd(const ::testing::UnitTest& tests, int iteration) override;

 private:
  void adopt(const Message& verdict);

  Watchdog& watchdog_;
  const std::unique_ptr<::testing::TestEventListener> printer_;
  std::atomic<bool> adopting_ = false;
  Message suite_set_up_;
};

}  // namespace shardwright::kit
