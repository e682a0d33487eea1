#pragma once

#include "formats/store/store.h"

namespace shardwright {

/// A store in front of another, which must outlive it. A subclass overrides what it changes.
class ForwardingStore : public Store {
 public:
  explicit ForwardingStore(Store& behind = posix_store()) : behind_(behind) {}

  PathKind kind(const std::string& path) override { return behind_.kind(path); }
  PathStatus examine(const std::string& path) override { return behind_.examine(path); }
  std::vector<std::string> list(const std::string& directory) override {
    return behind_.list(directory);
  }
  std::unique_ptr<File> open(const std::string& path) override { return behind_.open(path); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return behind_.create(path, size);
  }
  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    return behind_.reopen(path);
  }
  void make_directories(const std::string& path) override { behind_.make_directories(path); }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    behind_.rename(from, to, replace);
  }
  Permissions permissions(const std::string& path) override { return behind_.permissions(path); }
  void set_permissions(const std::string& path, const Permissions& permissions) override {
    behind_.set_permissions(path, permissions);
  }
  Mount mount_of(const std::string& path) override { return behind_.mount_of(path); }
  Lock lock(const std::string& path) override { return behind_.lock(path); }
  void remove(const std::string& path) override { behind_.remove(path); }
  void sync_directory(const std::string& path) override { behind_.sync_directory(path); }

 private:
  Store& behind_;
};

}  // namespace shardwright
