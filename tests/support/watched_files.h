#pragma once

#include <atomic>
#include <functional>

#include "formats/store/forwarding_store.h"

namespace shardwright::test {

/// The local file system, with places to count, hide and fail. Set the fields before it is used.
class WatchedFiles final : public ForwardingStore {
 public:
  struct Access {
    /// "open", "read", "map", "create", "reopen", "write", "finish" or "rename".
    std::string_view action;
    const std::string& path;
    std::int64_t offset = 0;
    std::int64_t size = 0;

    bool fetches() const { return action == "read" || action == "map"; }
  };

  /// Runs before each access, on any thread, and may throw. For "map" it runs just after.
  std::function<void(const Access&)> on_access = [](const Access&) {};
  /// Whether a file or directory seems not to exist, as if it were on another host's disk.
  std::function<bool(const std::string& path)> hides = [](const std::string&) { return false; };
  /// Whether files are mapped where they can be; a network file system's never are.
  bool maps = true;
  /// Read or mapped.
  std::atomic<std::int64_t> bytes_fetched = 0;

  PathKind kind(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  std::unique_ptr<File> open(const std::string& path) override;
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override;
  std::unique_ptr<OutputFile> reopen(const std::string& path) override;
  void rename(const std::string& from, const std::string& to, bool replace) override;
};

}  // namespace shardwright::test
