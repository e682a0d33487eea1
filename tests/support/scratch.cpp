#include "tests/support/scratch.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "formats/store/store.h"

namespace shardwright::test {

Scratch::Scratch() : root_(std::filesystem::temp_directory_path() / "shardwright-test-XXXXXX") {
  if (mkdtemp(root_.data()) == nullptr) throw IoError("cannot make " + root_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

std::string Scratch::write(std::string_view name, std::string_view bytes) const {
  std::ofstream(path(name), std::ios::binary) << bytes;
  return path(name);
}

std::string read_file(const std::string& path) {
  const auto file = posix_store().open(path);
  return file->read_string(0, file->size());
}

}  // namespace shardwright::test
