#include <algorithm>

#include "formats/common/annex/annex.h"
#include "formats/common/publish/directory_writer.h"
#include "formats/dcp/dcp.h"
#include "formats/dcp/metadata.h"
#include "formats/dcp/metadata_writer.h"
#include "formats/torch/archive_writer.h"
#include "shard/binary.h"
#include "shard/tree.h"

namespace shardwright {
namespace dcp {
namespace {

// Shard 0 also holds the plain values. A file's receipt says where each of its items lies, from
// which the committing rank makes the metadata.
class DcpWriter final : public DirectoryWriter {
 public:
  DcpWriter(const WriteRequest& request, const Formats& formats)
      : DirectoryWriter(request, formats), items_(flatten(request.catalog.root, request.path)) {
    std::set<std::string> foreign;
    for (const FlatItem& item : items_) {
      if (is_tensor(*item.value)) continue;
      pickle::Pickler trial;
      trial.tree(*item.value, {}, static_cast<int>(item.path.size()));
      foreign.insert(trial.foreign_names().begin(), trial.foreign_names().end());
    }
    annex_ = encode_annex(request.catalog, outline_of_keys(items_), request.path);
    pickle::require_readable_size(annex_.size());
    notes = torch_save::warnings_about(foreign);
  }

  bool is_sharded() const override { return true; }
  std::size_t file_count() const override { return request.shards; }

  FileLayout file(std::size_t shard) const override {
    FileLayout layout{.path = path_of(data_file_name(shard, preparation.generation))};
    BinaryWriter receipt;
    const auto place = [&](std::size_t item, const Box& box, torch_save::Archive& archive) {
      receipt.number(item);
      receipt.integer(layout.size);
      archive.lay_out(layout);
      receipt.integer(layout.size);
      receipt.shape(box.offset);
      receipt.shape(box.shape);
    };
    for (std::size_t item = 0; item < items_.size(); ++item) {
      const Value& value = *items_[item].value;
      if (const auto* tensor = value.get_if<StoredTensor>()) {
        for (const Box& box : boxes_in(*tensor->entry(), shard)) {
          torch_save::Archive archive;
          archive.add_tensor({tensor->entry(), box}, Role::plain);
          place(item, box, archive);
        }
      } else if (shard == 0) {
        torch_save::Archive archive;
        archive.add_tree(value);
        place(item, {}, archive);
      }
    }
    layout.receipt = receipt.take();
    return layout;
  }

 private:
  // PyTorch expects a chunk even of a tensor with no elements.
  std::vector<Box> boxes_in(const Entry& entry, std::size_t shard) const {
    if (numel(entry.shape) == 0)
      return std::vector<Box>(shard == 0 ? 1 : 0, Box::whole(entry.shape));
    std::vector<Box> boxes =
        request.shardings.at(&entry).boxes(entry.shape, static_cast<int>(shard));
    std::erase_if(boxes, [](const Box& box) { return box.empty(); });
    return boxes;
  }

  std::string file_name(std::size_t shard, const std::string& receipt) const override {
    return receipt.empty() ? "" : data_file_name(shard, preparation.generation);
  }

  std::string index_name() const override { return kMetadataName; }
  CheckpointFiles find_own(const Directory& destination) const override {
    return find_dcp_checkpoint(destination);
  }

  // PyTorch saves over a DCP checkpoint whatever lies beside it, and none of that is made worse.
  std::vector<std::string> rivals_among(const std::vector<std::string>& staying) const override {
    return is_old_of_own_format() ? std::vector<std::string>()
                                  : DirectoryWriter::rivals_among(staying);
  }

  void examine(Store& files, const std::vector<std::string>& staying) override {
    if (files.kind(request.path) == PathKind::directory)
      preparation.generation = next_generation(files.list(request.path));
    if (std::ranges::binary_search(staying, "common.pt")) refuse_beside({"common.pt"});
  }

  void complete(Store& files, const std::vector<std::string>& receipts) override {
    for (std::size_t shard = 0; shard < receipts.size(); ++shard) {
      for (BinaryReader in(receipts[shard]); !in.done();) {
        FlatItem& item = items_[in.number()];
        const std::int64_t begin = in.integer();
        item.places.push_back({shard, begin, in.integer() - begin, {in.shape(), in.shape()}});
      }
    }
    write_small_file(files, kMetadataName, encode_metadata(items_, annex_, preparation.generation));
  }

  std::vector<FlatItem> items_;
  ByteChain annex_;
};

}  // namespace
}  // namespace dcp

std::unique_ptr<Writer> make_dcp_writer(const WriteRequest& request, const Formats& formats) {
  return std::make_unique<dcp::DcpWriter>(request, formats);
}

}  // namespace shardwright
