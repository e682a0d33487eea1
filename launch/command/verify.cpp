#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include <shardwright/audit.h>

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

std::string verify_text(const std::string& path, const VerifyReport& report) {
  constexpr std::size_t kMostLines = 20;
  if (!report.problems.empty()) {
    const auto shown =
        std::span(report.problems).first(std::min(report.problems.size(), kMostLines));
    return fmt::format(
        "{}: {}\n  {}\n{}", printable(path), count_of(report.problems.size(), "problem"),
        fmt::join(shown, "\n  "),
        shown.size() < report.problems.size() ? "  and more; --json lists all\n" : "");
  }
  return fmt::format(
      "{} ({}): no problems in {}; read {} in {:.3f} s\n{}", printable(path), report.format,
      count_of(report.tensors, "tensor"), format_bytes(report.bytes_read), report.seconds,
      report.bytes_unverified == 0
          ? ""
          : fmt::format("No checksum covers {} of that, so damage there would not show\n",
                        format_bytes(report.bytes_unverified)));
}

std::string verify_json(const std::string& path, const VerifyReport& report) {
  return format_json({{"path", path},
                      {"format", report.format},
                      {"problems", report.problems},
                      {"tensors", report.tensors},
                      {"bytes_read", report.bytes_read},
                      {"bytes_unverified", report.bytes_unverified},
                      {"seconds", report.seconds}});
}

}  // namespace

Output verify(const Arguments& arguments, const Policy& /*policy*/, const Group& group) {
  const VerifyReport report =
      shardwright::verify(arguments.source, {group, arguments.memory, arguments.threads});
  return {(arguments.json ? verify_json : verify_text)(arguments.source, report),
          {},
          !report.problems.empty()};
}

}  // namespace shardwright::command
