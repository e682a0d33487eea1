#include "tests/fuzz/exercise.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/engine/local/engine.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::test {
namespace {

// A few bytes can describe a tensor of any size.
constexpr std::int64_t kMostElements = 512;
constexpr std::size_t kMostTensors = 64;

Box corner_of(const Shape& shape, bool is_last) {
  Box box = Box::whole(shape);
  std::int64_t room = kMostElements;
  for (std::size_t d = shape.size(); d-- > 0;) {
    box.shape[d] = std::min(shape[d], room);
    room /= std::max<std::int64_t>(box.shape[d], 1);
    if (is_last) box.offset[d] = shape[d] - box.shape[d];
  }
  return box;
}

}  // namespace

void tolerate_errors(const std::function<void()>& action) try {
  action();
} catch (const Error& error) {
  const auto is_control = [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7f; };
  if (std::ranges::none_of(std::string_view(error.what()), is_control)) return;
  fmt::print(stderr, "a control character in the message {}\n", quote(error.what()));
  std::abort();
}

void read_entries(Store& files, const Catalog& catalog) {
  Engine engine(files, {.memory = 1 << 20});
  const std::vector<NamedEntry> tensors = stored_tensors(catalog.root);
  for (const NamedEntry& tensor :
       std::span(tensors).first(std::min(tensors.size(), kMostTensors))) {
    const Entry& entry = *tensor.entry;
    tolerate_errors([&] {
      for (const bool is_last : {false, true}) {
        const Box box = corner_of(entry.shape, is_last);
        const Tensor target = Tensor::empty(box.shape, entry.dtype);
        std::vector<Piece> pieces;
        engine.collect(entry, box, target, pieces);
        engine.run(engine.prepare(std::move(pieces)));
        if (box.shape == entry.shape) break;
      }
    });
  }
  engine.finish();
}

void exercise(Store& files, const std::string& path) {
  tolerate_errors([&] { read_entries(files, open_alone(files, path)); });
}

}  // namespace shardwright::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardwright::test::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
