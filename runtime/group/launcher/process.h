#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// What Linux tells of another process. Whatever this user may not see is empty.
class OtherProcess {
 public:
  /// This process's parent, that one's parent, and so on.
  static std::vector<OtherProcess> ancestors();

  /// The path of its program.
  std::string program() const;
  /// A variable of the environment that it was started with.
  std::optional<std::string> variable(std::string_view name) const;
  /// Whether it has loaded a library whose file name starts like this.
  bool has_library(std::string_view start) const;
  bool is_shell() const;
  /// Whether it is a shell that takes its commands from a terminal.
  bool is_interactive_shell() const;

 private:
  explicit OtherProcess(int id) : id_(id) {}
  std::vector<std::string> read(std::string_view file, char separator) const;
  std::string follow(std::string_view link) const;

  int id_;
};

}  // namespace shardwright
