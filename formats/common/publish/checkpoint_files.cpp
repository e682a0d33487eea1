#include "formats/common/publish/checkpoint_files.h"

#include <algorithm>
#include <set>

#include "formats/common/pickle/machine.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/rank_part.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/dcp.h"
#include "formats/dcp/metadata.h"
#include "formats/native/listing.h"
#include "formats/native/tables.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_set.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Collects the files of one checkpoint.
class FileCollector {
 public:
  FileCollector(Store& files, const std::string& directory, const std::vector<std::string>& names)
      : files_(files), directory_(directory), names_(names) {}

  bool has(const std::string& name) const { return std::ranges::binary_search(names_, name); }
  std::unique_ptr<File> open(const std::string& name) const {
    return files_.open(path_inside(directory_, name, directory_));
  }

  /// Adds a file, if the directory has it.
  void add(const std::string& name) {
    if (has(name) && added_.insert(name).second) found_.names.push_back(name);
  }
  /// Adds an index, if the directory has it, and has `read` add what that lists.
  void add_index(const std::string& name, const std::function<void(const File&)>& read) try {
    if (!has(name)) return;
    add(name);
    if (files_.kind(path_inside(directory_, name, directory_)) == PathKind::missing) {
      found_.is_damaged = true;  // A link that leads nowhere.
    } else {
      read(*open(name));
    }
  } catch (const FormatError&) {
    found_.is_damaged = true;
  }

  CheckpointFiles take(std::string_view format) {
    if (!found_.names.empty()) found_.format = format;
    return std::move(found_);
  }

 private:
  Store& files_;
  const std::string& directory_;
  const std::vector<std::string>& names_;
  std::set<std::string> added_;
  CheckpointFiles found_;
};

bool is_megatron_description(const File& file) {
  const std::string head = read_head(file);
  return head.find("\"sharded_backend\"") != std::string::npos;
}

CheckpointFiles dcp_checkpoint(Store& files, const std::string& directory,
                               const std::vector<std::string>& names) {
  FileCollector found(files, directory, names);
  for (const std::string& name : names) {
    const bool is_of_rank = without_numbers(name) == "__*.metadata";
    if (name != ".metadata" && !is_of_rank) continue;
    found.add_index(name, [&](const File& index) {
      pickle::require_size(index.size());
      const std::string bytes = index.read_string(0, index.size());
      const pickle::Graph graph = pickle::parse(bytes);
      for (const auto& file : dcp::parse_metadata(graph, "", index.path(), is_of_rank).files) {
        if (is_dcp_rank_file(file->path)) found.add(file->path);
      }
      if (found.has("metadata.json") && is_megatron_description(*found.open("metadata.json"))) {
        found.add("metadata.json");
        found.add("common.pt");
      }
    });
  }
  return found.take("dcp");
}

void add_weight_map(FileCollector& found, const std::string& name, std::string_view extension) {
  found.add_index(name, [&](const File& index) {
    for (const safetensors::WeightPlace& place : safetensors::read_weight_map(index)) {
      if (place.file.ends_with(extension)) found.add(place.file);
    }
  });
}

// The set has at least `least` files, since a write of that many needs their names.
CheckpointFiles rank_checkpoint(Store& files, const std::string& directory,
                                const std::vector<std::string>& names, std::int64_t least) {
  FileCollector found(files, directory, names);
  // Rank 0's ShardedTensors tell how many ranks there were. Our own files say that they belong.
  const auto belongs = [&](std::int64_t rank) {
    const auto file = found.open(rank_file_name(rank));
    if (!is_torch_file(read_head(*file))) return false;
    std::string annex;
    const Catalog catalog = open_torch_file(*file, &annex);
    if (rank > 0) return annex == kAnnexOfLaterRanks;
    for (const RankPart* part : rank_parts(catalog.root))
      least = std::max(least, std::min(part->least_ranks, std::ssize(names) + 1));
    return least > 0 || !annex.empty();
  };
  bool is_set = least > 0;
  found.add_index(rank_file_name(0), [&](const File&) {
    for (std::int64_t rank = 0; rank < least; ++rank) found.add(rank_file_name(rank));
    if (is_set && !found.has(rank_file_name(least))) return;
    is_set = belongs(0) || is_set;
    for (std::int64_t rank = 1;
         rank < least || (is_set && found.has(rank_file_name(rank)) && belongs(rank)); ++rank)
      found.add(rank_file_name(rank));
  });
  return is_set ? found.take("torch-sharded") : CheckpointFiles();
}

