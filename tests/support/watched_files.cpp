#include "tests/support/watched_files.h"

#include <shardwright/error.h>

namespace shardwright::test {
namespace {

class WatchedFile final : public File {
 public:
  WatchedFile(WatchedFiles& files, std::unique_ptr<File> file)
      : files_(files), file_(std::move(file)) {}

  const std::string& path() const override { return file_->path(); }
  std::int64_t size() const override { return file_->size(); }
  std::uint64_t version() const override { return file_->version(); }
  void require_unchanged() const override { file_->require_unchanged(); }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    files_.on_access({"read", path(), offset, std::ssize(out)});
    files_.bytes_fetched += std::ssize(out);
    file_->read(offset, out);
  }

  std::shared_ptr<const std::byte> map(std::int64_t offset, std::int64_t size) const override {
    auto mapped = files_.maps ? file_->map(offset, size) : nullptr;
    if (mapped) {
      files_.on_access({"map", path(), offset, size});
      files_.bytes_fetched += size;
    }
    return mapped;
  }

 private:
  WatchedFiles& files_;
  std::unique_ptr<File> file_;
};

class WatchedOutput final : public OutputFile {
 public:
  WatchedOutput(WatchedFiles& files, std::string path, std::unique_ptr<OutputFile> file)
      : files_(files), path_(std::move(path)), file_(std::move(file)) {}

  void write(std::int64_t offset, std::span<const std::byte> bytes) override {
    files_.on_access({"write", path_, offset, std::ssize(bytes)});
    file_->write(offset, bytes);
  }
  void start_sync(std::int64_t offset, std::int64_t size) override {
    file_->start_sync(offset, size);
  }
  void finish(bool sync) override {
    files_.on_access({"finish", path_});
    file_->finish(sync);
  }

 private:
  WatchedFiles& files_;
  std::string path_;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace

PathKind WatchedFiles::kind(const std::string& path) {
  return hides(path) ? PathKind::missing : posix_store().kind(path);
}

std::vector<std::string> WatchedFiles::list(const std::string& directory) {
  if (hides(directory)) throw IoError(directory + ": cannot list: No such file or directory");
  std::vector<std::string> names = posix_store().list(directory);
  std::erase_if(names, [&](const std::string& name) { return hides(directory + "/" + name); });
  return names;
}

std::unique_ptr<File> WatchedFiles::open(const std::string& path) {
  if (hides(path)) throw IoError(path + ": cannot open: No such file or directory");
  on_access({"open", path});
  return std::make_unique<WatchedFile>(*this, posix_store().open(path));
}

std::unique_ptr<OutputFile> WatchedFiles::create(const std::string& path, std::int64_t size) {
  on_access({"create", path, 0, size});
  return std::make_unique<WatchedOutput>(*this, path, posix_store().create(path, size));
}

std::unique_ptr<OutputFile> WatchedFiles::reopen(const std::string& path) {
  on_access({"reopen", path});
  return std::make_unique<WatchedOutput>(*this, path, posix_store().reopen(path));
}

void WatchedFiles::rename(const std::string& from, const std::string& to, bool replace) {
  on_access({"rename", to});
  posix_store().rename(from, to, replace);
}

}  // namespace shardwright::test
