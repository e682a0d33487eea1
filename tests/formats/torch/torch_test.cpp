#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "formats/dcp/dcp.h"
#include "formats/megatron/megatron.h"
#include "formats/torch/torch_file.h"
#include "shard/geometry.h"
#include "shard/tree.h"
#include "tests/formats/naive_write.h"
#include "tests/formats/pytorch_bytes.h"
#include "tests/support/naive_read.h"
#include "tests/support/scratch.h"

namespace shardwright::test::pytorch {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

struct MemoryFile final : File {
  explicit MemoryFile(string content) : bytes(std::move(content)) {}
  const string& path() const override { return name; }
  std::int64_t size() const override { return std::ssize(bytes); }
  std::uint64_t version() const override { return 0; }
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    std::copy_n(bytes_of(bytes).begin() + offset, out.size(), out.begin());
    ++reads;
    bytes_read += out.size();
  }

  string name = "x.pt";
  string bytes;
  mutable int reads = 0;
  mutable std::size_t bytes_read = 0;
};

Value open(const string& bytes) { return open_torch_file(MemoryFile(bytes)).root; }

string error(const string& bytes) {
  return error_of<FormatError>([&] { open(bytes); });
}

const Entry& entry_at(const Value& root, const char* key) {
  return *root.as<Dict>().at(key).as<StoredTensor>().entry();
}

Piece first_piece(const Entry& entry) {
  std::vector<Piece> pieces;
  entry.append_pieces(Box::whole(entry.shape), {nullptr, Strides(entry.shape.size())}, pieces);
  return pieces.at(0);
}

// Checks that each readable tensor lies inside the file, and spells out where.
string layout_of(const string& bytes) {
  const Value root = open(bytes);
  string layout = repr(root);
  for (const NamedEntry& named : stored_tensors(root)) {
    if (!named.entry->defect().empty() || numel(named.entry->shape) == 0) continue;
    const Piece piece = first_piece(*named.entry);
    std::int64_t end = piece.offset + size_of(named.entry->dtype);
    for (const Axis& axis : piece.axes) end += (axis.extent - 1) * axis.source_stride;
    EXPECT_TRUE(piece.offset >= 0 && end <= std::ssize(bytes));
    layout += to_string(Shape{piece.offset, end, piece.source.checksum.expected});
  }
  return layout;
}

string module_with(const string& parameters, const string& buffers, const string& children) {
  return instance("Net", dict(text("_parameters") + dict(parameters) + text("_buffers") +
                              dict(buffers) + text("_modules") + dict(children)));
}

string mixed_state() {
  const string row = tensor(storage("0", 6), 1, {2}, {3});
  const string parameter = call("torch._utils", "_rebuild_parameter", row + "\x88}");
  return dict(
      text("w") + tensor(storage("0", 6), 0, {3, 2}, {1, 3}) + put(0) + text("net") +
      module_with(text("p") + parameter, "", text("c") + module_with("", text("b") + get(0), "")) +
      text("rest") + list("\x8f(K\1\x90" + call("_codecs", "encode", text("é") + text("latin1"))));
}

TEST(TorchFile, ReadsStridedViewsFromEachContainer) {
  const string state = dict(text("t") + tensor(storage("0", 7), 1, {3, 2}, {1, 3}));
  const Scratch scratch;
  for (const string& bytes :
       {saved(state, "-abcdef"), saved(state, "-abcdef", true), saved_legacy(state, "-abcdef")}) {
    EXPECT_TRUE(is_torch_file(bytes.substr(0, 512)));
    const auto file = posix_store().open(scratch.write("x", bytes));
    EXPECT_EQ(naive_read(entry_at(open_torch_file(*file).root, "t")), "adbecf");
  }
}

TEST(TorchFile, ReadsTheStorageViewsAndParametersOfOldFiles) {
  const string view = storage("0", 6, tuple(text("1") + integer(2) + integer(3)));
  const string frozen =
      call("torch.nn.parameter", "Parameter", tensor(view, 1, {2}, {1})) + tuple("\x89\x89N") + "b";
  const Scratch scratch;
  const auto file =
      posix_store().open(scratch.write("x", saved_legacy(dict(text("p") + frozen), "abcdef")));
  const Value root = open_torch_file(*file).root;
  EXPECT_EQ(naive_read(entry_at(root, "p")), "de");
  EXPECT_EQ(entry_at(root, "p").role, Role::frozen_parameter);
  EXPECT_THAT(error(saved_legacy(tensor(view, 1, {3}, {1}), "abcdef")), HasSubstr("outside"));
}

