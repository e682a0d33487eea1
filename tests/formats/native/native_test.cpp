#include <gmock/gmock.h>

#include "formats/hdf5/hdf5_file.h"
#include "formats/hdf5/skeleton.h"
#include "formats/native/tables.h"
#include "formats/store/forwarding_store.h"
#include "tests/formats/naive_write.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

std::vector<std::string> names_in(const std::string& directory) {
  return posix_store().list(directory);
}

// The local file system, which notes each change and fails the one numbered `failing`. After a
// `crash`, every later change fails too, so that nothing can be tidied up.
class FaultyFiles final : public ForwardingStore {
 public:
  explicit FaultyFiles(std::size_t failing = -1, bool crash = false)
      : failing_(failing), crash_(crash) {}

  std::unique_ptr<File> open(const std::string& path) override {
    opened.push_back(path);
    return real_.open(path);
  }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return change("create").create(path, size);
  }
  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    return change("reopen").reopen(path);
  }
  void make_directories(const std::string& path) override {
    change("mkdir").make_directories(path);
  }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    change("rename").rename(from, to, replace);
  }
  void remove(const std::string& path) override { change("remove").remove(path); }
  void sync_directory(const std::string& path) override { change("sync").sync_directory(path); }

  std::vector<std::string> opened;
  std::vector<std::string> changes;

 private:
  Store& change(const char* what) {
    const std::size_t number = changes.size();
    changes.emplace_back(what);
    if (number == failing_ || (crash_ && number > failing_)) throw IoError("injected");
    return real_;
  }

  Store& real_ = posix_store();
  std::size_t failing_;
  bool crash_;
};

TEST(Native, KeepsTheWholeStateAndOpensOnlyTheIndex) {
  const Scratch scratch;
  WriteRequest request = request_for(scratch.path("llama-3.2"), training_state(), 8);
  request.catalog.metadata["by"] = "me";
  naive_write(request);
  EXPECT_THAT(names_in(request.path), SizeIs(8));  // Seven rows leave one shard without a file.

  FaultyFiles files;
  const Catalog catalog = open_path(request.path, files);
  EXPECT_THAT(files.opened, ElementsAre(request.path + "/index.h5"));
  EXPECT_EQ(catalog.format, "hdf5");
  EXPECT_EQ(catalog.metadata, request.catalog.metadata);
  EXPECT_EQ(spelled_out(catalog.root), spelled_out(request.catalog.root));
  const Dict& model = catalog.root.as<Dict>().at("model").as<Dict>();
  EXPECT_EQ(model.at("embed.weight"), model.at("head.weight"));
  EXPECT_THAT(error_of([&] { open_path(request.path + "/" + names_in(request.path)[1]); }),
              HasSubstr("one data file of a native checkpoint"));
}

Sharding random_sharding(std::mt19937& random, const Shape& shape) {
  const auto dim = [&] { return Shard{static_cast<int>(random() % 4) - 2}; };
  Sharding regular(Mesh({2, 3}, {5, 1, 0, 3, 4, 2}), {dim(), dim()});
  if (random() % 2 == 0) return regular;
  std::vector<RankBox> shards = regular.overlapping(shape, Box::whole(shape));
  std::shuffle(shards.begin(), shards.end(), random);
  for (RankBox& shard : shards) shard.rank = static_cast<int>(random() % 3);
  return Sharding(shards);
}

TEST(Native, AnyBoxOfAnyShardingReadsBack) {
  const Scratch scratch;
  std::mt19937 random(1);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  List tensors;
  for (int i = 0; i < 200; ++i) {
    tensors.push_back(random_tensor({below(8), 1 + below(7)}, static_cast<DType>(below(28))));
  }
  WriteRequest request = request_for(scratch.path("c"), tensors, 6);
  const std::vector<NamedEntry> saved = stored_tensors(request.catalog.root);
  for (const NamedEntry& tensor : saved) {
    request.shardings.at(tensor.entry.get()) = random_sharding(random, tensor.entry->shape);
  }
  naive_write(request);
  const std::vector<NamedEntry> loaded = stored_tensors(open_path(request.path).root);
  ASSERT_EQ(loaded.size(), saved.size());
  for (std::size_t i = 0; i < saved.size(); ++i) {
    Box box = Box::whole(saved[i].entry->shape);
    EXPECT_EQ(naive_read(*loaded[i].entry), naive_read(*saved[i].entry)) << i;
    box.offset = {below(box.shape[0] / 2 + 1), below(box.shape[1])};
    box.shape = {box.shape[0] - box.offset[0], 1 + below(box.shape[1] - box.offset[1])};
    EXPECT_EQ(naive_read(*loaded[i].entry, box), naive_read(*saved[i].entry, box)) << i;
  }
}

