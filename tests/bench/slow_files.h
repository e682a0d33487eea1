#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "formats/store/forwarding_store.h"

namespace shardwright::bench {

/// An emulated network file system: local files that cannot be mapped, and a wait before each call.
class SlowFiles final : public ForwardingStore {
 public:
  explicit SlowFiles(std::chrono::microseconds latency) : latency_(latency) {}

  PathKind kind(const std::string& path) override {
    wait();
    return ForwardingStore::kind(path);
  }
  std::vector<std::string> list(const std::string& directory) override {
    wait();
    return ForwardingStore::list(directory);
  }
  std::unique_ptr<File> open(const std::string& path) override {
    wait();
    ++opens;
    return std::make_unique<SlowFile>(ForwardingStore::open(path), *this);
  }

  std::atomic<int> calls = 0;
  std::atomic<int> opens = 0;
  std::atomic<int> reads = 0;

 private:
  class SlowFile final : public File {
   public:
    SlowFile(std::unique_ptr<File> file, SlowFiles& files)
        : file_(std::move(file)), files_(files) {}
    const std::string& path() const override { return file_->path(); }
    std::int64_t size() const override { return file_->size(); }
    std::uint64_t version() const override { return file_->version(); }
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      files_.wait();
      ++files_.reads;
      file_->read(offset, out);
    }
    void require_unchanged() const override {
      files_.wait();
      file_->require_unchanged();
    }

   private:
    std::unique_ptr<File> file_;
    SlowFiles& files_;
  };

  void wait() {
    ++calls;
    std::this_thread::sleep_for(latency_);
  }

  std::chrono::microseconds latency_;
};

}  // namespace shardwright::bench
