#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <optional>

#include <shardwright/memory_profile.h>

#include "formats/store/paths.h"
#include "launch/command/command_line.h"
#include "runtime/checkpointer/list_steps.h"
#include "runtime/group/launcher/launcher.h"
#include "runtime/group/waiting/progress_display.h"
#include "runtime/group/world.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

constexpr int kFindingsStatus = 1;
constexpr int kErrorStatus = 2;

void print(const std::string& text) {
  if (!(std::cout << text << std::flush)) fail<IoError>("cannot write the standard output");
}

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

std::chrono::milliseconds timeout_of(const Arguments& arguments) {
  if (arguments.timeout <= 0) return kDefaultTimeout;
  return std::chrono::milliseconds(std::llround(arguments.timeout * 1000));
}

// A training script that runs the command does so on one rank, and the others will never come.
// Were all to run it, each would do the whole job or be refused, but none would do a part.
bool is_run_by_a_task(const Launch& launch) {
  using Parent = Launch::Parent;
  // Such variables are often set for a whole container, and all that runs in it.
  if (launch.protocol == Launch::Protocol::by_hand) return true;
  if (launch.protocol == Launch::Protocol::torchrun) return launch.parent != Parent::none;
  return launch.parent > Parent::wrapper;
}

// Tells the library, too. Returns whether this process is the one that speaks.
bool settle_whether_alone(const Launch& launch, std::span<char*> words) {
  // Not from the parsed line, so that help and mistakes heed it as well.
  const bool is_told = std::ranges::count(words, std::string_view("--alone")) > 0;
  if (!is_told && !wish_to_be_alone().value_or(is_run_by_a_task(launch))) return launch.rank == 0;
  setenv("SHARDWRIGHT_ALONE", "1", 1);
  return true;
}

// Collective. A run folder's newest step, or any other path as it is.
std::string resolve_run(const std::string& path, const Group& group) {
  Store& files = Stores().files();
  std::string step = newest_step_together(group.communicator(), files, path);
  // Behind a URL, the requests are spent only on what is known to be a run.
  if (group.rank() == 0 && (step != path || !names_url(path))) {
    if (const std::string warning = describe_undrained_steps(files, path); !warning.empty())
      std::cerr << "shardwright: warning: " << warning << '\n';
  }
  return step;
}

// A `mistake` in the command line is raised here, so that the ranks report it once.
int run_command(CommandLine& line, const std::exception_ptr& mistake, const Group& group) {
  const Arguments& arguments = line.arguments;
  Policy policy;
  group.communicator().together("reading the arguments", [&] {
    if (mistake) std::rethrow_exception(mistake);
    for (std::string* path : {&line.arguments.source, &line.arguments.destination,
                              &line.arguments.like, &line.arguments.run})
      *path = expand_path(*path);
    policy = policy_of(arguments);
    group.communicator().progress().set_display(make_progress_display(arguments.progress));
  });
  group.set_timeout(timeout_of(arguments));
  std::optional<MemoryProfile> profile;
  if (!arguments.profile_memory.empty()) {
    group.communicator().together("starting the memory profile", [&] {
      profile.emplace(arguments.profile_memory, MemoryProfileOptions{arguments.profile_limit});
    });
  }
  if (!arguments.source.empty()) line.arguments.source = resolve_run(arguments.source, group);
  const Output output = line.run(arguments, policy, group);
  group.communicator().together("printing", [&] {
    if (group.rank() != 0) return;
    print(output.text);
    for (const std::string& warning : output.warnings)
      std::cerr << "shardwright: warning: " << warning << '\n';
  });
  if (profile) group.communicator().together("reporting on memory", [&] { profile->finish(); });
  return output.has_findings ? kFindingsStatus : 0;
}

// Sets `group` as soon as the ranks have joined.
int join_and_run(int argc, char** argv, Group& group) {
  CommandLine line;
  std::exception_ptr mistake;
  try {
    line = parse_command_line(argc, argv);
  } catch (const UsageError&) {
    mistake = std::current_exception();
  }
  const Launch launch = Launch::find();
  const bool speaks = settle_whether_alone(launch, {argv, argv + argc});
  if (!mistake && line.run == nullptr) {
    if (speaks) print(line.help);
    return 0;
  }
  try {
    group = world_within(timeout_of(line.arguments));
  } catch (const UsageError& error) {
    if (!mistake && line.run != doctor) throw;
    // One report will do where all tasks fail alike. Else it may be this one alone that does.
    const bool fail_alike = launch.is_for_pytorch() || launch.protocol == Launch::Protocol::slurm;
    if (!mistake && !speaks && fail_alike) return 0;
    // The first task to leave ends the others, which would then leave their files behind.
    if (!fail_alike) line.arguments.destination.clear();
    line.arguments.join_error = error.what();
  }
  return run_command(line, mistake, group);
}

}  // namespace
}  // namespace shardwright::command

int main(int argc, char** argv) {
  shardwright::Group group;
  try {
    return shardwright::command::join_and_run(argc, argv, group);
  } catch (const std::exception&) {
    const std::string message = shardwright::Outcome::of_current_exception().text;
    if (group.rank() == 0) std::cerr << "shardwright: error: " + message + '\n';
  }
  // The launcher ends the job when the first rank leaves, which must be after rank 0 has spoken.
  group.communicator().together("failing", [] {});
  return shardwright::command::kErrorStatus;
}
