#include "formats/hf/hf.h"

#include <simdjson.h>

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "formats/common/json/json.h"
#include "formats/common/publish/checkpoint_files.h"
#include "formats/common/recognize/recognize.h"
#include "formats/safetensors/safetensors.h"
#include "formats/store/urls.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"

namespace shardwright {
namespace hf {
namespace {

using safetensors::is_safetensors;
using safetensors::Located;
using safetensors::OpenedFile;
using safetensors::TensorRecord;

std::unique_ptr<File> open_listed(Store& files, const File& index, const std::string& name) {
  const std::string path = path_inside(parent_directory(index.path()), name, index.path());
  if (files.kind(path) == PathKind::missing) {
    fail<FormatError>("{}: lists the file {}, which is missing", printable(index.path()),
                      quote(name));
  }
  return files.open(path);
}

[[noreturn]] void fail_not_held(const File& index, const WeightPlace& listed) {
  fail<FormatError>("{}: lists tensor {} in {}, which does not hold it", printable(index.path()),
                    quote(listed.tensor), quote(listed.file));
}

[[noreturn]] void fail_not_listed(const File& index, const WeightPlace& held) {
  fail<FormatError>("{}: {} holds tensor {}, but the index does not list it there",
                    printable(index.path()), quote(held.file), quote(held.tensor));
}

OpenedFile open_listed_file(Store& files, const File& index, const std::string& name) {
  const auto file = open_listed(files, index, name);
  if (!is_safetensors(read_head(*file))) refuse_unknown_file(*file, "a safetensors file");
  return OpenedFile(*file);
}

Catalog open_safetensors_index(Store& files, const File& index,
                               std::span<const WeightPlace> places) {
  std::unordered_map<std::string_view, std::size_t> positions;
  for (const auto& place : places) positions.emplace(place.tensor, positions.size());

  Catalog catalog{.format = "hf"};
  std::unordered_map<std::string_view, OpenedFile> opened;
  std::vector<Located> tensors(places.size());
  for (const auto& place : places) {
    if (opened.contains(place.file)) continue;
    const OpenedFile& file =
        opened.emplace(place.file, open_listed_file(files, index, place.file)).first->second;
    catalog.metadata.insert(file.header.metadata.begin(), file.header.metadata.end());
    for (const TensorRecord& record : file.header.tensors) {
      const auto position = positions.find(record.name);
      if (position == positions.end() || places[position->second].file != place.file) {
        fail_not_listed(index, {record.name, place.file});
      }
      tensors[position->second] = {&file, &record};
    }
  }
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (tensors[i].record == nullptr) fail_not_held(index, places[i]);
  }
  fill_tree(catalog, tensors, index.path());
  return catalog;
}

Catalog open_torch_index(Store& files, const File& index, std::span<const WeightPlace> places) {
  Dict united;
  united.set_kind(Dict::Kind::ordered);
  std::unordered_map<std::string_view, Dict> unplaced;
  for (const auto& [name, file] : places) {
    const auto [rest, is_new] = unplaced.try_emplace(file);
    if (is_new) {
      Value root = open_torch_file(*open_listed(files, index, file)).root;
      if (!root.is<Dict>()) {
        fail<FormatError>("{}: {} holds a {}, not a state dict", printable(index.path()),
                          quote(file), root.type_name());
      }
      rest->second = std::move(root.as<Dict>());
      for (const DictItem& item : std::as_const(rest->second).attributes()) {
        united.attributes()[item.key] = item.value;
      }
    }
    if (!rest->second.contains(name)) fail_not_held(index, {name, file});
    united[name] = rest->second.pop(name);
  }
  for (const auto& place : places) {
    const Dict& rest = unplaced[place.file];
    if (!rest.empty()) fail_not_listed(index, {key_name(rest.begin()->key), place.file});
  }
  return {std::move(united), "hf"};
}

Recognized recognize_json(const File& /*file*/, std::string_view head) {
  const std::string_view text = skip_text_lead(head);
  const bool is_json = !text.empty() && (text[0] == '{' || is_json_filler(text));
  return is_json ? Recognized::maybe : Recognized::no;
}

std::vector<CheckpointFiles> find_checkpoints(const Directory& directory) {
  return {find_indexed(directory, kIndexName, ".safetensors"),
          find_indexed(directory, kPickledIndexName, ".bin")};
}

}  // namespace

std::vector<WeightPlace> read_weight_map(const File& index) {
  const auto refuse = [&](std::string_view cause) {
    fail<FormatError>("{}: this JSON is not a checkpoint's index: {}", printable(index.path()),
                      cause);
  };
  if (index.size() > safetensors::kMaxHeaderSize)
    refuse(fmt::format("it has over {} bytes", safetensors::kMaxHeaderSize));
  const std::string json = strict_json(index.read_string(0, index.size()));
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  if (const auto error = parser.parse(json).get(root)) {
    refuse(simdjson::error_message(error));
  }
  simdjson::dom::object map;
  if (root["weight_map"].get(map) != simdjson::SUCCESS) refuse("it has no \"weight_map\"");
  std::vector<WeightPlace> places;
  std::unordered_set<std::string_view> names(map.size());
  for (const simdjson::dom::key_value_pair item : map) {
    std::string_view file;
    if (item.value.get(file) != simdjson::SUCCESS) refuse(quote(item.key) + " has no file name");
    if (!names.insert(item.key).second) refuse(fmt::format("it has {} twice", quote(item.key)));
    places.push_back({std::string(item.key), std::string(file)});
  }
  return places;
}

Catalog open_index(Store& files, const File& index) {
  const std::vector<WeightPlace> places = read_weight_map(index);
  std::vector<std::string> paths;
  for (std::size_t i = 0; i < places.size() && is_url(index.path()); ++i) {
    if (i == 0 || places[i].file != places[i - 1].file)
      paths.push_back(path_inside(parent_directory(index.path()), places[i].file, index.path()));
  }
  files.read_ahead(paths, [](const File& file) {
    const std::string head = read_head(file);
    if (is_safetensors(head)) return (void)safetensors::read_header(file);
    if (is_torch_file(head)) open_torch_file(file);
  });
  if (!places.empty()) {
    const std::string head = read_head(*open_listed(files, index, places[0].file));
    if (!is_safetensors(head) && is_torch_file(head)) return open_torch_index(files, index, places);
  }
  return open_safetensors_index(files, index, places);
}

// Beside safetensors, the pickled files are copies, which open_model_folder() compares.
EntryPoint entry_point(std::string_view name) {
  if (name == kWeightsName || name.ends_with(".safetensors.index.json")) return EntryPoint::index;
  return name == kPickledWeightsName || name == kPickledIndexName ? EntryPoint::fallback
                                                                  : EntryPoint::no;
}

CheckpointFiles find_indexed(const Directory& directory, const std::string& name,
                             std::string_view extension) {
  FileCollector found(directory);
  found.add_index(name, [&](const File& index) {
    for (const WeightPlace& place : read_weight_map(index)) {
      if (place.file.ends_with(extension)) found.add(place.file);
    }
  });
  return found.take();
}

}  // namespace hf

std::vector<Format> hf_formats() {
  const auto open_file = [](const OpenContext& context, const File& index) {
    return std::optional(hf::open_index(context.files, index));
  };
  return {Format{.name = "hf",
                 .recognize = hf::recognize_json,
                 .open_file = open_file,
                 .entry_point = hf::entry_point,
                 .find_checkpoints = hf::find_checkpoints,
                 .make_writer = hf::make_folder_writer,
                 .expects_bare_names = true,
                 .is_model_folder = true,
                 .carries_model_config = true}};
}

}  // namespace shardwright
