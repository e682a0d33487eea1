#include "formats/hdf5/chunks.h"

#include <algorithm>
#include <array>

#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"
#include "formats/hdf5/file_driver.h"
#include "shard/geometry.h"

namespace shardwright::hdf5 {
namespace {

using Step = Encoding::Step;
using ChunkPlace = FileDriver::ChunkPlace;

// Looking in vain for a chunk takes HDF5 longer than finding one, and no byte of the file pays.
constexpr std::int64_t kAbsentChunkCost = 1024;

struct Filter {
  H5Z_filter_t id = 0;
  std::string name;
  unsigned first_setting = 0;

  Step step() const {
    if (id == H5Z_FILTER_DEFLATE) return Step::zlib;
    if (id == H5Z_FILTER_SHUFFLE) return Step::shuffle;
    return id == H5Z_FILTER_FLETCHER32 ? Step::fletcher32 : Step::none;
  }
};

// In the order in which they were applied.
std::vector<Filter> filters_of(const Session& session, hid_t creation) {
  std::vector<Filter> filters(session.check(H5Pget_nfilters(creation)));
  for (unsigned i = 0; i < filters.size(); ++i) {
    std::array<char, 64> name{};
    std::size_t settings = 1;
    filters[i].id =
        session.check(H5Pget_filter2(creation, i, nullptr, &settings, &filters[i].first_setting,
                                     name.size() - 1, name.data(), nullptr));
    filters[i].name = name.data();
  }
  return filters;
}

// Counts through the indices from `first` to before `end`, row-major. False after the last.
bool step_index(Shape& index, const Shape& first, const Shape& end) {
  for (std::size_t d = index.size(); d-- > 0; index[d] = first[d]) {
    if (++index[d] < end[d]) return true;
  }
  return false;
}

class ChunkGrid final : public Entry {
 public:
  ChunkGrid(const Session& session, const ChunkedDataset& dataset)
      : Entry(dataset.dtype, dataset.shape, Role::plain),
        stored_(dataset.stored),
        fill_(dataset.fill),
        filters_(filters_of(session, dataset.creation)),
        chunk_(chunk_shape(session, dataset.creation)),
        chunk_size_(checked_nbytes(chunk_, dtype).value_or(0)) {
    if (chunk_.size() != shape.size() || chunk_size_ == 0)
      fail<Malformed>("is corrupt: its chunks have no valid shape");
    for (std::size_t d = 0; d < shape.size(); ++d) grid_.push_back((shape[d] - 1) / chunk_[d] + 1);
    stored_.strides = row_major_strides(chunk_, size_of(dtype));
    for (const Filter& filter : filters_) {
      if (filter.step() == Step::shuffle && filter.first_setting != size_of(dtype)) {
        fail<Malformed>("is corrupt: it is shuffled as elements of {} bytes", filter.first_setting);
      }
    }
  }

  void look_up(const OpenFile& opened, const File& file, hid_t dataset, hid_t creation,
               Budget& budget) {
    const Session& session = opened.session;
    hsize_t written = 0;
    session.check(H5Dget_num_chunks(dataset, session.own(H5Dget_space(dataset)), &written));
    const std::int64_t count = numel(grid_);
    const std::int64_t absent =
        count - static_cast<std::int64_t>(std::min<hsize_t>(written, count));
    if (absent > 0 && !fill_)
      fail<Malformed>("has chunks that were never written, and no fill value");
    for (const auto& [chunks, cost] : {std::pair{absent, kAbsentChunkCost},
                                       std::pair{count, std::int64_t{sizeof(ChunkPlace)}}}) {
      if (!budget.allows(chunks, cost)) {
        fail<Malformed>("has too many chunks for the limit: {}, of which {} are written", count,
                        written);
      }
      budget.spend(chunks, cost);
    }
    unsigned options = 0;
    session.check(H5Pget_chunk_opts(creation, &options));

    places_.reserve(count);
    const Shape origin(grid_.size(), 0);
    Shape index = origin;
    do {
      const Box box = box_at(index);
      const std::vector<hsize_t> corner(box.offset.begin(), box.offset.end());
      ChunkPlace& place = places_.emplace_back();
      const auto found = opened.driver->find_chunk(dataset, corner.data());
      if (!found) continue;
      place = *found;
      if ((options & H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS) != 0 && box.shape != chunk_) {
        place.skipped_filters = ~0U;
      }
      check(place, box, file);
      --written;
    } while (step_index(index, origin, grid_));
    // A damaged key hides a chunk from a lookup, though a walk over the index still counts it.
    if (written != 0) fail<Malformed>("is corrupt: its index of chunks is damaged");
  }

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    Shape first;
    Shape end;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      first.push_back(box.offset[d] / chunk_[d]);
      end.push_back((box.offset[d] + box.shape[d] - 1) / chunk_[d] + 1);
    }
    const Strides numbering = row_major_strides(grid_);
    Shape index = first;
    do {
      append_overlap({box_at(index), view_of(places_[dot(index, numbering)])}, dtype, box,
                     destination, pieces);
    } while (step_index(index, first, end));
  }

