#include "runtime/checkpointer/local/local_read.h"

#include <fmt/ranges.h>

#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "runtime/engine/sound_copies.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::size_t kMostTold = 4;

struct SharedIndex {
  /// Empty if no host has a sound one.
  std::string tables;
  std::vector<std::string> faults;
  bool may_pass = false;

  static void merge(SharedIndex& all, SharedIndex&& later) {
    if (all.tables.empty()) all.tables = std::move(later.tables);
    std::ranges::move(later.faults, std::back_inserter(all.faults));
    all.may_pass = all.may_pass || later.may_pass;
  }
};

SharedIndex read_own_index(Store& files, const std::string& path, const std::string& host) try {
  if (files.kind(path) == PathKind::missing) return {};
  std::optional<std::string> tables = read_native_tables(*files.open(path));
  if (!tables) fail<FormatError>("{}: corrupt: it has no tables", printable(path));
  return {native::shorten_tables(*std::move(tables), path)};
} catch (const Error& error) {
  return {"",
          {fmt::format("on {}, {}", printable(host), error.what())},
          dynamic_cast<const IoError*>(&error) != nullptr};
}

// Rank 0's, or failing that any other host's.
SharedIndex share_index(Communicator& group, Store& files, const std::string& path) {
  constexpr std::string_view kPhase = "reading the index";
  const bool helps = leads_host(group) && group.rank() != 0;
  const auto read = [&] { return read_own_index(files, path, group.host()); };
  SharedIndex index = group.on_root(kPhase, read);
  if (index.tables.empty()) {
    const auto help = [&] { return helps ? read() : SharedIndex(); };
    SharedIndex::merge(index, group.reduce(kPhase, help, SharedIndex::merge));
  }
  return index;
}

[[noreturn]] void fail_lost(const std::string& loss, std::span<const std::string> faults,
                            bool may_pass) {
  const std::string message =
      faults.empty()
          ? loss
          : fmt::format("{} ({})", loss,
                        fmt::join(faults.last(std::min(faults.size(), kMostTold)), "; "));
  if (may_pass) throw IoError(message);
  throw LostStep(message);
}

}  // namespace

std::vector<std::string> read_local_step(Communicator& group, const Stores& stores,
                                         const Hosts& hosts, const std::string& path,
                                         const ReadStep& read) {
  Store& files = stores.files();
  const std::string index_path = path_inside(path, native::kIndexName, path);
  auto [tables, faults, may_pass] = share_index(group, files, index_path);
  if (tables.empty()) {
    fail_lost(faults.empty() ? printable(path) + ": is no longer on any of these hosts"
                             : printable(index_path) + ": no host has a sound copy",
              faults, may_pass);
  }
  try {
    read(stores, tables);
  } catch (const Error& error) {
    // Checking every copy takes long, and does nothing for a fault in the target or elsewhere.
    const bool is_of_storage = dynamic_cast<const IoError*>(&error) != nullptr ||
                               dynamic_cast<const FormatError*>(&error) != nullptr;
    if (!is_of_storage || std::string_view(error.what()).find(printable(path)) == path.npos) throw;
    std::map<std::string, std::vector<Checksum>> checksums;
    for (auto& [name, of_file] : native_checksums(tables, index_path))
      checksums[path_inside(path, name, path)] = std::move(of_file);
    const auto neighbours = static_cast<int>(hosts.ranks_on(hosts.host_of(group.rank())).size());
    const SoundCopies copies = find_sound_copies(group, files, neighbours, checksums);
    if (!copies.loss.empty()) fail_lost(copies.loss, copies.faults, copies.may_pass);
    std::ranges::copy(copies.faults, std::back_inserter(faults));
    MendedStore mended(files, copies, group.host());
    read(stores.with_files_through(mended), tables);
  }
  for (std::string& fault : faults) fault += "; another host's copy was read instead";
  if (const std::size_t count = faults.size(); count > kMostTold) {
    faults.resize(kMostTold);
    faults.push_back(fmt::format("so were copies of {} more files", count - kMostTold));
  }
  return std::move(faults);
}

}  // namespace shardwright
