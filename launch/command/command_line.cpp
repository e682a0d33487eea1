#include "launch/command/command_line.h"

#include <CLI/CLI.hpp>

#include "formats/registry/registry.h"
#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

// main.cpp looks for that flag itself, since it must also hold for a line that cannot be parsed.
constexpr const char* kAloneHelp = "Act as one process, whatever launcher the environment names";

// An unset variable in a script must not pass for a path that was left out.
std::string refuse_empty(const std::string& given) { return given.empty() ? "it is empty" : ""; }

// Declares one subcommand and its options.
class Subcommand {
 public:
  Subcommand(CLI::App& app, CommandLine& line, decltype(CommandLine::run) run, const char* name,
             const char* summary, const char* examples)
      : command_(*app.add_subcommand(name, summary)), arguments_(line.arguments) {
    command_.footer(std::string("Examples:\n") + examples);
    command_.callback([&line, run] { line.run = run; });
    flag("--json", arguments_.json, "Print JSON");
    command_.add_flag("--alone", kAloneHelp);
    option("--timeout", "SECONDS", arguments_.timeout,
           "End the job if a rank shows no progress for this long (default 600)")
        ->check(CLI::Range(0.001, 3e7).description(""));
    CLI::Option* profile = option("--profile-memory", "DIR", arguments_.profile_memory,
                                  "Write a report of each rank's memory there");
    option("--profile-limit", "SIZE", arguments_.profile_limit,
           "Write that report at once if a rank comes to hold this much")
        ->transform(CLI::AsSizeValue(false).description(""))
        ->needs(profile);
  }

  template <class T>
  CLI::Option* option(const char* name, const char* word, T& value, const std::string& help) {
    return command_.add_option(name, value, help)->type_name(word);
  }
  void flag(const char* name, bool& value, const char* help) {
    command_.add_flag(name, value, help);
  }
  void choice(const char* name, const char* word, std::string& value,
              const std::vector<std::string>& choices, const char* help) {
    option(name, word, value, help)->check(CLI::IsMember(choices).description(""));
  }
  void path(const char* name, std::string& value, const char* help, bool is_required = true) {
    CLI::Option* option = command_.add_option(name, value, help)->required(is_required);
    if (!is_required) option->check(refuse_empty);
  }

  void source() { path("SRC", arguments_.source, "A checkpoint file or directory, in any format"); }
  void policy() {
    option("--policy", "P", arguments_.policy,
           "A YAML policy: a path, or the name of a shipped one");
    option("--select", "NAME", arguments_.select, "Take only this subtree, such as state_dict");
    flag("--reverse", arguments_.reverse, "Run the policy backwards");
    option("--set", "NAME=N", arguments_.numbers,
           "A number for the policy, in place of config.json's; may be repeated")
        ->allow_extra_args(false);
  }
  void like() {
    option("--like", "MODEL", arguments_.like,
           "A checkpoint whose names, shapes and dtypes stand for the target");
  }
  void adapter() {
    option("--adapter", "DIR", arguments_.adapter,
           "A PEFT LoRA adapter, to merge into the weights as they pass")
        ->check(refuse_empty);
  }
  void read_mode() {
    choice("--read", "MODE", arguments_.read, {"auto", "direct", "shared"},
           "direct: each rank reads all it needs. shared: each byte is read once and passed "
           "on. auto (default): by the topology");
  }
  void no_verify() { flag("--no-verify", arguments_.no_verify, "Skip the payload's checksums"); }
  void engine() {
    option("--memory", "SIZE", arguments_.memory,
           "Staging memory for each rank (default 32MiB; with a URL, 128MiB)")
        ->transform(CLI::AsSizeValue(false).description(""));
    option("--threads", "N", arguments_.threads,
           "Threads for each rank (default: its share of the cores)")
        ->check(CLI::Range(1, 1024).description(""));
  }
  void progress() {
    choice("--progress", "STYLE", arguments_.progress, {"auto", "bar", "lines", "none"},
           "bar, lines or none. auto (default): a bar on a terminal, but lines under mpirun");
  }

 private:
  CLI::App& command_;
  Arguments& arguments_;
};

void declare_inspect(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, inspect, "inspect",
                     "Show a checkpoint's tree, dtypes, shapes, sharding and wrappers",
                     "  shardwright inspect model.pt\n"
                     "  shardwright inspect snapshot.ckpt --select state_dict --policy unwrap\n"
                     "  shardwright inspect dcp_folder --json");
  command.source();
  command.policy();
}