 private:
  Box box_at(const Shape& index) const {
    Box box{index, chunk_};
    for (std::size_t d = 0; d < shape.size(); ++d) {
      box.offset[d] *= chunk_[d];
      box.shape[d] = std::min(chunk_[d], shape[d] - box.offset[d]);
    }
    return box;
  }

  Encoding encoding_of(const ChunkPlace& place) const {
    Encoding encoding{
        place.offset, place.size, chunk_size_, {}, static_cast<std::uint8_t>(size_of(dtype))};
    std::size_t steps = 0;
    for (std::size_t i = filters_.size(); i-- > 0;) {
      if ((place.skipped_filters >> i & 1) == 0) encoding.steps.at(steps++) = filters_[i].step();
    }
    return encoding;
  }

  void check(const ChunkPlace& place, const Box& box, const File& file) const {
    const auto steps = encoding_of(place).steps;
    file.require_range(place.offset, place.size);
    const bool is_possible =
        std::ranges::count(steps, Step::zlib) > 0
            ? chunk_size_ / kHighestDeflateRatio < place.size
            : chunk_size_ == place.size - 4 * std::ranges::count(steps, Step::fletcher32);
    if (!is_possible) {
      fail<Malformed>("is corrupt: the chunk {} needs {} bytes, but is stored in {}",
                      to_string(box), chunk_size_, place.size);
    }
  }

  StoredView view_of(const ChunkPlace& place) const {
    if (place.size == 0) return fill_.value();
    StoredView view = stored_;
    if (const Encoding encoding = encoding_of(place); encoding.steps[0] != Step::none) {
      view.source.file = encoded_source(*stored_.source.file, encoding);
    } else {
      view.offset = place.offset;
    }
    return view;
  }

  StoredView stored_;
  std::optional<StoredView> fill_;
  std::vector<Filter> filters_;
  Shape chunk_;
  std::int64_t chunk_size_;
  Shape grid_;
  std::vector<ChunkPlace> places_;  // Row-major. An absent chunk has no size.
};

}  // namespace

std::string filter_defect(const Session& session, hid_t creation) {
  std::vector<Step> seen;
  for (const Filter& filter : filters_of(session, creation)) {
    const bool is_repeated = std::ranges::count(seen, filter.step()) > 0;
    if (filter.step() == Step::none || is_repeated) {
      return fmt::format(
          "uses the filter {} (number {}){}; only deflate, shuffle and fletcher32 are read",
          quote(filter.name), filter.id, is_repeated ? " twice" : "");
    }
    seen.push_back(filter.step());
  }
  return {};
}

Shape chunk_shape(const Session& session, hid_t creation) {
  std::array<hsize_t, H5S_MAX_RANK> sizes{};
  const int count = session.check(H5Pget_chunk(creation, sizes.size(), sizes.data()));
  return {sizes.begin(), sizes.begin() + std::min(count, H5S_MAX_RANK)};
}

EntryPtr make_chunk_grid(const OpenFile& opened, const File& file, const ChunkedDataset& dataset,
                         Budget& budget) {
  const auto grid = std::make_shared<ChunkGrid>(opened.session, dataset);
  grid->look_up(opened, file, dataset.dataset, dataset.creation, budget);
  return grid;
}

}  // namespace shardwright::hdf5
