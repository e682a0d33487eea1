#include <algorithm>
#include <map>

#include "formats/common/recognize/recognize.h"
#include "formats/hdf5/dataset.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/hdf5/visible_tree.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/tree.h"

namespace shardwright {
namespace hdf5 {
namespace {

// Leaves room in the state tree for attributes with many dimensions.
constexpr int kMaxDepth = limits::kNesting / 2;

struct Link {
  std::string name;
  H5L_type_t type;
  std::int64_t creation_order;
};

class TreeReader {
 public:
  explicit TreeReader(const File& file)
      : file_(file), opened_(file), values_(opened_, file), datasets_(opened_, file, values_) {}

  Value read() {
    Value root;
    read_object(session().own(H5Oopen(opened_.file, "/", opened_.link_access)), "", 0, root);
    return root;
  }

 private:
  // An object that was met before. Its value stays where it is while the tree grows.
  struct Seen {
    const Value* value = nullptr;
    int depth = 0;
    int height = -1;  // Levels of groups below it; -1 while it is being read.
    std::int64_t cost = 0;
    Dict attributes;  // Of a dataset.
  };

  const Session& session() const { return opened_.session; }

  std::string identity_of(hid_t object) const {
#if H5_VERSION_GE(1, 12, 0)
    H5O_info2_t info;
    session().check(H5Oget_info3(object, &info, H5O_INFO_BASIC));
    return {reinterpret_cast<const char*>(&info.token), sizeof info.token};
#else
    H5O_info_t info;
    session().check(H5Oget_info2(object, &info, H5O_INFO_BASIC));
    return std::to_string(info.addr);
#endif
  }

  // In h5py's order: by creation where the file tracks that, else by name.
  std::vector<Link> links_of(hid_t group) const {
    std::vector<Link> links;
    const auto collect = [](hid_t, const char* name, const H5L_info_t* info, void* list) -> herr_t {
      static_cast<std::vector<Link>*>(list)->push_back(
          {name, info->type, info->corder_valid ? info->corder : 0});
      return 0;
    };
    session().check(H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &links));
    std::sort(links.begin(), links.end(), [](const Link& a, const Link& b) {
      return std::tie(a.creation_order, a.name) < std::tie(b.creation_order, b.name);
    });
    return links;
  }

  void check_depth(int depth) const {
    if (depth > kMaxDepth) {
      fail<FormatError>("{}: its groups are nested over {} levels deep", printable(file_.path()),
                        kMaxDepth);
    }
  }

  // Returns the group's height.
  int read_group(hid_t group, const std::string& path, int depth, Dict& dict) {
    if (Dict own = values_.read_attributes(group); !own.empty()) {
      dict.attributes() = std::move(own);
    }
    int height = 0;
    for (const Link& link : links_of(group)) {
      const std::string name = path + "/" + link.name;
      values_.budget.spend(1, Budget::kNodeCost + std::ssize(name));
      if (dict.contains(link.name)) {
        fail<FormatError>("{}: corrupt: it has {} twice", printable(file_.path()), quote(name));
      }
      Value& child = dict[link.name];
      const hid_t id = H5Oopen(group, link.name.c_str(), opened_.link_access);
      if (id < 0 && link.type != H5L_TYPE_HARD) {
        child = datasets_.defective(name, link.type == H5L_TYPE_SOFT
                                              ? "is a link that leads to nothing in this file"
                                              : "is a link to another file, which is not followed");
        continue;
      }
      const Seen& seen = read_object(session().own(id), name, depth + 1, child);
      height = std::max(height, seen.height + 1);
      for (const DictItem& attribute : seen.attributes) {
        dict.attributes()[Tuple{link.name, attribute.key}] = attribute.value;
      }
    }
    return height;
  }

  const Seen& read_object(hid_t object, const std::string& path, int depth, Value& out) {
    check_depth(depth);
    Seen& seen = seen_[identity_of(object)];
    if (seen.value != nullptr && seen.height < 0) {
      out = Object{.kind = Object::Kind::cycle, .parts = {{"up", depth - seen.depth}}};
      return seen;
    }
    if (seen.value != nullptr) {
      check_depth(depth + seen.height);
      values_.budget.spend(1, seen.cost);
      out = *seen.value;
      return seen;
    }
    seen.value = &out;
    seen.depth = depth;
    const std::int64_t spent_before = values_.budget.spent();
    int height = 0;
    const H5I_type_t kind = H5Iget_type(object);
    if (kind == H5I_GROUP) {
      out = Dict();
      height = read_group(object, path, depth, out.as<Dict>());
    } else if (kind == H5I_DATASET) {
      seen.attributes = values_.read_attributes(object);
      out = datasets_.read(object, path, seen.attributes);
    } else {
      out = Object{.module = "hdf5", .name = "datatype"};
    }
    seen.height = height;
    seen.cost = values_.budget.spent() - spent_before;
    return seen;
  }

  const File& file_;
  OpenFile opened_;
  ValueReader values_;
  DatasetReader datasets_;
  std::map<std::string, Seen> seen_;
};

std::vector<std::string> unread_attributes(const Value& root) {
  std::vector<std::string> names;
  walk(root, [&](const std::string& name, const Value& node) {
    if (!node.is<Dict>()) return false;
    for (const auto& [key, value] : node.as<Dict>().attributes()) {
      if (!value.is<Object>()) continue;
      const auto* pair = key.get_if<Tuple>();
      names.push_back(join_name(name, pair != nullptr
                                          ? join_name(key_name((*pair)[0]), key_name((*pair)[1]))
                                          : key_name(key)));
    }
    return true;
  });
  return names;
}

}  // namespace
}  // namespace hdf5

Catalog open_plain_hdf5(const File& file) {
  Catalog catalog{.root = hdf5::TreeReader(file).read(), .format = "h5"};
  if (const auto unread = hdf5::unread_attributes(catalog.root); !unread.empty()) {
    catalog.losses.push_back(fmt::format(
        "only a placeholder stands for each of these attributes, whose types are not read: {}",
        list_briefly(unread)));
  }
  hdf5::restore_hidden_tree(catalog, file);
  return catalog;
}

}  // namespace shardwright
