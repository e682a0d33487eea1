#include "tests/fuzz/memory_files.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright::test {
namespace {

class MemoryFile final : public File {
 public:
  MemoryFile(std::string path, std::string_view content)
      : path_(std::move(path)), content_(content) {}

  const std::string& path() const override { return path_; }
  std::int64_t size() const override { return std::ssize(content_); }
  std::uint64_t version() const override { return 0; }
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    std::copy_n(bytes_of(content_).begin() + offset, out.size(), out.begin());
  }

 private:
  std::string path_;
  std::string_view content_;
};

void require_inside(const std::string& path) {
  const std::string whole = path + "/";
  if (!whole.starts_with(MemoryFiles::kDirectory + std::string("/")) ||
      whole.find("/../") != whole.npos) {
    std::abort();
  }
}

}  // namespace

MemoryFiles::MemoryFiles(std::string_view bundle) {
  constexpr std::string_view kMark = "\n@@";
  for (std::size_t at = bundle.find(kMark); at != bundle.npos;) {
    const std::size_t start = at + kMark.size();
    at = bundle.find(kMark, start);
    const std::string_view file = bundle.substr(start, at - start);
    const std::string_view name = file.substr(0, file.find('\n'));
    const std::string fenced = fmt::format("/{}/", name);
    const auto has = [&](std::string_view part) { return fenced.find(part) != fenced.npos; };
    if (name.size() == file.size() || has("//") || has("/./") || has("/../") || has({"\0", 1}))
      continue;
    add(name, file.substr(name.size() + 1));
  }
}

std::string MemoryFiles::add(std::string_view name, std::string_view content) {
  return contents_.emplace(fmt::format("{}/{}", kDirectory, name), content).first->first;
}

PathKind MemoryFiles::kind(const std::string& path) {
  require_inside(path);
  if (contents_.contains(path)) return PathKind::file;
  return path == kDirectory || !list(path).empty() ? PathKind::directory : PathKind::missing;
}

std::vector<std::string> MemoryFiles::list(const std::string& directory) {
  require_inside(directory);
  std::set<std::string> names;
  const std::size_t start = directory.size() + 1;
  for (const auto& [path, content] : contents_) {
    if (path.starts_with(directory + "/"))
      names.insert(path.substr(start, path.find('/', start) - start));
  }
  return {names.begin(), names.end()};
}

std::unique_ptr<File> MemoryFiles::open(const std::string& path) {
  if (kind(path) != PathKind::file) fail<IoError>("{}: cannot open", printable(path));
  return std::make_unique<MemoryFile>(path, contents_.at(path));
}

}  // namespace shardwright::test
