#include "formats/hdf5/visible_tree.h"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/common/annex/annex.h"
#include "formats/common/pickle/literals.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/hdf5/skeleton.h"
#include "formats/hdf5/values.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/packed_value.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright::hdf5 {
namespace {

constexpr std::size_t kLongestName = 4096;
// Of what the reader allows any file, plain values may take this much. The annex has them all.
constexpr std::int64_t kPlainAllowance = 48 << 20;
// The HDF5 library copies an attribute several times, so larger packed values are not shown.
constexpr std::size_t kLargestShown = 2 << 20;
constexpr std::size_t kLargestShownContainer = 256 << 10;

bool is_text(const Value& value) {
  const auto* text = value.get_if<std::string>();
  return text != nullptr && pickle::is_utf8(*text) && text->find('\0') == std::string::npos;
}

// Those that read back exactly.
bool suits_attribute(const Value& value) {
  const auto is_simple = [](const Value& item) {
    return is_text(item) || item.is<bool>() || item.is<std::int64_t>() || item.is<double>();
  };
  const auto* list = value.get_if<List>();
  if (list == nullptr) return is_simple(value);
  return !list->empty() && std::all_of(list->begin(), list->end(), [&](const Value& item) {
    return is_simple(item) && item.variant().index() == list->front().variant().index();
  });
}

bool suits_attribute_name(const Value& name) {
  if (!is_text(name)) return false;
  const auto& text = name.as<std::string>();
  return !text.empty() && text.size() <= kLongestName && text != kAnnexName;
}

// A dataset's attribute "dtype" says how to read its bytes, so only the writer sets it.
bool is_dtype_tag(const Value& key) {
  return key.is<Tuple>() && key.as<Tuple>().size() == 2 && key.as<Tuple>()[1] == Value("dtype");
}

std::string link_name(const Value& key) {
  const std::string name = key_name(key);
  if (name.empty() || name == ".") return name.empty() ? "%" : "%2E";
  std::string link;
  for (const char c : name) link += c == '/' ? "%2F" : c == '\0' ? "%00" : std::string(1, c);
  return link;
}

std::int64_t cost_of(const Value& attribute) {
  if (const auto* list = attribute.get_if<List>()) {
    std::int64_t cost = 0;
    for (const Value& item : *list) cost += cost_of(item);
    return cost;
  }
  const auto* text = attribute.get_if<std::string>();
  return std::int64_t{sizeof(Value)} + (text != nullptr ? std::ssize(*text) : 0);
}

class GroupMaker {
 public:
  explicit GroupMaker(const std::string& path) : path_(path) {}

  // `place` is the length of the group's path in the file.
  Dict make(const Value& node, const std::string& name, std::size_t place, int depth) {
    Dict group;
    for_each_child(node, [&](const Value& key, const Value& child) {
      const PackedPtr packed = packed_in(child);
      if (!packed) return add(group, key, child, name, place, depth);
      const std::size_t largest = packed->height > 0 ? kLargestShownContainer : kLargestShown;
      if (packed->encoding.size() <= largest && plain_left_ > 0)
        add(group, key, packed->unpacked(), name, place, depth);
    });
    if (!node.is<Dict>()) return group;
    for (const auto& [key, value] : node.as<Dict>().attributes()) {
      const auto* pair = key.get_if<Tuple>();
      const Value* dataset =
          pair != nullptr && pair->size() == 2 ? group.find((*pair)[0]) : nullptr;
      const bool is_datasets = dataset != nullptr && is_tensor(*dataset) && !is_dtype_tag(key);
      if (shows_attribute(is_datasets ? (*pair)[1] : key, value)) group.attributes()[key] = value;
    }
    return group;
  }

  std::int64_t cost() const { return kPlainAllowance - plain_left_ + tensor_cost_; }

