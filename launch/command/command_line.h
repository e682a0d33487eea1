#pragma once

#include "launch/command/commands.h"

namespace shardwright::command {

struct CommandLine {
  Arguments arguments;
  /// Null if only help was asked for.
  Output (*run)(const Arguments&, const Policy&, const Group&) = nullptr;
  std::string help;
};

/// Throws UsageError.
CommandLine parse_command_line(int argc, char** argv);

}  // namespace shardwright::command
