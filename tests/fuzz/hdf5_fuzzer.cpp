// The input is one plain HDF5 file, which reaches the HDF5 library as well as our use of it.

#include "tests/fuzz/exercise.h"
#include "tests/fuzz/memory_files.h"

void shardwright::test::fuzz(std::string_view input) {
  MemoryFiles files("");
  exercise(files, files.add("model.h5", input));
}
