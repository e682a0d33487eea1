#include "runtime/group/launcher/process.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::array<std::string_view, 9> kShells{"sh",  "bash", "dash", "zsh",    "ksh",
                                                  "csh", "tcsh", "fish", "busybox"};

}  // namespace

std::vector<OtherProcess> OtherProcess::ancestors() {
  constexpr std::string_view kParent = "PPid:";
  std::vector<OtherProcess> found;
  for (int id = getppid(); id > 0;) {
    const std::vector<std::string> status =
        found.emplace_back(OtherProcess(id)).read("status", '\n');
    const auto line = std::ranges::find_if(
        status, [&](const std::string& one) { return one.starts_with(kParent); });
    id = line != status.end() ? std::atoi(line->c_str() + kParent.size()) : 0;
  }
  return found;
}

std::vector<std::string> OtherProcess::read(std::string_view file, char separator) const {
  std::ifstream text(fmt::format("/proc/{}/{}", id_, file));
  std::vector<std::string> items;
  for (std::string item; std::getline(text, item, separator);) items.push_back(item);
  return items;
}

std::string OtherProcess::follow(std::string_view link) const {
  std::error_code hidden;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/{}", id_, link), hidden);
}

std::string OtherProcess::program() const { return follow("exe"); }

std::optional<std::string> OtherProcess::variable(std::string_view name) const {
  const std::string start = fmt::format("{}=", name);
  for (const std::string& setting : read("environ", '\0')) {
    if (setting.starts_with(start)) return setting.substr(start.size());
  }
  return std::nullopt;
}

bool OtherProcess::has_library(std::string_view start) const {
  return std::ranges::any_of(read("maps", '\n'), [&](std::string_view mapping) {
    return mapping.substr(mapping.rfind('/') + 1).starts_with(start);
  });
}

bool OtherProcess::is_shell() const {
  return std::ranges::count(kShells, std::filesystem::path(program()).filename().string()) > 0;
}

bool OtherProcess::is_interactive_shell() const {
  const std::string input = follow("fd/0");
  if (!is_shell() || !(input.starts_with("/dev/pts/") || input.starts_with("/dev/tty")))
    return false;
  // A script, or the command after -c, is an argument that is no option. So is an init file.
  const std::vector<std::string> words = read("cmdline", '\0');
  for (std::size_t i = 1; i < words.size(); ++i) {
    if (!words[i].starts_with('-') && !words[i - 1].ends_with("file")) return false;
  }
  return true;
}

}  // namespace shardwright
