#include "runtime/jobs/write/plan_digest.h"

#include <algorithm>
#include <set>

#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "shard/computation.h"
#include "shard/geometry.h"
#include "shard/plan.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// Of the files of some ranks.
struct FileDigests {
  std::map<std::size_t, std::string> by_file;
  std::set<std::string> sources;
  bool is_known = true;

  static void merge(FileDigests& all, FileDigests later) {
    all.by_file.merge(later.by_file);
    all.sources.merge(later.sources);
    all.is_known = all.is_known && later.is_known;
  }
};

// The ranks' codec will do here. If a build changes it, the digests only differ.
class LayoutDigester {
 public:
  LayoutDigester(RankLayouts& layouts, FileDigests& into) : layouts_(layouts), into_(into) {}

  void add_file(std::size_t index) {
    const FileLayout& layout = layouts_.of(index);
    // An upload belongs to its key, but a folder may be moved.
    out_.text(is_url(layout.path) ? layout.path : base_name(layout.path));
    encode(out_, std::tuple(layout.size, layout.literals.size(), layout.regions.size()));
    for (const Literal& literal : layout.literals) {
      literal.stream([&](std::int64_t offset, std::span<const std::byte> bytes) {
        out_.integer(offset);
        add_bytes(bytes);
      });
    }
    for (const Region& region : layout.regions) {
      encode(out_, std::tie(region.offset, region.checksum, region.crc_offsets, region.crc_before));
      out_.number(region.slots.size());
      for (const auto& [entry, box] : region.slots)
        add_box(*entry, layouts_.job.engine().name_of(*entry), box);
    }
    into_.by_file[index] = digest_of(std::exchange(out_, {}).bytes());
  }

 private:
  void add_bytes(std::span<const std::byte> bytes) {
    out_.text(digest_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
    fold();
  }

  void fold() {
    constexpr std::size_t kMostPending = 64 << 10;
    if (out_.bytes().size() < kMostPending) return;
    const std::string so_far = digest_of(std::exchange(out_, {}).bytes());
    out_.text(so_far);
    layouts_.job.group().pulse();
  }

  void add_box(const Entry& entry, std::string_view name, const Box& box) {
    static std::byte nowhere;
    std::vector<Piece> pieces;
    collect_pieces(entry, name, box, {&nowhere, row_major_strides(box.shape, size_of(entry.dtype))},
                   pieces);
    out_.number(pieces.size());
    for (const Piece& piece : pieces) {
      out_.integer(piece.target - &nowhere);
      add_piece(piece);
    }
  }

  void add_piece(const Piece& piece) {
    const Conversion& conversion = piece.conversion;
    encode(out_, std::tie(piece.offset, piece.axes, conversion.ops));
    out_.number(conversion.dtypes().size());
    for (std::size_t step = 0; step < conversion.dtypes().size(); ++step)
      encode(out_, std::pair(conversion.dtypes()[step], conversion.loss(step)));

    const Source& source = piece.source;
    if (source.file) {
      if (source.file != last_file_) into_.sources.insert(source.file->path);
      last_file_ = source.file;
      encode(out_, std::tie(source.file->path, source.file->version, source.file->encoding,
                            source.checksum));
      out_.text(encode_frame(source.frame.get()));
    } else if (const Computation* computation = source.computed.get()) {
      out_.text(computation->description());
      const std::vector<Box> boxes = computation->input_boxes(computed_box(piece));
      for (std::size_t i = 0; i < boxes.size(); ++i) {
        encode(out_, std::tie(computation->inputs[i]->shape, boxes[i]));
        add_box(*computation->inputs[i], piece.name, boxes[i]);
      }
    } else if (source.memory && source.device.is_host()) {
      const std::int64_t size = source_span(piece.axes, size_of(conversion.stored()));
      add_bytes({source.memory.get() + piece.offset, static_cast<std::size_t>(size)});
    } else {
      into_.is_known = false;
    }
    fold();
  }

  RankLayouts& layouts_;
  FileDigests& into_;
  BinaryWriter out_;
  std::shared_ptr<const SourceFile> last_file_;
};

struct FileVersion {
  std::uint64_t version = 0;
  std::int64_t last_touched = 0;
};

// An index gives no version for the data files that it lists. It is 0 for one that only other ranks
// see, and for one that is missing, which the reading will report.
std::vector<FileVersion> versions_of(Job& job, const std::vector<std::string>& paths) {
  std::vector<FileVersion> versions(paths.size());
  Stores stores = job.stores();
  job.engine().overlap(paths.size(), [&](std::size_t i) {
    if (stores.files().kind(paths[i]) != PathKind::file) return;
    const auto file = stores.files().open(paths[i]);
    versions[i] = {file->version(), file->last_touched()};
  });
  return versions;
}

}  // namespace

PlanDigest digest_plan(RankLayouts& layouts) {
  Job& job = layouts.job;
  const auto digest_own = [&] {
    FileDigests own;
    LayoutDigester digester(layouts, own);
    for (const std::size_t index : layouts.own_files()) digester.add_file(index);
    return own;
  };
  PlanDigest plan;
  job.group().reduce("planning the output", digest_own, FileDigests::merge, [&](FileDigests&& all) {
    const std::vector<std::string> paths(all.sources.begin(), all.sources.end());
    const std::vector<FileVersion> versions = versions_of(job, paths);
    if (!all.is_known || std::ranges::count(versions, 0, &FileVersion::version) > 0) return;
    for (std::size_t i = 0; i < paths.size(); ++i) plan.sources[paths[i]] = versions[i].version;
    // Another release may compute other values, and what was read unverified must not pass for
    // verified.
    plan.digest = digest_of(SHARDWRIGHT_VERSION + encode(std::tie(all.by_file, paths, versions,
                                                                  job.engine().options().verify)));
  });
  return plan;
}

}  // namespace shardwright
