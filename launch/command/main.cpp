#include <charconv>
#include <cmath>
#include <iostream>
#include <optional>

#include <shardwright/memory_profile.h>

#include "formats/store/paths.h"
#include "launch/command/command_line.h"
#include "launch/command/progress.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

constexpr int kFindingsStatus = 1;
constexpr int kErrorStatus = 2;

Policy policy_of(const Arguments& arguments) {
  if (arguments.policy.empty() && (arguments.reverse || !arguments.numbers.empty()))
    fail<UsageError>("--reverse and --set need --policy");
  Policy policy = arguments.policy.empty() ? Policy() : Policy::open(arguments.policy);
  if (arguments.reverse) policy = policy.reversed();
  for (const std::string& text : arguments.numbers) {
    const std::size_t equals = text.find('=');
    std::int64_t value = 0;
    const auto parsed =
        std::from_chars(text.data() + (equals + 1), text.data() + text.size(), value);
    if (equals == 0 || equals == text.npos || parsed.ec != std::errc() || *parsed.ptr != '\0')
      fail<UsageError>("--set takes a name, = and an integer, not {}", quote(text));
    policy = policy.with_number(text.substr(0, equals), value);
  }
  return arguments.select.empty() ? policy : policy.with_select(arguments.select);
}

int run_command(int argc, char** argv, const Group& group) {
  CommandLine line;
  const Arguments& arguments = line.arguments;
  Policy policy;
  group.communicator().together("reading the arguments", [&] {
    line = parse_command_line(argc, argv);
    for (std::string* path :
         {&line.arguments.source, &line.arguments.destination, &line.arguments.like})
      *path = expand_path(*path);
    policy = policy_of(arguments);
  });
  if (arguments.timeout > 0)
    group.set_timeout(std::chrono::milliseconds(std::llround(arguments.timeout * 1000)));
  std::optional<MemoryProfile> profile;
  if (!arguments.profile_memory.empty()) {
    group.communicator().together("starting the memory profile", [&] {
      profile.emplace(arguments.profile_memory, MemoryProfileOptions{arguments.profile_limit});
    });
  }
  if (line.run != nullptr)
    line.arguments.source =
        newest_step_together(group.communicator(), Stores().at(arguments.source), arguments.source);
  group.communicator().progress().set_display(make_progress_display(arguments.progress));
  const Output output =
      line.run != nullptr ? line.run(arguments, policy, group) : Output{line.help};
  group.communicator().together("printing", [&] {
    if (group.rank() != 0) return;
    if (!(std::cout << output.text << std::flush))
      fail<IoError>("cannot write the standard output");
    for (const std::string& warning : output.warnings)
      std::cerr << "shardwright: warning: " << warning << '\n';
  });
  if (profile) group.communicator().together("reporting on memory", [&] { profile->finish(); });
  return output.has_findings ? kFindingsStatus : 0;
}

}  // namespace
}  // namespace shardwright::command

int main(int argc, char** argv) {
  shardwright::Group group;
  try {
    group = shardwright::Group::world();
    return shardwright::command::run_command(argc, argv, group);
  } catch (const std::exception&) {
    const std::string message = shardwright::Outcome::of_current_exception().text;
    if (group.rank() == 0) std::cerr << "shardwright: error: " + message + '\n';
  }
  // The launcher ends the job when the first rank leaves, which must be after rank 0 has spoken.
  group.communicator().together("failing", [] {});
  return shardwright::command::kErrorStatus;
}