void declare_load(CLI::App& app, CommandLine& line) {
  Subcommand command(
      app, line, load, "load", "Rehearse a resume: each rank loads its slice, and reports",
      "  mpirun -n 3 shardwright load dcp_folder\n"
      "  mpirun -n 4 shardwright load model.safetensors --read shared --device cuda\n"
      "  mpirun -n 2 shardwright load old.pt --select state_dict --like new.safetensors\n"
      "  mpirun -n 8 shardwright load sharded --policy tensor-parallel.yaml --json");
  command.source();
  command.policy();
  command.adapter();
  command.like();
  command.read_mode();
  command.choice("--device", "D", line.arguments.device, {"cpu", "cuda"},
                 "cpu (default), or cuda for each rank's GPU");
  command.engine();
  command.no_verify();
  command.progress();
}

void declare_writing(Subcommand& command, Arguments& arguments) {
  command.option(
      "--to", "FORMAT", arguments.format,
      writable_formats() +
          " (default: by DST's extension, or else the first, which is the native directory)");
  command.policy();
  command.adapter();
  command.like();
  command
      .option(
          "--shards", "N", arguments.shards,
          "Shards of " + writable_formats(&Format::is_sharded) + " (default: one for each rank)")
      ->check(CLI::Range(1, 1 << 20).description(""));
  command.option("--dtype", "T", arguments.dtype,
                 "Cast floating-point weights, such as to bfloat16");
  command
      .option("--max-shard-size", "SIZE", arguments.max_shard_size,
              "For hf: the most tensor bytes in a file (default 5GB)")
      ->transform(CLI::AsSizeValue(true).description(""));
  command.option(
      "--assets", "DIR", arguments.assets,
      "For hf and megatron: where config.json and the tokenizer's files are (default: with SRC)");
  command.flag("--whole-snapshot", arguments.whole_snapshot,
               "For hf: write a training snapshot as it is, without --select");
  command.flag("--overwrite", arguments.overwrite, "Replace DST if it exists");
  command.flag("--no-sync", arguments.no_sync, "Do not wait for the data to reach the disk");
  command.engine();
  command.read_mode();
  command.no_verify();
  command.progress();
}

void declare_convert(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, convert, "convert",
                     "Write a checkpoint in another format or sharding",
                     "  shardwright convert model.pt model.safetensors --policy unwrap\n"
                     "  shardwright convert model.safetensors sharded --shards 4\n"
                     "  mpirun -n 8 shardwright convert dcp_folder model.pt\n"
                     "  mpirun -n 8 shardwright convert dcp_folder hub --to hf --select model "
                     "--dtype bfloat16 --assets base_model");
  Arguments& arguments = line.arguments;
  command.source();
  command.path("DST", arguments.destination, "Where to write");
  declare_writing(command, arguments);
}

void declare_average(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, average, "average", "Write the mean of several checkpoints",
                     "  shardwright average soup.safetensors a.pt b.safetensors dcp_folder\n"
                     "  shardwright average mixed base tuned --weights 0.3 0.7 --to hf\n"
                     "  mpirun -n 8 shardwright average mean run --last 5 --select model");
  Arguments& arguments = line.arguments;
  command.path("DST", arguments.destination, "Where to write");
  command.option("SRC", "", arguments.sources, "Checkpoints in any formats")->required();
  command.option("--weights", "W", arguments.weights,
                 "One for each checkpoint; they are divided by their sum (default: all equal)");
  command.option("--last", "N", arguments.last, "SRC is a run folder: take its last N steps")
      ->check(CLI::Range(1, 1 << 20).description(""));
  declare_writing(command, arguments);
}

void declare_plan(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, plan, "plan",
                     "Show what a load or a conversion would do, reading no payload",
                     "  shardwright plan llama_folder --policy meta-llama --ranks 8\n"
                     "  shardwright plan hub --to megatron --policy megatron-qwen3 --reverse\n"
                     "  shardwright plan old.pt --like new.safetensors --suggest > remap.yaml");
  command.source();
  command.policy();
  command.adapter();
  command.like();
  command
      .option("--ranks", "N", line.arguments.ranks,
              "How many ranks would load or convert (default: this job's)")
      ->check(CLI::Range(1, 1 << 20).description(""));
  command.option("--to", "FORMAT", line.arguments.format, "Plan a conversion to this format");
  command.option("--shards", "N", line.arguments.shards, "With --to: as for convert")
      ->check(CLI::Range(1, 1 << 20).description(""));
  command.option("--dtype", "T", line.arguments.dtype, "With --to: as for convert");
  command.flag("--suggest", line.arguments.suggest,
               "Print a policy that would make SRC fit --like");
  command.engine();
  command.no_verify();
}

