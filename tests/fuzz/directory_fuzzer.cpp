// The input is a bundle of files, which is opened as a directory. Its seeds decide the format.

#include "tests/fuzz/exercise.h"
#include "tests/fuzz/memory_files.h"

void shardwright::test::fuzz(std::string_view input) {
  // HDF5 has a campaign of its own.
  if (input.find("\x89HDF") != input.npos) return;
  MemoryFiles files(input);
  exercise(files, MemoryFiles::kDirectory);
}