TEST(TorchFile, OnlyIdenticalViewsAreTied) {
  const auto view = [](const char* key, std::int64_t offset, const Shape& shape,
                       const Strides& strides) {
    return text(key) + tensor(storage("0", 6), offset, shape, strides);
  };
  const Value root =
      open(saved(dict(view("a", 0, {2, 2}, {2, 1}) + view("same", 0, {2, 2}, {2, 1}) +
                      view("moved", 1, {2, 2}, {2, 1}) + view("turned", 0, {2, 2}, {1, 2}) +
                      view("empty", 0, {0}, {1}) + view("empty too", 0, {0}, {1})),
                 "abcdef"));
  EXPECT_EQ(&entry_at(root, "a"), &entry_at(root, "same"));
  EXPECT_NE(&entry_at(root, "a"), &entry_at(root, "moved"));
  EXPECT_NE(&entry_at(root, "a"), &entry_at(root, "turned"));
  EXPECT_NE(&entry_at(root, "empty"), &entry_at(root, "empty too"));
}

TEST(TorchFile, AModulesTensorsHaveTheirRoles) {
  const string parameter =
      call("torch._utils", "_rebuild_parameter", tensor(storage("0", 2), 0, {}, {}) + "\x88}");
  const string child = module_with("", text("b") + tensor(storage("0", 2), 1, {}, {}), "");
  const Value root = open(saved(module_with(text("p") + parameter, "", text("c") + child), "ab"));
  EXPECT_EQ(entry_at(root, "p").role, Role::parameter);
  EXPECT_EQ(entry_at(root, "c.b").role, Role::buffer);
}

TEST(TorchFile, RefusesModulesSharedOrNestedWithoutEnd) {
  string levels = module_with("", "", "") + put(0);
  for (int level = 1; level < 40; ++level) {
    levels +=
        module_with("", "", text("a") + get(level - 1) + text("b") + get(level - 1)) + put(level);
  }
  EXPECT_THAT(error(saved(list(levels))), HasSubstr("so often"));
  string nested = module_with("", "", "");
  for (int level = 0; level < 300; ++level) nested = module_with("", "", text("a") + nested);
  EXPECT_THAT(error(saved(nested)), HasSubstr("modules are nested too deeply"));
}

TEST(TorchFile, RefusesTensorsThatLeaveTheirStorage) {
  const auto fault = [](std::int64_t offset, const Shape& shape, const Strides& strides) {
    return error(
        saved(dict(text("w") + tensor(storage("0", 6), offset, shape, strides)), "abcdef"));
  };
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  EXPECT_THAT(fault(1, {6}, {1}),
              AllOf(StartsWith("x.pt: "), HasSubstr("outside its storage"), HasSubstr("\"w\"")));
  EXPECT_THAT(fault(0, {5}, {kHuge}), HasSubstr("outside its storage"));
  EXPECT_THAT(fault(0, {kHuge, 4}, {0, 0}), HasSubstr("too large"));
  EXPECT_THAT(fault(5, {2}, {-1}), HasSubstr("negative"));
  EXPECT_THAT(fault(0, {2, 2}, {1}), HasSubstr("but the strides"));
  EXPECT_THAT(error(saved(storage("0", 7), "abcdef")), HasSubstr("has 6 bytes, but 7"));
  EXPECT_THAT(error(saved(storage("1", 6), "abcdef")), HasSubstr("\"1\" is missing"));
}

TEST(TorchFile, OpeningReadsLittleOfThePayload) {
  const string payload(1 << 20, 'p');
  for (const string& bytes : {saved(storage("0", std::ssize(payload)), payload),
                              saved_legacy(storage("0", std::ssize(payload)), payload)}) {
    const MemoryFile file(bytes);
    open_torch_file(file);
    EXPECT_LT(file.bytes_read, 4096);
  }
  std::vector<Record> records{{"data.pkl", pickled("N")}};
  for (int i = 0; i < 1000; ++i) records.push_back({"data/" + std::to_string(i), "small"});
  const MemoryFile file(zip(records));
  open_torch_file(file);
  EXPECT_LE(file.reads, 5);
}

