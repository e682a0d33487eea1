#pragma once

#include <map>

#include "formats/store/forwarding_store.h"

namespace shardwright::test {

/// One directory of files in memory, for reading. Asking for a path outside it aborts.
class MemoryFiles final : public ForwardingStore {
 public:
  static constexpr const char* kDirectory = "/fuzz";

  MemoryFiles() = default;
  /// In a bundle, each file is "\n@@", its name, "\n" and its content.
  explicit MemoryFiles(std::string_view bundle);

  /// Returns the file's path. The content must outlive this object.
  std::string add(std::string_view name, std::string_view content);

  PathKind kind(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  std::unique_ptr<File> open(const std::string& path) override;

 private:
  std::map<std::string, std::string_view> contents_;
};

}  // namespace shardwright::test
