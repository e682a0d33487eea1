// One torch.save file for each rank, holding ShardedTensors as FSDP's SHARDED_STATE_DICT does.
#include <algorithm>

#include "formats/common/annex/annex.h"
#include "formats/common/publish/directory_writer.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/ranks/unite.h"
#include "formats/torch/archive_writer.h"
#include "formats/torch/torch_set.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace torch_save {
namespace {

using pickle::Opcode;
using pickle::Pickler;

constexpr std::string_view kApi = "torch.distributed._shard.sharded_tensor.api";
constexpr std::string_view kMetadata = "torch.distributed._shard.sharded_tensor.metadata";

void write_cpu(Pickler& out) {
  out.once("cpu", [&] { out.call("torch", "device", [&] { out.text("cpu"); }); });
}

// Classes with slots take (None, dict) as their state.
void write_slotted(Pickler& out, std::string_view module, std::string_view name,
                   const Pickler::Write& fields) {
  out.global(module, name);
  out.op(Opcode::empty_tuple);
  out.op(Opcode::newobj);
  out.op(Opcode::none);
  out.dict(fields);
  out.op(Opcode::tuple2);
  out.op(Opcode::build);
}

void write_placement(Pickler& out, int rank) {
  out.once("rank " + std::to_string(rank), [&] {
    out.instance("torch.distributed.remote_device", "_remote_device", [&] {
      out.text("_worker_name");
      out.op(Opcode::none);
      out.text("_rank");
      out.integer(rank);
      out.text("_device");
      write_cpu(out);
    });
  });
}

void write_shard_metadata(Pickler& out, const RankBox& shard) {
  write_slotted(out, "torch.distributed._shard.metadata", "ShardMetadata", [&] {
    out.text("shard_offsets");
    out.integers(shard.box.offset, Opcode::list);
    out.text("shard_sizes");
    out.integers(shard.box.shape, Opcode::list);
    out.text("placement");
    write_placement(out, shard.rank);
  });
}

class ShardedTensorWriter {
 public:
  ShardedTensorWriter(Archive& archive, const EntryPtr& entry, const Sharding& sharding, int rank,
                      int ranks)
      : archive_(archive),
        out_(archive.pickler()),
        entry_(entry),
        sharding_(sharding),
        shards_(sharding.overlapping(entry->shape, Box::whole(entry->shape))),
        rank_(rank),
        ranks_(ranks) {}

  void write() {
    out_.call("torch._tensor", "_rebuild_from_type_v2", [&] {
      out_.global("torch._utils", "_rebuild_wrapper_subclass");
      out_.global(kApi, "ShardedTensor");
      out_.tuple([&] {
        out_.global(kApi, "ShardedTensor");
        write_dtype(out_, entry_->dtype);
        out_.integers(entry_->shape);
        out_.integers(row_major_strides(entry_->shape));
        out_.integer(0);
        write_strided_layout(out_);
        write_cpu(out_);
        out_.boolean(false);
      });
      out_.tuple([&] {
        write_local_shards();
        write_metadata();
        write_process_group();
        write_sharding_spec();
        out_.boolean(false);
      });
    });
  }

 private:
  void write_local_shards() {
    out_.list([&] {
      for (const RankBox& shard : shards_) {
        if (shard.rank != rank_) continue;
        write_slotted(out_, "torch.distributed._shard.sharded_tensor.shard", "Shard", [&] {
          out_.text("tensor");
          archive_.add_tensor({entry_, shard.box}, Role::plain);
          out_.text("metadata");
          write_shard_metadata(out_, shard);
        });
      }
    });
  }

  void write_all_shards() {
    out_.list([&] {
      for (const RankBox& shard : shards_) write_shard_metadata(out_, shard);
    });
  }

  void write_metadata() {
    out_.instance(kMetadata, "ShardedTensorMetadata", [&] {
      out_.text("shards_metadata");
      write_all_shards();
      out_.text("size");
      write_size(out_, entry_->shape);
      out_.text("tensor_properties");
      write_tensor_properties(out_, kMetadata, "MEM_FORMAT_ENCODING", entry_->dtype);
    });
  }