TEST(TorchFile, NoFlippedBitInAZipMovesATensorOrChangesAValue) {
  const string bytes = saved(mixed_state(), "abcdef");
  const string expected = layout_of(bytes);
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    string damaged = bytes;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    try {
      EXPECT_EQ(layout_of(damaged), expected) << "bit " << bit;
    } catch (const FormatError& fault) {
      EXPECT_THAT(fault.what(), StartsWith("x.pt: "));
    }
  }
}

TEST(TorchFile, EveryTruncationIsAnError) {
  for (const string& bytes :
       {saved(mixed_state(), "abcdef"), saved_legacy(mixed_state(), "abcdef")}) {
    for (std::size_t size = 32; size < bytes.size(); ++size) {
      EXPECT_THAT(error(bytes.substr(0, size)), StartsWith("x.pt: truncated")) << size;
    }
  }
}

string mutate(string bytes, std::mt19937& random) {
  for (auto left = 1 + random() % 3; left > 0; --left) {
    const std::size_t at = random() % bytes.size();
    const string other = bytes.substr(random() % bytes.size(), random() % 12);
    if (random() % 2 == 0) {
      bytes[at] = static_cast<char>(random());
    } else {
      bytes.replace(at, random() % 12, other);
    }
  }
  return bytes;
}

