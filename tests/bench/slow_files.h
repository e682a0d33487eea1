#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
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

  PathStatus examine(const std::string& path) override { return waited().examine(path); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return std::make_unique<SlowOutput>(waited().create(path, size), *this);
  }
  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    return std::make_unique<SlowOutput>(waited().reopen(path), *this);
  }
  void make_directories(const std::string& path) override { waited().make_directories(path); }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    waited().rename(from, to, replace);
  }
  Permissions permissions(const std::string& path) override { return waited().permissions(path); }
  void set_permissions(const std::string& path, const Permissions& permissions) override {
    waited().set_permissions(path, permissions);
  }
  Mount mount_of(const std::string& path) override { return waited().mount_of(path); }
  Lock lock(const std::string& path, bool creates) override { return waited().lock(path, creates); }
  void remove(const std::string& path) override { waited().remove(path); }
  void sync_directory(const std::string& path) override { waited().sync_directory(path); }

  /// The most bytes a second that this process reads, and writes; 0 for no limit.
  std::atomic<double> read_rate = 0;
  std::atomic<double> write_rate = 0;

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
      files_.pace(out.size(), files_.read_rate);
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

  class SlowOutput final : public OutputFile {
   public:
    SlowOutput(std::unique_ptr<OutputFile> file, SlowFiles& files)
        : file_(std::move(file)), files_(files) {}
    void write(std::int64_t offset, std::span<const std::byte> bytes) override {
      files_.pace(bytes.size(), files_.write_rate);
      waited().write(offset, bytes);
    }
    void start_sync(std::int64_t offset, std::int64_t size) override {
      waited().start_sync(offset, size);
    }
    void finish(bool sync) override { waited().finish(sync); }

   private:
    OutputFile& waited() {
      files_.wait();
      return *file_;
    }

    std::unique_ptr<OutputFile> file_;
    SlowFiles& files_;
  };

  Store& waited() {
    wait();
    return posix_store();
  }
  void wait() {
    ++calls;
    std::this_thread::sleep_for(latency_);
  }

  // Transfers take turns. One that comes a little late, as after an oversleep, makes that up.
  void pace(std::size_t bytes, double rate) {
    if (rate == 0) return;
    using namespace std::chrono;
    std::unique_lock lock(mutex_);
    const auto end = busy_until_ =
        std::max(busy_until_, steady_clock::now() - 50ms) +
        duration_cast<steady_clock::duration>(duration<double>(static_cast<double>(bytes) / rate));
    lock.unlock();
    std::this_thread::sleep_until(end);
  }

  std::chrono::microseconds latency_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point busy_until_;
};

}  // namespace shardwright::bench
