#pragma once

#include <string_view>

// An error that says what to do about it must name an option as its reader would write it: as a
// flag, a keyword argument or a field.
namespace shardwright {

/// The ways in which a program can call the library.
enum class Interface { cpp, command, python };

/// Says which one this process uses. The default is C++.
void set_interface(Interface interface);

/// Advice in an error or warning, as it reads for each interface.
struct Advice {
  std::string_view command;
  std::string_view python;
  std::string_view cpp;
};

/// The wording that the caller can act on: a Python user has no use for a command-line flag.
std::string_view for_caller(const Advice& advice);

}  // namespace shardwright
