#include "formats/hdf5/visible_tree.h"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/annex.h"
#include "formats/hdf5/skeleton.h"
#include "formats/pickle/literals.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright::hdf5 {
namespace {

constexpr std::size_t kLongestName = 4096;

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

Dict make_group(const Value& node, const std::string& name, int depth, const std::string& path) {
  Dict group;
  for_each_child(node, [&](const Value& key, const Value& child) {
    const std::string link = link_name(key);
    const auto refuse = [&](std::string_view cause) {
      fail<FormatError>("{}: HDF5 cannot hold {:.200}: {}", printable(path),
                        quote(child_name(name, key)), cause);
    };
    const bool has_tensor = contains_tensor(child);
    const bool has_place =
        !group.contains(link) && link.size() <= kLongestName && depth < limits::kNesting / 2;
    if (has_tensor && !has_place)
      refuse("its name is too long, lies too deep, or is that of another value too");
    if (const auto* tensor = child.get_if<StoredTensor>()) {
      if (tensor->shape().size() > Skeleton::kMaxDimensions) refuse("it has over 32 dimensions");
      group[link] = child;
    } else if (has_place && (has_tensor || child.is<Dict>())) {
      group[link] = make_group(child, child_name(name, key), depth + 1, path);
    } else if (suits_attribute(child) && suits_attribute_name(link)) {
      group.attributes()[link] = child;
    }
  });
  if (!node.is<Dict>()) return group;
  for (const auto& [key, value] : node.as<Dict>().attributes()) {
    const auto* pair = key.get_if<Tuple>();
    const Value* dataset = pair != nullptr && pair->size() == 2 ? group.find((*pair)[0]) : nullptr;
    const bool is_datasets = dataset != nullptr && is_tensor(*dataset) && !is_dtype_tag(key);
    if (suits_attribute(value) && suits_attribute_name(is_datasets ? (*pair)[1] : key))
      group.attributes()[key] = value;
  }
  return group;
}

}  // namespace

Dict visible_tree(const Value& root, const std::string& path) {
  return make_group(is_tensor(root) ? Dict{{std::string(kBareTensorName), root}} : root, "", 0,
                    path);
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

void restore_hidden_tree(Catalog& catalog, const std::string& path) {
  auto* root = catalog.root.get_if<Dict>();
  const std::string key(kAnnexName);
  if (root == nullptr || !std::as_const(*root).attributes().contains(key)) return;
  const Value annex = root->attributes().pop(key);
  if (!annex.is<Bytes>() && !annex.is<std::string>()) return;
  restore_from_annex(catalog, annex.is<Bytes>() ? annex.as<Bytes>().data : annex.as<std::string>(),
                     outline_with_attributes(catalog.root), path);
}

}  // namespace shardwright::hdf5