void declare_diff(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, diff, "diff",
                     "Compare two checkpoints: names, dtypes, shapes and values",
                     "  shardwright diff model.pt model.safetensors\n"
                     "  mpirun -n 4 shardwright diff snapshot.pt hub --select state_dict --policy "
                     "unwrap --atol 1e-6");
  command.path("A", line.arguments.source,
               "A checkpoint in any format, to which the policy applies");
  command.path("B", line.arguments.destination, "Another");
  command.policy();
  command.option("--atol", "X", line.arguments.atol,
                 "Elements count as equal if |a - b| <= atol + rtol * |b|");
  command.option("--rtol", "X", line.arguments.rtol, "With neither, their bits must be equal");
  command.engine();
  command.read_mode();
  command.no_verify();
  command.progress();
}

void declare_verify(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, verify, "verify",
                     "Check a checkpoint's structure, coverage and every checksum",
                     "  shardwright verify model.pt\n"
                     "  mpirun -n 8 shardwright verify dcp_folder --json");
  command.source();
  command.engine();
  command.progress();
}

void declare_steps(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, steps, "steps",
                     "List a run's steps, with their size, time, tier and state",
                     "  shardwright steps runs/a\n"
                     "  srun --mpi=pmix --ntasks-per-node 1 shardwright steps runs/a --json");
  command.path("RUN", line.arguments.run, "A Checkpointer's run folder");
  command
      .option("--local", "DIR", line.arguments.local,
              "Where the hosts keep local steps (default: where the run's last job did)")
      ->check(refuse_empty);
}

void declare_doctor(CLI::App& app, CommandLine& line) {
  Subcommand command(app, line, doctor, "doctor",
                     "Show what this machine has and lacks, and what a directory or URL supports",
                     "  shardwright doctor\n"
                     "  shardwright doctor /scratch/checkpoints\n"
                     "  shardwright doctor s3://bucket/runs\n"
                     "  srun --mpi=pmix -N 2 shardwright doctor /scratch/checkpoints --json");
  command.path("DIR_OR_URL", line.arguments.destination,
               "A place to try: up to 256 MiB are written there, and removed", false);
}

}  // namespace

CommandLine parse_command_line(int argc, char** argv) {
  set_interface(Interface::command);
  CommandLine line;
  CLI::App app("Loads any checkpoint into any sharding.", "shardwright");
  app.set_version_flag("--version", "shardwright " SHARDWRIGHT_VERSION, "Print the version");
  app.add_flag("--alone", kAloneHelp);
  app.require_subcommand(1);
  app.footer(
      "Every subcommand runs alone or under mpirun, mpiexec or srun, and has its own --help.\n"
      "Exit status: 0 on success, 1 if diff, verify or doctor found something, 2 on any error.\n\n"
      "From pip, `shardwright policy FOLDER` prints the policy for a Transformers folder.\n\n"
      "Examples:\n"
      "  shardwright inspect model.pt\n"
      "  mpirun -n 4 shardwright convert model.pt sharded\n"
      "  mpirun -n 3 shardwright load sharded");
  for (const auto declare :
       {declare_inspect, declare_load, declare_convert, declare_average, declare_plan, declare_diff,
        declare_verify, declare_steps, declare_doctor})
    declare(app, line);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.arguments = Arguments{}, .help = app.help()};
  } catch (const CLI::CallForVersion&) {
    return {.arguments = Arguments{}, .help = app.version() + "\n"};
  } catch (const CLI::ParseError& error) {
    const bool is_unknown = app.get_subcommands().empty() && argc > 1;
    if (is_unknown && std::string_view(argv[1]) == "policy") {
      fail<UsageError>(
          "`policy` asks Transformers, so only the command that pip installs has it; run that one, "
          "or `python -m shardwright policy`");
    }
    std::string message = error.what();
    // It quotes the words that it did not expect, and a URL among them may hold a secret.
    for (const std::string_view word : std::span(argv, argc)) {
      const std::string_view value = word.substr(word.starts_with("--") ? word.find('=') + 1 : 0);
      const std::size_t at = message.find(value);
      if (at != message.npos && value.find(":/") != value.npos)
        message.replace(at, value.size(), printable(value));
    }
    fail<UsageError>("{}; see shardwright --help",
                     is_unknown ? quote(argv[1]) + " is no subcommand" : printable(message));
  }
  return line;
}

}  // namespace shardwright::command
