#include "formats/dcp/metadata_writer.h"

#include <algorithm>
#include <charconv>
#include <unordered_set>

#include "formats/common/annex/annex.h"
#include "formats/common/pickle/literals.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/dcp/metadata.h"
#include "formats/torch/archive_writer.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/tree.h"

namespace shardwright::dcp {
namespace {

using pickle::Opcode;
using pickle::Pickler;

constexpr std::string_view kModule = "torch.distributed.checkpoint.metadata";

// PyTorch's planner enters every Mapping, such as the Counter in MultiStepLR's state.
const Value* items_of_counter(const Value& node) {
  const auto* object = node.get_if<Object>();
  if (object == nullptr || object->module != "collections" || object->name != "Counter")
    return nullptr;
  const Value* args = object->parts.size() == 1 ? object->parts.find("args") : nullptr;
  const auto* tuple = args != nullptr ? args->get_if<Tuple>() : nullptr;
  return tuple != nullptr && tuple->size() == 1 && (*tuple)[0].is<Dict>() ? tuple->data() : nullptr;
}

bool is_entered(const Value& node) {
  if (const auto* list = node.get_if<List>()) {
    if (std::any_of(list->begin(), list->end(), is_entered)) return true;
  }
  return node.is<Dict>() || items_of_counter(node) != nullptr ||
         (!is_tensor(node) && contains_tensor(node));
}

void add_children(const FlatItem& parent, std::vector<FlatItem>& items) {
  const bool is_sequence =
      !parent.path.empty() && (parent.value->is<List>() || parent.value->is<Tuple>());
  const Value* counts = items_of_counter(*parent.value);
  for_each_child(
      counts != nullptr ? *counts : *parent.value, [&](const Value& key, const Value& value) {
        FlatItem child{parent.path.empty() ? key_name(key) : parent.key + "." + key_name(key),
                       parent.path, &value};
        child.path.push_back(is_sequence ? key : Value(key_name(key)));
        is_entered(value) ? add_children(child, items) : items.push_back(std::move(child));
      });
}

void write_description(Pickler& out, const FlatItem& item) {
  const auto* tensor = item.value->get_if<StoredTensor>();
  if (tensor == nullptr) {
    out.global(kModule, "BytesStorageMetadata");
    out.op(Opcode::empty_tuple);
    return out.op(Opcode::newobj);
  }
  out.instance(kModule, "TensorStorageMetadata", [&] {
    out.text("properties");
    torch_save::write_tensor_properties(out, kModule, "_MEM_FORMAT_ENCODING", tensor->dtype());
    out.text("size");
    torch_save::write_size(out, tensor->shape());
    out.text("chunks");
    out.list([&] {
      for (const FlatItem::Place& place : item.places) {
        out.instance(kModule, "ChunkStorageMetadata", [&] {
          out.text("offsets");
          torch_save::write_size(out, place.box.offset);
          out.text("sizes");
          torch_save::write_size(out, place.box.shape);
        });
      }
    });
  });
}

void write_places(Pickler& out, const FlatItem& item, std::uint64_t generation) {
  for (const FlatItem::Place& place : item.places) {
    out.instance(kModule, "MetadataIndex", [&] {
      out.text("fqn");
      out.text(item.key);
      out.text("index");
      out.op(Opcode::none);
      if (!is_tensor(*item.value)) return;
      out.text("offset");
      torch_save::write_size(out, place.box.offset);
    });
    out.instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", [&] {
      out.text("relative_path");
      out.text(data_file_name(place.shard, generation));
      out.text("offset");
      out.integer(place.offset);
      out.text("length");
      out.integer(place.size);
    });
  }
}

}  // namespace

std::vector<FlatItem> flatten(const Value& root, const std::string& path) {
  std::vector<FlatItem> items;
  if (is_tensor(root))
    items.push_back({std::string(kBareTensorName), {std::string(kBareTensorName)}, &root});
  add_children({"", {}, &root}, items);
  std::unordered_set<std::string_view> keys;
  for (const FlatItem& item : items) {
    if (item.key.size() > kLongestKey || !pickle::is_utf8(item.key)) {
      fail<FormatError>(
          "{}: DCP cannot hold the name {:.200}: it is over {} bytes long or not UTF-8",
          printable(path), quote(item.key), kLongestKey);
    }
    if (item.path.size() >= limits::kNesting) {
      fail<FormatError>("{}: the state is nested over {} levels deep", printable(path),
                        limits::kNesting - 1);
    }
    if (keys.insert(item.key).second) continue;
    fail<FormatError>("{}: two values have the name {}, and DCP would lose one", printable(path),
                      quote(item.key));
  }
  return items;
}

std::string data_file_name(std::size_t shard, std::uint64_t generation) {
  return fmt::format("__{}_{}.distcp", shard, generation);
}

std::uint64_t next_generation(const std::vector<std::string>& names) {
  std::uint64_t next = 0;
  for (const std::string& name : names) {
    if (without_numbers(name) != "__*_*.distcp") continue;
    std::uint64_t generation = 0;
    std::from_chars(&name[name.rfind('_') + 1], &name[name.size()], generation);
    next = std::max(next, generation + 1);
  }
  return next;
}

ByteChain encode_metadata(const std::vector<FlatItem>& items, const ByteChain& annex,
                          std::uint64_t generation) {
  Pickler out;
  const auto write_dict = [&](std::string_view name,
                              const std::function<void(const FlatItem&)>& write_item) {
    out.text(name);
    out.dict([&] { std::for_each(items.begin(), items.end(), write_item); });
  };
  out.instance(kModule, "Metadata", [&] {
    write_dict("state_dict_metadata", [&](const FlatItem& item) {
      out.text(item.key);
      write_description(out, item);
    });
    write_dict("planner_data", [&](const FlatItem& item) {
      out.text(item.key);
      out.tree(item.path, {});
    });
    write_dict("storage_data", [&](const FlatItem& item) { write_places(out, item, generation); });
    out.text("storage_meta");
    out.op(Opcode::none);
    out.text("version");
    out.text("1.0.0");
    if (annex.empty()) return;
    // Here and not in a file of its own, which PyTorch would leave behind when it saves over this.
    out.text(kAnnexName);
    out.bytes(annex);
  });
  return out.finish();
}

}  // namespace shardwright::dcp
