#include <algorithm>
#include <optional>
#include <unordered_map>

#include "formats/common/annex/annex.h"
#include "formats/common/publish/file_writer.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/hdf5/skeleton.h"
#include "formats/hdf5/visible_tree.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace hdf5 {
namespace {

// The HDF5 library copies an attribute several times, while a dataset is only a hole to it.
constexpr std::int64_t kLargestAnnexAttribute = 2 << 20;
// The reader's Budget is this much and the file's size, up to 15 times this much.
constexpr std::int64_t kLeastBudget = 64 << 20;
constexpr std::int64_t kAnnexOverhead = 4096;

class GroupWriter {
 public:
  GroupWriter(const std::string& path, std::int64_t payload)
      : skeleton_(path, payload, Skeleton::Order::creation) {}

  void add(const Dict& group, const std::string& path) {
    for (const auto& [key, child] : group) {
      const std::string name = path + key.as<std::string>();
      if (const auto* tensor = child.get_if<StoredTensor>()) {
        add_tensor(name, tensor->entry());
      } else {
        skeleton_.add_group(name);
        add(child.as<Dict>(), name + "/");
      }
    }
    for (const auto& [key, value] : group.attributes()) {
      const auto* pair = key.get_if<Tuple>();
      skeleton_.set_attribute(path + (pair != nullptr ? (*pair)[0].as<std::string>() : "."),
                              (pair != nullptr ? (*pair)[1] : key).as<std::string>(), value);
    }
  }

  FileLayout finish(ByteChain annex) {
    const std::string name(kAnnexName);
    std::optional<std::int64_t> hole;
    if (annex.size() <= kLargestAnnexAttribute) {
      skeleton_.set_attribute("/", name, Bytes{annex.joined()});
    } else {
      skeleton_.add_group(name);
      hole = skeleton_.add_flat(name + "/" + kAnnexDataset, DType::uint8, annex.size());
    }
    FileLayout layout = skeleton_.finish();
    if (hole) layout.place(*hole, std::move(annex));
    layout.regions = std::move(regions_);
    return layout;
  }

 private:
  void add_tensor(const std::string& name, const EntryPtr& entry) {
    if (const auto first = first_names_.emplace(entry.get(), name); !first.second) {
      return skeleton_.add_hard_link(name, first.first->second);
    }
    const std::int64_t offset = skeleton_.add_dense(name, entry->dtype, entry->shape);
    if (numel(entry->shape) > 0) regions_.push_back({offset, {{entry, Box::whole(entry->shape)}}});
  }

  Skeleton skeleton_;
  std::vector<Region> regions_;
  std::unordered_map<const Entry*, std::string> first_names_;
};

}  // namespace
}  // namespace hdf5

std::unique_ptr<Writer> make_plain_hdf5_writer(const WriteRequest& request,
                                               const Formats& formats) {
  auto [root, cost] = hdf5::visible_tree(request.catalog.root, request.path);
  const Value visible = std::move(root);
  ByteChain annex =
      encode_annex(request.catalog, hdf5::outline_with_attributes(visible), request.path);
  cost += std::min(annex.size(), hdf5::kLargestAnnexAttribute) + hdf5::kAnnexOverhead;
  std::int64_t payload = annex.size();
  for (const NamedEntry& tensor : stored_tensors(visible))
    payload += numel(tensor.entry->shape) * size_of(tensor.entry->dtype);
  hdf5::GroupWriter writer(request.path, payload);
  writer.add(visible.as<Dict>(), "/");
  FileLayout layout = writer.finish(std::move(annex));
  if (cost > hdf5::kLeastBudget + std::min(layout.size, 15 * hdf5::kLeastBudget)) {
    fail<FormatError>(
        "{}: the state has too many long names to be read back from plain HDF5; write the native "
        "format",
        printable(request.path));
  }
  return std::make_unique<FileWriter>(request, formats, std::move(layout));
}

}  // namespace shardwright
