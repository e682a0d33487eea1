#pragma once

#include <string>
#include <string_view>

#include <shardwright/error.h>

namespace shardwright::test {

/// A temporary directory that is removed with the object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string path(std::string_view name = "") const { return root_ + "/" + std::string(name); }
  /// Writes a file and returns its path.
  std::string write(std::string_view name, std::string_view bytes) const;

 private:
  std::string root_;
};

std::string read_file(const std::string& path);

/// The message of the E that `action` throws, or a text that says it threw none.
template <class E = Error, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace shardwright::test