TEST(Native, FlippedBitInTheIndexIsReportedOrHarmless) {
  const Scratch scratch;
  const WriteRequest request = request_for(scratch.path(), training_state(), 2);
  naive_write(request);
  const Value expected = spelled_out(request.catalog.root);
  const std::string index = read_file(scratch.path("index.h5"));
  int reported = 0;
  for (std::size_t bit = 0; bit < 8 * index.size(); bit += 13) {
    std::string damaged = index;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    const std::string path = scratch.write("damaged", damaged);
    try {
      ASSERT_EQ(spelled_out(open_path(path).root), expected) << bit;
    } catch (const FormatError& error) {
      ASSERT_THAT(error.what(), HasSubstr(path));
      ++reported;
    }
    posix_store().remove(path);
  }
  EXPECT_GT(reported, 100);
}

// The error from an index whose tables were changed and then given a fitting checksum.
template <class Edit>
std::string error_after(const Edit& edit) {
  const Scratch scratch;
  naive_write(request_for(scratch.path(), random_tensor({4}), 2));
  const auto index = posix_store().open(scratch.path("index.h5"));
  native::Tables tables = native::decode_tables(
      locate_in_hdf5(*index, ".shardwright", "tables").read(*index).value_or(""), "");
  edit(tables);
  const std::string bytes = native::encode_tables(tables);
  std::string image;
  {
    hdf5::Skeleton skeleton("", std::ssize(bytes));
    skeleton.add_group(".shardwright");
    const auto offset = skeleton.add_flat(".shardwright/tables", DType::uint8, std::ssize(bytes));
    FileLayout layout = skeleton.finish();
    layout.literals.push_back({offset, bytes});
    image.resize(layout.size);
    for (const Literal& part : layout.literals)
      image.replace(part.offset, part.bytes.size(), part.bytes);
  }
  return error_of<FormatError>([&] { spelled_out(open_path(scratch.write("i", image)).root); });
}

TEST(Native, RefusesTablesThatContradictThemselves) {
  using native::Tables;
  const auto resharded = [](const Sharding& sharding) {
    return error_after([&](Tables& tables) { tables.shardings = {sharding}; });
  };
  EXPECT_THAT(resharded(Sharding({{0, {{0}, {2}}}})), HasSubstr("no shard holds elements [2:4]"));
  EXPECT_THAT(resharded(Sharding({{0, {{0}, {3}}}, {1, {{2}, {2}}}})), HasSubstr("overlap"));
  EXPECT_THAT(resharded(Sharding({{0, {{0}, {3}}}, {1, {{3}, {1}}}})),
              HasSubstr("shard 0 needs 12 bytes"));
  EXPECT_THAT(resharded(Sharding(Mesh::line(2), {Replicate{}})), HasSubstr("replicated"));
  EXPECT_THAT(resharded(Sharding(Mesh::line(2), {Shard{1}})), HasSubstr("no dimension 1"));
  EXPECT_THAT(resharded(Sharding(Mesh::line(3), {Shard{0}})), HasSubstr("names shard 2"));
  EXPECT_THAT(error_after([](Tables& tables) { tables.tensors[0].shape = {1LL << 40}; }),
              HasSubstr("its files hold 16"));
  EXPECT_THAT(error_after([](Tables& tables) { tables.block_size = 0; }), HasSubstr("block size"));
}

WriteRequest replacing(const std::string& path) {
  WriteRequest request = request_for(path, random_tensor({6}), 2);
  request.overwrite = true;
  request.sync = true;
  return request;
}