TEST(TorchFile, AMutatedPickleIsReadInBoundsOrRefused) {
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kTries = 5000;
  for (int i = 0; i < kTries; ++i) {
    try {
      layout_of(saved(mutate(mixed_state(), random), "abcdef"));
    } catch (const FormatError& fault) {
      ++refused;
      ASSERT_THAT(fault.what(), StartsWith("x.pt: "));
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kTries);
}

Catalog open_as_dcp(const string& directory) {
  NaivePayloadReader payload;
  return open_dcp({posix_store(), payload}, directory);
}

class Dcp : public testing::Test {
 protected:
  // "w" is [[a, b], [c, d], [e, f]]; its first chunk is stored transposed.
  Dcp() {
    files.describe_tensor("w", {3, 2}, {{{0, 0}, {2, 2}}, {{2, 0}, {1, 2}}, {{3, 0}, {0, 2}}});
    files.store("w", indices({0, 0}), saved(tensor(storage("0", 4), 0, {2, 2}, {1, 2}), "acbd"));
  }
  void store_last_row(const string& more = "") {
    files.store("w", indices({2, 0}), saved(tensor(storage("0", 2), 0, {1, 2}, {2, 1}), "ef"),
                more);
  }
  Value open() {
    scratch.write(".metadata", files.metadata());
    scratch.write("__0_0.distcp", files.data);
    return open_as_dcp(scratch.path()).root;
  }
  string error() {
    return error_of<FormatError>([&] { naive_read(entry_at(open(), "w")); });
  }

  Scratch scratch;
  DcpFiles files;
};

TEST_F(Dcp, RebuildsTheTreeAndReadsEachChunkByItsOwnStrides) {
  store_last_row();
  files.add_value("l.1.a.b", text("l") + integer(1) + text("a.b"), saved(integer(7)));
  files.add_value("flat.key", text("not") + text("it"), saved(tuple(storage("0", 2)), "xy"));
  const Value root = open();
  EXPECT_EQ(repr(root), R"({"w": tensor(uint8, [3, 2]), "l": [None, {"a.b": 7}], )"
                        R"("flat.key": (tensor(uint8, [2]),)})");
  EXPECT_EQ(naive_read(entry_at(root, "w")), "abcdef");
  EXPECT_EQ(naive_read(*stored_tensors(root).at(1).entry), "xy");
}

TEST_F(Dcp, TensorsAloneOpenNoDataFile) {
  store_last_row();
  scratch.write(".metadata", files.metadata());
  EXPECT_EQ(entry_at(open_as_dcp(scratch.path()).root, "w").defect(), "");
}

TEST_F(Dcp, AFrameTakesTwoSmallReadsAndGivesTheChecksum) {
  const string payload(100000, 'p');
  const std::int64_t start = std::ssize(files.data);
  files.describe_tensor("big", {100000}, {{{0}, {100000}}});
  files.store("big", indices({0}), saved(storage("0", 100000), payload));
  const Piece piece = first_piece(entry_at(open(), "big"));
  const MemoryFile file(files.data);
  const StoredView view = piece.source.frame->resolve(file, *piece.source.file);
  EXPECT_EQ(view.offset, files.data.find(payload, start));
  EXPECT_EQ(view.source.checksum, (Checksum{Checksum::Kind::whole, crc32_of(bytes_of(payload)),
                                            view.offset, view.offset + 100000}));
  EXPECT_EQ(file.reads, 2);
  EXPECT_LT(file.bytes_read, 2048);
}

TEST_F(Dcp, RefusesAChunkThatIsStoredNowhere) {
  EXPECT_THAT(error(), HasSubstr("chunk [2:3, 0:2] is in no data file"));
}

TEST_F(Dcp, RefusesAChunkThatDiffersFromItsDescription) {
  files.store("w", indices({2, 0}), saved(tensor(storage("0", 2), 0, {2, 1}, {1, 1}), "ef"));
  EXPECT_THAT(error(), AllOf(HasSubstr("__0_0.distcp: the item at offset"),
                             HasSubstr("holds uint8 [2, 1], but the metadata says uint8 [1, 2]")));
}

TEST_F(Dcp, RefusesTwoChunksInOnePlace) {
  files.place("w", indices({2, 0}), 0, files.data.size());
  EXPECT_THAT(error(), HasSubstr("both claim byte 0"));
}

TEST_F(Dcp, RefusesAFileOutsideTheDirectory) {
  files.place("w", indices({2, 0}), 0, 100, "../other");
  EXPECT_THAT(error(), HasSubstr("not inside the checkpoint"));
}

TEST_F(Dcp, RefusesUnknownTransformsByName) {
  const string rot13 = text("transform_descriptors") + list(text("stream.rot13/1"));
  store_last_row(rot13);
  EXPECT_THAT(entry_at(open(), "w").defect(), HasSubstr("stream.rot13/1"));
  files.add_value("step", text("step"), "rotated", rot13);
  EXPECT_THAT(error(), AllOf(HasSubstr("stream.rot13/1"), HasSubstr("\"step\"")));
}

TEST_F(Dcp, RefusesAListPositionThatWouldFillMemory) {
  files.add_value("l.4000000000", text("l") + integer(4000000000), saved("N"));
  EXPECT_THAT(error(), HasSubstr("far past the end of its list"));
}

TEST_F(Dcp, RefusesAValueThatAnotherWouldReplace) {
  files.add_value("w.x", text("w") + text("x"), saved("N"));
  EXPECT_THAT(error(), HasSubstr("\"w.x\" has no place of its own"));
}

TEST_F(Dcp, KeepsMegatronsCommonState) {
  const auto open = [&] {
    Catalog catalog{this->open()};
    megatron::complete_torch_dist(posix_store(), scratch.path(), catalog);
    return catalog.root;
  };
  scratch.write("common.pt", saved("}"));
  EXPECT_FALSE(open().as<Dict>().contains("common_state"));
  scratch.write("common.pt", saved(dict(text("iteration") + integer(9))));
  EXPECT_EQ(repr(open().as<Dict>().at("common_state")), R"({"iteration": 9})");
}

TEST_F(Dcp, SaysWhyThereIsNoMetadata) {
  const auto fault = [&] { return error_of<FormatError>([&] { open_as_dcp(scratch.path()); }); };
  EXPECT_FALSE(is_dcp_directory(posix_store(), scratch.path()));
  scratch.write("__0_0.distcp", files.data);
  EXPECT_TRUE(is_dcp_directory(posix_store(), scratch.path()));
  EXPECT_THAT(fault(), HasSubstr("did not finish"));
  scratch.write("__1.metadata", files.metadata());
  EXPECT_THAT(fault(), HasSubstr("rank 0 is missing"));
}

TEST_F(Dcp, MutatedMetadataNeverGivesOtherElements) {
  store_last_row();
  files.add_value("l.0", text("l") + integer(0), saved(integer(7)));
  open();
  std::mt19937 random(2);
  int read = 0;
  for (int i = 0; i < 2000; ++i) {
    scratch.write(".metadata", mutate(files.metadata(), random));
    try {
      for (const auto& named : stored_tensors(open_as_dcp(scratch.path()).root)) {
        if (!named.entry->defect().empty()) continue;
        EXPECT_EQ(naive_read(*named.entry), "abcdef") << i;
        ++read;
      }
    } catch (const Error& fault) {
      ASSERT_THAT(fault.what(), HasSubstr(scratch.path()));
    }
  }
  EXPECT_GT(read, 0);
}

}  // namespace
}  // namespace shardwright::test::pytorch
