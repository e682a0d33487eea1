#pragma once

// launch/command/ is the `shardwright` command: a file for each subcommand, which calls a job and
// words its report. It may use all of the runtime. Start with main.cpp.

#include <string>

#include <shardwright/checkpoint.h>

namespace shardwright::command {

/// The command line; each subcommand takes some of it.
struct Arguments {
  ReadMode read_mode() const {
    return read == "auto"     ? ReadMode::automatic
           : read == "shared" ? ReadMode::shared
                              : ReadMode::direct;
  }

  std::string source;
  /// DST, or the second checkpoint of a diff.
  std::string destination;
  /// For average, in place of `source`.
  std::vector<std::string> sources;
  std::vector<double> weights;
  int last = 0;
  /// For steps: the run folder, and where the hosts keep its local steps.
  std::string run;
  std::string local;
  std::string adapter;
  std::string policy;
  std::string select;
  std::vector<std::string> numbers;
  std::string like;
  std::string format;
  std::string dtype;
  std::string read = "auto";
  std::string device = "cpu";
  std::string assets;
  std::string profile_memory;
  std::string progress = "auto";
  /// For doctor, which goes on alone if the launcher's tasks cannot be joined: why not.
  std::string join_error;
  std::int64_t max_shard_size = SaveOptions().max_shard_size;
  double atol = 0;
  double rtol = 0;
  int shards = 0;
  int ranks = 0;
  int threads = 0;
  std::int64_t memory = 0;
  double timeout = 0;
  std::int64_t profile_limit = 0;
  bool json = false;
  bool reverse = false;
  bool suggest = false;
  bool no_verify = false;
  bool no_sync = false;
  bool overwrite = false;
  bool whole_snapshot = false;
};

/// What a subcommand has to say. Only rank 0's is printed.
struct Output {
  std::string text;
  std::vector<std::string> warnings;
  /// Whether it found a difference or a problem. The same on every rank.
  bool has_findings = false;
};

/// What the command line says of a conversion.
ConvertOptions conversion_options(const Arguments& arguments, const Policy& policy,
                                  const Group& group);

// Each is collective.
Output inspect(const Arguments& arguments, const Policy& policy, const Group& group);
Output load(const Arguments& arguments, const Policy& policy, const Group& group);
Output convert(const Arguments& arguments, const Policy& policy, const Group& group);
Output average(const Arguments& arguments, const Policy& policy, const Group& group);
Output plan(const Arguments& arguments, const Policy& policy, const Group& group);
Output diff(const Arguments& arguments, const Policy& policy, const Group& group);
Output verify(const Arguments& arguments, const Policy& policy, const Group& group);
Output steps(const Arguments& arguments, const Policy& policy, const Group& group);
Output doctor(const Arguments& arguments, const Policy& policy, const Group& group);

}  // namespace shardwright::command