TEST(Native, CommitsByOneRenameBetweenSyncs) {
  const Scratch scratch;
  naive_write(replacing(scratch.path()));
  FaultyFiles files;
  naive_write(replacing(scratch.path()), "", files);
  // It looks at the destination under the directory's lock, and removes that. It makes its own
  // lock, two data files, the index and the plan. After the rename, the directory's lock goes
  // again, then two old data files, the plan and its own lock.
  EXPECT_THAT(files.changes, ElementsAre("remove", "mkdir", "create", "create", "create", "create",
                                         "create", "sync", "rename", "sync", "remove", "remove",
                                         "remove", "remove", "remove"));
}

TEST(Native, FailureAtAnyStepLeavesTheOldCheckpointOrTheNew) {
  constexpr std::size_t kFirstDataFile = 3;
  constexpr std::size_t kRename = 8;
  for (const bool crash : {false, true}) {
    for (std::size_t step = 0; step < 15; ++step) {
      const Scratch scratch;
      const WriteRequest before = replacing(scratch.path());
      const WriteRequest after = replacing(scratch.path());
      naive_write(before);
      const auto names = names_in(scratch.path());
      FaultyFiles files(step, crash);
      const std::string error = error_of<IoError>([&] { naive_write(after, "", files); });
      // The steps before the first data file are tried again, or are only tidying.
      const bool keeps_old = step <= kRename && (crash || step >= kFirstDataFile);
      if (step <= kRename) {
        EXPECT_EQ(error == "injected", keeps_old) << step;
      }
      EXPECT_EQ(spelled_out(open_path(scratch.path()).root),
                spelled_out((keeps_old ? before : after).catalog.root));
      if (!crash && keeps_old) {
        EXPECT_EQ(names_in(scratch.path()), names);
      }
      naive_write(replacing(scratch.path()));
      EXPECT_THAT(names_in(scratch.path()), SizeIs(3));
    }
  }
}

TEST(Native, UnfinishedWriteIsNoCheckpointAndNotInTheWay) {
  const Scratch scratch;
  const std::string path = scratch.path("a/b");
  const auto write = [&](Store&& files) {
    naive_write(request_for(path, random_tensor({6}), 2), "", files);
  };
  EXPECT_THROW(write(FaultyFiles(4)), IoError);
  EXPECT_THAT(names_in(scratch.path()), ElementsAre());
  EXPECT_THROW(write(FaultyFiles(4, true)), IoError);
  EXPECT_THAT(error_of([&] { open_path(path); }), HasSubstr("never finished"));
  write(FaultyFiles());
  EXPECT_THAT(names_in(path), SizeIs(3));
  EXPECT_THAT(error_of([&] { write(FaultyFiles()); }), HasSubstr("already exists"));
}

TEST(Native, NeverTouchesFilesThatAreNotItsOwn) {
  const Scratch scratch;
  scratch.write("shard-00000-notes.h5", "mine");
  EXPECT_THAT(error_of([&] { naive_write(request_for(scratch.path(), random_tensor({6}))); }),
              AllOf(HasSubstr("not empty"), HasSubstr("shard-00000-notes.h5")));
  for (const char* name : {"index.h5", ".metadata", "model.safetensors"}) {
    const std::string path = scratch.write(name, "theirs");
    EXPECT_THAT(error_of([&] { naive_write(replacing(scratch.path())); }),
                AllOf(HasSubstr("another format"), HasSubstr(name)));
    posix_store().remove(path);
  }
  naive_write(replacing(scratch.path()));
  const WriteRequest request = replacing(scratch.path());
  naive_write(request);
  EXPECT_THAT(error_of([&] { naive_write(request); }), HasSubstr("id of this write"));
  EXPECT_EQ(spelled_out(open_path(scratch.path()).root), spelled_out(request.catalog.root));
  EXPECT_EQ(read_file(scratch.path("shard-00000-notes.h5")), "mine");
}

TEST(Native, LaysOutATerabyteWithoutHoldingIt) {
  const Value huge = StoredTensor(make_entry(DType::float32, {1 << 20, 1 << 18}, {}));
  const WriteRequest request = request_for("unused", huge);
  const FileLayout layout = make_writer("hdf5", request)->file(0);
  EXPECT_GT(layout.size, std::int64_t{1} << 40);
  std::size_t structure = 0;
  for (const Literal& literal : layout.literals) structure += literal.bytes.size();
  EXPECT_LT(structure, 16 << 10);
}

}  // namespace
}  // namespace shardwright::test
