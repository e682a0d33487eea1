#include "runtime/save/save.h"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "runtime/group/outcome.h"
#include "runtime/match/mismatch.h"
#include "runtime/save/rank_state.h"
#include "runtime/save/union.h"
#include "runtime/save/write_job.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// A tensor of the union, as this rank has it.
struct SavedTensor {
  std::string name;
  EntryPtr note;
  /// Over this rank's memory, or the note itself if the rank has none.
  EntryPtr entry;
  std::vector<LocalShard> shards;
};

// Puts this rank's memory into the union's tree, and lists its tensors in an order all ranks share.
class Attacher {
 public:
  explicit Attacher(WriteRequest& request) : request_(request) {}

  std::vector<SavedTensor> run(const Value& own) {
    attach("", request_.catalog.root, &own);
    return std::move(tensors_);
  }

 private:
  static const Value* child_of(const Value* node, const Value& key) {
    if (node == nullptr) return nullptr;
    if (const auto* dict = node->get_if<Dict>()) return dict->find(key);
    if (const auto* object = node->get_if<Object>()) return object->parts.find(key);
    const auto position = key.as<std::int64_t>();
    return node->is<List>() ? &node->as<List>()[position] : &node->as<Tuple>()[position];
  }

  void attach(const std::string& name, Value& node, const Value* own) {
    if (is_tensor(node)) {
      const EntryPtr note = entry_of(node);
      const auto known = positions_.emplace(note.get(), tensors_.size());
      if (known.second) {
        tensors_.push_back(own != nullptr
                               ? SavedTensor{name, note, entry_of(*own), local_shards_of(*own)}
                               : SavedTensor{name, note, note, {}});
        request_.shardings.emplace(tensors_.back().entry.get(), note_of(node).sharding);
      }
      node = StoredTensor(tensors_[known.first->second].entry);
      return;
    }
    for_each_child(node, [&](const Value& key, Value& child) {
      attach(join_name(name, key_name(key)), child, child_of(own, key));
    });
    if (auto* dict = node.get_if<Dict>(); dict != nullptr) {
      for (const DictItem& attribute : std::as_const(*dict).attributes()) {
        if (!contains_tensor(attribute.value)) continue;
        fail<UsageError>("cannot save {}: its attribute {} holds a tensor", quote(name),
                         repr(attribute.key));
      }
    }
  }

  WriteRequest& request_;
  std::vector<SavedTensor> tensors_;
  std::unordered_map<const Entry*, std::size_t> positions_;
};

std::string digest_replicas(Engine& engine, const std::vector<SavedTensor>& tensors) {
  std::vector<Slot> slots;
  std::vector<std::string> places;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!static_cast<const TensorNote&>(*tensors[i].note).has_replicas) continue;
    for (const LocalShard& shard : tensors[i].shards) {
      slots.push_back({make_memory_entry(shard.tensor), Box::whole(shard.box.shape)});
      BinaryWriter place;
      place.number(i);
      place.shape(shard.box.offset);
      place.shape(shard.box.shape);
      places.push_back(place.take());
    }
  }
  const std::vector<std::uint32_t> sums = engine.digests(slots);
  BinaryWriter out;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    out.text(places[i]);
    out.fixed(sums[i]);
  }
  return out.take();
}

// Returns the names of the buffers that differ, encoded.
std::string compare_replicas(const std::vector<std::string>& digests,
                             const std::vector<SavedTensor>& tensors) {
  std::unordered_map<std::string_view, std::pair<int, std::uint32_t>> first_seen;
  std::set<std::size_t> differing;
  std::set<int> ranks;
  for (int rank = 0; rank < std::ssize(digests); ++rank) {
    for (BinaryReader in(digests[rank]); !in.done();) {
      const std::string_view place = in.text();
      const auto sum = in.fixed<std::uint32_t>();
      const auto& first = first_seen.try_emplace(place, rank, sum).first->second;
      if (first.second == sum) continue;
      const std::size_t tensor = BinaryReader(place).number();
      differing.insert(tensor);
      if (tensors[tensor].note->role != Role::buffer) ranks.insert({first.first, rank});
    }
  }
  BinaryWriter buffers;
  std::vector<std::string> faulty;
  for (const std::size_t tensor : differing) {
    if (tensors[tensor].note->role == Role::buffer) {
      buffers.text(tensors[tensor].name);
    } else {
      faulty.push_back(tensors[tensor].name);
    }
  }
  if (faulty.empty()) return buffers.take();
  constexpr std::size_t kMostLines = 10;
  fail<MismatchError>(
      "cannot save: these tensors differ between {}, which hold them under one name:\n  {}\nMark "
      "state that belongs to one rank PerRank, and give each pipeline stage its own names",
      describe_ranks(std::vector<int>(ranks.begin(), ranks.end())),
      fmt::join(summarise_names(faulty, kMostLines), "\n  "));
}

}  // namespace

SaveReport save_state(FileSystem& files, const std::function<Dict()>& state,
                      const std::string& path, const SaveOptions& options) {
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  const std::unique_ptr<Engine> engine =
      start_engine(group, files, options.memory, options.threads, true);

  Value own;
  const std::string united = group.round(
      "collecting the state",
      [&] {
        own = flatten_state(state(), group.rank(), group.size());
        return encode_notes(own, group.rank());
      },
      [](std::vector<std::string>& messages) {
        std::vector<Value> states;
        for (const std::string& message : messages) states.push_back(decode_notes(message));
        return encode_notes(unite_states(states), 0);
      });

  WriteRequest request{path, {}, group.size()};
  std::vector<SavedTensor> tensors;
  const std::string buffers = group.round(
      "comparing replicas",
      [&] {
        request.catalog.root = decode_notes(united);
        tensors = Attacher(request).run(own);
        return digest_replicas(*engine, tensors);
      },
      [&](std::vector<std::string>& digests) { return compare_replicas(digests, tensors); });

  SaveReport report = write_checkpoint(files, *engine, request, options, Holders::rank_of_shard);
  for (BinaryReader in(buffers); !in.done();) report.differing_buffers.emplace_back(in.text());
  if (!report.differing_buffers.empty()) {
    report.warnings.push_back(
        fmt::format("buffers differ between ranks, and the lowest rank's were saved: {}",
                    fmt::join(summarise_names(report.differing_buffers, 3), "; ")));
  }
  report.seconds = stopwatch.seconds();
  return report;
}

SaveReport save(const Dict& state, const std::string& path, const SaveOptions& options) {
  return save_state(
      local_file_system(), [&] { return state; }, path, options);
}

SaveReport save(Stateful& source, const std::string& path, const SaveOptions& options) {
  return save_state(
      local_file_system(), [&] { return source.state_dict(); }, path, options);
}

}  // namespace shardwright
