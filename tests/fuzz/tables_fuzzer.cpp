// The encodings that checksums or HDF5 would keep a fuzzer out of. The first byte chooses one, and
// the rest gets its envelope here.

#include <resolv.h>

#include "formats/common/annex/annex.h"
#include "formats/common/codec/decoder.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/memory_files.h"

namespace shardwright::test {
namespace {

void fuzz_native_tables(std::string_view body) {
  const std::string bytes = std::string(body) + encode_fixed(crc32_of(bytes_of(body)));
  MemoryFiles files;
  const std::string index = files.add(native::kIndexName, "");
  const native::Tables tables = native::decode_tables(bytes, index);
  for (std::size_t shard = 0; shard < std::min<std::size_t>(tables.files.size(), 8); ++shard) {
    static const std::string zeros(64 << 10, '\0');
    files.add(native::data_file_name(tables.id, shard), zeros);
  }
  read_entries(files, open_native_tables(bytes, index));
}

void fuzz_tree_entry(std::string_view body) {
  const std::string bytes = encode_fixed(crc32_of(bytes_of(body))) + std::string(body);
  std::string text(2 * bytes.size(), '\0');
  text.resize(b64_ntop(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
                       text.data(), text.size() + 1));
  const std::string header =
      fmt::format(R"({{"__metadata__":{{"shardwright.tree":"1:{}"}},)"
                  R"("a.0":{{"dtype":"U8","shape":[1],"data_offsets":[0,1]}},)"
                  R"("b":{{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}}})",
                  text);
  const std::string content = encode_fixed<std::uint64_t>(header.size()) + header + "ab";
  MemoryFiles files;
  exercise(files, files.add("file", content));
}

void fuzz_annex(std::string_view body) {
  const std::string bytes = encode_fixed(0U) + std::string(body);
  const auto tensor = [] { return StoredTensor(make_memory_entry(Tensor::zeros({1}))); };
  Catalog catalog{List{tensor(), tensor()}};
  restore_from_annex(catalog, encode_fixed(crc32_of(bytes_of(bytes))) + bytes + '\1', 0, "file");
  MemoryFiles files;
  read_entries(files, catalog);
}

// Three steps, an element size and a decoded size come before the stored bytes.
void fuzz_decoder(std::string_view body) {
  constexpr std::int64_t kHeaderSize = 8;
  constexpr int kSteps = static_cast<int>(Encoding::Step::fletcher32) + 1;
  BinaryReader in(body);
  Encoding encoding{kHeaderSize, std::ssize(body) - kHeaderSize};
  int compressions = 0;
  for (Encoding::Step& step : encoding.steps) {
    step = static_cast<Encoding::Step>(in.fixed<std::uint8_t>() % kSteps);
    if (step > Encoding::Step::none && step <= Encoding::Step::zstd) ++compressions;
  }
  encoding.element_size = in.fixed<std::uint8_t>() % 16 + 1;
  encoding.size = in.fixed<std::uint32_t>() % (3 << 20);
  if (compressions > 1) return;
  MemoryFiles files;
  const auto file = files.open(files.add("file", body));
  const DecodedBytes decoded(*file, encoding);
  std::vector<std::byte> part(std::min<std::int64_t>(encoding.size, 1000) / 2);
  for (const std::int64_t offset :
       {encoding.size / 3, encoding.size - std::ssize(part), std::int64_t{0}}) {
    decoded.read(offset, part);
  }
}

}  // namespace

void fuzz(std::string_view input) {
  tolerate_errors([&] {
    if (input.starts_with('n')) fuzz_native_tables(input.substr(1));
    if (input.starts_with('t')) fuzz_tree_entry(input.substr(1));
    if (input.starts_with('a')) fuzz_annex(input.substr(1));
    if (input.starts_with('d')) fuzz_decoder(input.substr(1));
  });
}

}  // namespace shardwright::test
