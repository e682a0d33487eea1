#include <CLI/CLI.hpp>

#include <iostream>

#include "launch/command/commands.h"
#include "runtime/group/communicator.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

constexpr int kErrorStatus = 2;

using Run = Output (*)(const Arguments&, const Policy&, const Group&);

CLI::App& add_command(CLI::App& app, const char* name, const char* summary, const char* examples,
                      Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, summary);
  command.footer(std::string("Examples:\n") + examples);
  command.add_option("SRC", arguments.source, "A checkpoint file or directory, in any format")
      ->required();
  command
      .add_option("--policy", arguments.policy,
                  "A YAML policy: a path, or the name of a shipped one")
      ->type_name("P");
  command.add_option("--select", arguments.select, "Take only this subtree, such as state_dict")
      ->type_name("NAME");
  command.add_flag("--json", arguments.json, "Print JSON");
  command
      .add_option("--timeout", arguments.timeout,
                  "End the job if a rank shows no progress for this long (default 600)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 3e7).description(""));
  return command;
}

void add_engine_options(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--like", arguments.like,
                  "A checkpoint whose names, shapes and dtypes stand for the target")
      ->type_name("MODEL");
  command.add_option("--memory", arguments.memory, "Staging memory for each rank (default 32MiB)")
      ->type_name("SIZE")
      ->transform(CLI::AsSizeValue(false).description(""));
  command
      .add_option("--threads", arguments.threads,
                  "Threads for each rank (default: its share of the cores)")
      ->type_name("N")
      ->check(CLI::Range(1, 1024).description(""));
  command.add_flag("--no-verify", arguments.no_verify, "Skip the payload's checksums");
}

void describe_commands(CLI::App& app, Arguments& arguments, Run& run) {
  app.require_subcommand(1);
  app.footer(
      "Every subcommand runs alone or under mpirun or srun, and has its own --help.\n"
      "Exit status: 0 on success, 2 on any error.\n\n"
      "Examples:\n"
      "  shardwright inspect model.pt\n"
      "  mpirun -n 4 shardwright convert model.pt sharded\n"
      "  mpirun -n 3 shardwright load sharded");

  add_command(app, "inspect", "Show a checkpoint's tree, dtypes, shapes, sharding and wrappers",
              "  shardwright inspect model.pt\n"
              "  shardwright inspect snapshot.ckpt --select state_dict --policy unwrap\n"
              "  shardwright inspect dcp_folder --json",
              arguments)
      .callback([&] { run = inspect; });

  CLI::App& loading = add_command(
      app, "load", "Rehearse a resume: each rank loads its slice, and reports",
      "  mpirun -n 3 shardwright load dcp_folder\n"
      "  mpirun -n 4 shardwright load model.safetensors --read shared --device cuda\n"
      "  mpirun -n 2 shardwright load old.pt --select state_dict --like new.safetensors\n"
      "  mpirun -n 8 shardwright load sharded --policy tensor-parallel.yaml --json",
      arguments);
  loading
      .add_option("--read", arguments.read,
                  "direct: each rank reads all it needs. shared: each byte is read once and passed "
                  "on. auto (default): by the topology")
      ->type_name("MODE")
      ->check(CLI::IsMember({"auto", "direct", "shared"}).description(""));
  loading.add_option("--device", arguments.device, "cpu (default), or cuda for each rank's GPU")
      ->type_name("D")
      ->check(CLI::IsMember({"cpu", "cuda"}).description(""));
  add_engine_options(loading, arguments);
  loading.callback([&] { run = load; });

  CLI::App& converting =
      add_command(app, "convert", "Write a checkpoint in another format or sharding",
                  "  shardwright convert model.pt model.safetensors --policy unwrap\n"
                  "  shardwright convert model.safetensors sharded --shards 4\n"
                  "  mpirun -n 8 shardwright convert dcp_folder half.safetensors --select model "
                  "--dtype bfloat16",
                  arguments);
  converting.add_option("DST", arguments.destination, "Where to write")->required();
  converting
      .add_option(
          "--to", arguments.format,
          "hdf5 (the native sharded directory) or safetensors (default: by DST's extension)")
      ->type_name("FORMAT");
  converting
      .add_option("--shards", arguments.shards,
                  "Shards of a sharded format (default: one for each rank)")
      ->type_name("N")
      ->check(CLI::Range(1, 1 << 20).description(""));
  converting
      .add_option("--dtype", arguments.dtype, "Cast floating-point weights, such as to bfloat16")
      ->type_name("T");
  converting.add_flag("--overwrite", arguments.overwrite, "Replace DST if it exists");
  converting.add_flag("--no-sync", arguments.no_sync, "Do not wait for the data to reach the disk");
  add_engine_options(converting, arguments);
  converting.callback([&] { run = convert; });
}

void run_command(int argc, char** argv, const Group& group) {
  CLI::App app("Loads any checkpoint into any sharding.", "shardwright");
  Arguments arguments;
  Run run = nullptr;
  describe_commands(app, arguments, run);
  Output output;
  Policy policy;
  group.communicator().together("reading the arguments", [&] {
    try {
      app.parse(argc, argv);
    } catch (const CLI::CallForHelp&) {
      output.text = app.help();
      return;
    } catch (const CLI::ParseError& error) {
      const bool is_unknown = app.get_subcommands().empty() && argc > 1;
      fail<UsageError>("{}; see shardwright --help",
                       is_unknown ? quote(argv[1]) + " is no subcommand" : printable(error.what()));
    }
    if (!arguments.policy.empty()) policy = Policy::open(arguments.policy);
    if (!arguments.select.empty()) policy = policy.with_select(arguments.select);
  });
  if (arguments.timeout > 0)
    group.set_timeout(std::chrono::milliseconds(std::llround(arguments.timeout * 1000)));
  if (run != nullptr) output = run(arguments, policy, group);
  group.communicator().together("printing", [&] {
    if (group.rank() != 0) return;
    if (!(std::cout << output.text << std::flush))
      fail<IoError>("cannot write the standard output");
    for (const std::string& warning : output.warnings)
      std::cerr << "shardwright: warning: " << warning << '\n';
  });
}

}  // namespace
}  // namespace shardwright::command

int main(int argc, char** argv) {
  shardwright::Group group;
  try {
    group = shardwright::Group::world();
    shardwright::command::run_command(argc, argv, group);
    return 0;
  } catch (const std::exception&) {
    const std::string message = shardwright::Outcome::of_current_exception().text;
    if (group.rank() == 0) std::cerr << "shardwright: error: " + message + '\n';
  }
  // The launcher ends the job when the first rank leaves, which must be after rank 0 has spoken.
  group.communicator().together("failing", [] {});
  return shardwright::command::kErrorStatus;
}