 private:
  void add(Dict& group, const Value& key, const Value& child, const std::string& name,
           std::size_t place, int depth) {
    const std::string link = link_name(key);
    const auto refuse = [&](std::string_view cause) {
      fail<FormatError>("{}: HDF5 cannot hold {:.200}: {}", printable(path_),
                        quote(child_name(name, key)), cause);
    };
    const bool has_tensor = contains_tensor(child);
    const bool has_place =
        !group.contains(link) && link.size() <= kLongestName && depth < limits::kNesting / 2;
    if (has_tensor && !has_place)
      refuse("its name is too long, lies too deep, or is that of another value too");
    place += 1 + link.size();
    const std::int64_t link_cost = Budget::kNodeCost + static_cast<std::int64_t>(place);
    if (has_tensor) tensor_cost_ += link_cost;
    if (const auto* tensor = child.get_if<StoredTensor>()) {
      if (tensor->shape().size() > Skeleton::kMaxDimensions) refuse("it has over 32 dimensions");
      // Some dtypes are told by an attribute.
      if (is_tagged(tensor->dtype())) tensor_cost_ += 2 * Budget::kNodeCost;
      group[link] = child;
    } else if (has_tensor || (has_place && child.is<Dict>() && affords(link_cost))) {
      group[link] = make(child, child_name(name, key), place, depth + 1);
    } else if (shows_attribute(link, child)) {
      group.attributes()[link] = child;
    }
  }

  bool shows_attribute(const Value& name, const Value& value) {
    return suits_attribute(value) && suits_attribute_name(name) &&
           affords(Budget::kNodeCost + std::ssize(name.as<std::string>()) + cost_of(value));
  }

  bool affords(std::int64_t cost) {
    if (cost > plain_left_) return false;
    plain_left_ -= cost;
    return true;
  }

  const std::string& path_;
  std::int64_t plain_left_ = kPlainAllowance;
  std::int64_t tensor_cost_ = 0;
};

// Takes the annex out of a root group that has just been read.
std::optional<std::string> take_annex(Dict& root, const File& file) {
  const std::string key(kAnnexName);
  if (std::as_const(root).attributes().contains(key)) {
    Value annex = root.attributes().pop(key);
    if (auto* bytes = annex.get_if<Bytes>()) return std::move(bytes->data);
    if (auto* text = annex.get_if<std::string>()) return std::move(*text);
    return std::nullopt;
  }
  const Value* group = root.find(key);
  const Value* dataset = group != nullptr && group->is<Dict>() && group->as<Dict>().size() == 1
                             ? group->as<Dict>().find(kAnnexDataset)
                             : nullptr;
  if (dataset == nullptr || !is_tensor(*dataset)) return std::nullopt;
  root.erase(key);
  return locate_in_hdf5(file, key, kAnnexDataset).read(file);
}

}  // namespace

VisibleTree visible_tree(const Value& root, const std::string& path) {
  GroupMaker maker(path);
  Dict group = is_tensor(root) ? maker.make(Dict{{std::string(kBareTensorName), root}}, "", 0, 0)
                               : maker.make(root, "", 0, 0);
  return {std::move(group), maker.cost()};
}

std::uint32_t outline_with_attributes(const Value& visible) {
  std::uint32_t outline = outline_of(visible);
  // A sum of distinct items, since the file keeps no order, and tied names share their attributes.
  std::set<std::uint32_t> sums;
  walk(visible, [&](const std::string& name, const Value& node) {
    if (!node.is<Dict>()) return false;
    sums.insert(crc32_of(bytes_of(name)));
    for (const auto& [key, value] : node.as<Dict>().attributes()) {
      if (is_dtype_tag(key)) continue;
      BinaryWriter out;
      encode_tree(key.is<Tuple>() ? Tuple{key.as<Tuple>()[1], value} : Tuple{name, key, value}, {},
                  out);
      sums.insert(crc32_of(bytes_of(out.bytes())));
    }
    return true;
  });
  for (const std::uint32_t sum : sums) outline += sum;
  return outline;
}

void restore_hidden_tree(Catalog& catalog, const File& file) {
  auto* root = catalog.root.get_if<Dict>();
  if (const auto annex = root != nullptr ? take_annex(*root, file) : std::nullopt)
    restore_from_annex(catalog, *annex, outline_with_attributes(catalog.root), file.path());
}

}  // namespace shardwright::hdf5