// A checkpoint without an index is known only from having been opened as the source.
CheckpointFiles converted_checkpoint(const std::vector<std::string>& names) {
  const std::vector<std::string> whole = checkpoint_names(names);
  if (whole == std::vector<std::string>{"model.safetensors"}) return {"hf", whole};
  if (whole == std::vector<std::string>{"pytorch_model.bin"}) return {"bin", whole};
  if (!whole.empty()) return {};
  std::vector<std::string> set;
  std::ranges::copy_if(names, std::back_inserter(set), is_rank_safetensors_name);
  if (set.empty()) set = torch_rank_names(names);
  const bool is_one_set = !set.empty() && std::ranges::all_of(set, [&](const std::string& name) {
    return without_numbers(name) == without_numbers(set[0]);
  });
  return is_one_set ? CheckpointFiles{"torch-sharded", set} : CheckpointFiles();
}

CheckpointFiles checkpoint_of_format(Store& files, const WriteRequest& request,
                                     std::string_view format,
                                     const std::vector<std::string>& names) {
  if (format == "dcp") return dcp_checkpoint(files, request.path, names);
  if (format == "torch-sharded") return rank_checkpoint(files, request.path, names, request.shards);
  FileCollector found(files, request.path, names);
  add_weight_map(found, "model.safetensors.index.json", ".safetensors");
  found.add("model.safetensors");
  return found.take("hf");
}

}  // namespace

std::string rank_file_name(std::size_t rank) { return fmt::format("rank_{}.pt", rank); }

CheckpointFiles native_checkpoint(Store& files, const std::string& directory,
                                  const std::vector<std::string>& names) {
  FileCollector found(files, directory, names);
  found.add_index(native::kIndexName, [&](const File& index) {
    for (const std::string& name : native::listed_data_files(index)) found.add(name);
  });
  return found.take("hdf5");
}

std::vector<CheckpointFiles> indexed_checkpoints(Store& files, const std::string& directory,
                                                 const std::vector<std::string>& names) {
  FileCollector safe(files, directory, names);
  add_weight_map(safe, "model.safetensors.index.json", ".safetensors");
  FileCollector pickled(files, directory, names);
  add_weight_map(pickled, "pytorch_model.bin.index.json", ".bin");
  std::vector<CheckpointFiles> all;
  all.push_back(safe.take("hf"));
  all.push_back(pickled.take("bin"));
  all.push_back(native_checkpoint(files, directory, names));
  all.push_back(dcp_checkpoint(files, directory, names));
  all.push_back(rank_checkpoint(files, directory, names, 0));
  std::erase_if(all, [](const CheckpointFiles& found) { return found.names.empty(); });
  return all;
}

CheckpointFiles replaced_checkpoint(Store& files, const WriteRequest& request,
                                    std::string_view format,
                                    const std::vector<std::string>& names) {
  const bool is_source = is_same_file(request.source, request.path);
  CheckpointFiles old = checkpoint_of_format(files, request, format, names);
  if (old.names.empty()) {
    std::vector<CheckpointFiles> others = indexed_checkpoints(files, request.path, names);
    if (is_source) old = converted_checkpoint(names);
    if (old.names.empty() && others.size() == 1 && !others[0].is_damaged)
      old = std::move(others[0]);
  }
  // It was read as part of the source, and so is in the new checkpoint.
  if (is_source && old.format == "dcp" && std::ranges::binary_search(names, "common.pt") &&
      std::ranges::count(old.names, "common.pt") == 0)
    old.names.emplace_back("common.pt");
  return old;
}

}  // namespace shardwright