  void write_process_group() {
    out_.once("group", [&] {
      out_.call("builtins", "getattr", [&] {
        out_.global(kApi, "ShardedTensor");
        out_.text("ProcessGroupState");
      });
      out_.op(Opcode::empty_tuple);
      out_.op(Opcode::newobj);
      out_.dict([&] {
        for (const auto& [name, number] : {std::pair("local_rank", rank_),
                                           {"global_rank", rank_},
                                           {"local_world_size", ranks_},
                                           {"global_world_size", ranks_}}) {
          out_.text(name);
          out_.integer(number);
        }
      });
      out_.op(Opcode::build);
    });
  }

  void write_sharding_spec() {
    const bool is_chunked = sharding_.is_regular() && sharding_.placements().size() == 1 &&
                            std::holds_alternative<Shard>(sharding_.placements()[0]);
    if (!is_chunked) {
      return out_.instance("torch.distributed._shard.sharding_spec.api", "EnumerableShardingSpec",
                           [&] {
                             out_.text("shards");
                             write_all_shards();
                           });
    }
    out_.instance("torch.distributed._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec",
                  [&] {
                    out_.text("dim");
                    out_.integer(std::get<Shard>(sharding_.placements()[0]).dim);
                    out_.text("placements");
                    out_.list([&] {
                      for (const int rank : sharding_.mesh().ranks()) write_placement(out_, rank);
                    });
                  });
  }

  Archive& archive_;
  Pickler& out_;
  const EntryPtr& entry_;
  const Sharding& sharding_;
  std::vector<RankBox> shards_;
  int rank_;
  int ranks_;
};

class ShardedWriter final : public DirectoryWriter {
 public:
  ShardedWriter(const WriteRequest& request, const Formats& formats)
      : DirectoryWriter(request, formats) {
    Pickler values;
    values.tree(request.catalog.root, [&](const EntryPtr&) { values.op(Opcode::none); });
    notes = warnings_about(values.foreign_names());
  }

  bool is_sharded() const override { return true; }
  std::size_t file_count() const override { return request.shards; }

  FileLayout file(std::size_t shard) const override {
    Archive archive;
    Value root = request.catalog.root;
    std::unordered_set<const Entry*> own;
    // Of PerRank state, each file has only its own rank's value.
    walk(root, [&](const std::string&, Value& node) {
      if (!is_of_every_rank(node, request.shards)) return true;
      node = node.as<Dict>().pop(shard);
      // An entry of its own, in case the tensor is tied to one that all ranks have.
      walk(node, [&](const std::string&, Value& part) {
        if (const auto* tensor = part.get_if<StoredTensor>()) {
          part = StoredTensor(make_untied_entry(tensor->entry()));
          own.insert(part.as<StoredTensor>().entry().get());
        }
        return true;
      });
      return false;
    });
    archive.pickler().tree(root, [&](const EntryPtr& entry) {
      if (own.contains(entry.get()) || is_plain(*entry))
        return archive.add_tensor({entry, Box::whole(entry->shape)}, entry->role);
      ShardedTensorWriter(archive, entry, request.shardings.at(entry.get()),
                          static_cast<int>(shard), request.shards)
          .write();
    });
    FileLayout layout{.path = path_of(file_name(shard, {}))};
    archive.lay_out(
        layout, shard == 0
                    ? encode_annex(request.catalog, outline_of(request.catalog.root), request.path)
                    : ByteChain(std::string(kAnnexOfLaterRanks)));
    return layout;
  }

 private:
  bool is_plain(const Entry& entry) const {
    return numel(entry.shape) == 0 || request.replicated.contains(&entry);
  }
  std::string file_name(std::size_t shard, const std::string& /*receipt*/) const override {
    return rank_file_name(shard);
  }
  std::string index_name() const override { return rank_file_name(0); }
  // The new files need their names, so any files that have those are replaced.
  CheckpointFiles find_own(const Directory& destination) const override {
    return find_rank_checkpoint(destination, request.shards);
  }
  // With no index, these files are the last thing that a reader looks for. So any other checkpoint
  // beside them would be read in their place.
  void examine(Store& /*files*/, const std::vector<std::string>& staying) override {
    refuse_beside(formats.checkpoint_names(staying));
    for (const Format& format : formats) {
      if (format.rank_files != nullptr) refuse_beside(format.rank_files(staying));
    }
    for (const SavedStep& step : steps_among(staying)) refuse_beside({step.name});
  }
};

}  // namespace
}  // namespace torch_save

std::unique_ptr<Writer> make_torch_sharded_writer(const WriteRequest& request,
                                                  const Formats& formats) {
  return std::make_unique<torch_save::ShardedWriter>(request, formats);
}

}  // namespace shardwright
