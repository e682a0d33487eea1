#include "formats/torch/container.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "formats/common/annex/annex.h"
#include "formats/common/pickle/machine.h"
#include "formats/common/pickle/tree_builder.h"
#include "formats/common/recognize/other_formats.h"
#include "shard/binary.h"

namespace shardwright::torch_save {
namespace {

using pickle::Graph;
using pickle::Ref;

constexpr std::string_view kPickleRecord = "data.pkl";
constexpr std::string_view kStorageFolder = "data/";
constexpr int kNewestVersion = 10;

// The number 0x1950a86a20f9469cfc6c, as protocols 2 to 5 and as protocols 0 and 1 write it.
constexpr std::string_view kBinaryMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
constexpr std::string_view kTextMagic = "L119547037146038801333356L\n.";
constexpr std::int64_t kLegacyVersion = 1001;

bool is_small(const ZipRecord& record) { return std::max(record.size, record.stored_size) <= 4096; }

// A legacy file refers to a module's class as ("module", class, file, source).
Ref load_module_class(const Graph& graph, Ref id) {
  return graph.text(graph.item(id, 0)) == "module" ? graph.item(id, 1) : pickle::kAbsent;
}

}  // namespace

Graph Container::read_pickle(const ByteSource& bytes, std::int64_t& offset, std::int64_t end,
                             std::string& buffer, pickle::PersistentLoad load) {
  const auto available = static_cast<std::uint64_t>(end - offset);
  buffer.clear();
  for (std::uint64_t wanted = 256;;) {
    const std::size_t held = buffer.size();
    buffer.resize(std::min({wanted, available, std::uint64_t{pickle::kMaxSize}}));
    bytes.read(offset + static_cast<std::int64_t>(held), writable_bytes_of(buffer).subspan(held));
    try {
      Graph graph = pickle::parse(buffer, load);
      offset += static_cast<std::int64_t>(graph.size());
      return graph;
    } catch (const pickle::Incomplete& more) {
      if (more.needed > available) throw;
      pickle::require_size(more.needed);
      wanted = std::max<std::uint64_t>(more.needed + 256, 2 * wanted);
    }
  }
}

void Container::sort_storages() {
  std::sort(storages.begin(), storages.end(),
            [](const Storage& a, const Storage& b) { return a.key < b.key; });
  const auto twin =
      std::adjacent_find(storages.begin(), storages.end(),
                         [](const Storage& a, const Storage& b) { return a.key == b.key; });
  if (twin != storages.end()) {
    fail<Malformed>("corrupt: holds the storage {} twice", quote(twin->key));
  }
}

const StoredRange& Container::storage(std::string_view key) const {
  const auto found = std::partition_point(storages.begin(), storages.end(),
                                          [&](const Storage& other) { return other.key < key; });
  if (found == storages.end() || found->key != key) {
    fail<Malformed>("corrupt: the storage {} is missing", quote(key));
  }
  return found->range;
}

ZipContainer::ZipContainer(const ByteSource& bytes, std::int64_t offset, std::int64_t size,
                           std::int64_t most_structure)
    : zip_(bytes, offset, size) {
  const ZipRecord& main = find_pickle();
  folder_ = main.name.substr(0, main.name.size() - kPickleRecord.size());
  bool big_endian = false;
  for (const ZipRecord& record : zip_.records()) {
    if (!record.name.starts_with(folder_)) continue;
    const std::string_view name = record.name.substr(folder_.size());
    if (name.starts_with(kStorageFolder)) {
      StoredRange range{record.data_offset, record.size};
      range.encoding = ZipReader::encoding_of(record);
      if (range.encoding) range.offset = 0;
      if (zip_.has_checksums()) {
        range.checksum = {Checksum::Kind::whole, record.crc, range.offset,
                          range.offset + range.size};
      }
      storages.push_back({name.substr(kStorageFolder.size()), range});
    } else if (name == "byteorder") {
      big_endian = is_big_endian(record);
    } else if (name == kAnnexName) {
      pickle::require_size(std::max(record.size, record.stored_size));
      if (record.size <= most_structure) annex_bytes = zip_.read(record);
    } else if (name == "constants.pkl") {
      fail<Malformed>(
          "is a TorchScript program, not a checkpoint; save its state_dict() with torch.save");
    }
  }
  for (Storage& storage : storages) storage.range.big_endian = big_endian;
  sort_storages();
  pickle::require_size(std::max(main.size, main.stored_size));
  if (main.size > most_structure) {
    fail<Malformed>("its pickle expands to {} bytes; the limit is {}", main.size, most_structure);
  }
  main_pickle = zip_.read(main);
  main_graph = pickle::parse(main_pickle);
}

// The folder around the records is named after the file as it was first saved.
const ZipRecord& ZipContainer::find_pickle() const {
  const ZipRecord* found = nullptr;
  for (const ZipRecord& record : zip_.records()) {
    // With no slash, npos + 1 is 0: a zip made from inside the folder.
    if (!record.name.ends_with(kPickleRecord) ||
        record.name.substr(record.name.find('/') + 1) != kPickleRecord) {
      continue;
    }
    if (found != nullptr) {
      fail<Malformed>("holds more than one checkpoint: {} and {}", quote(found->name),
                      quote(record.name));
    }
    found = &record;
  }
  if (found == nullptr) {
    std::vector<std::string_view> members;
    for (const ZipRecord& record : zip_.records()) members.push_back(record.name);
    if (const std::string what = describe_other_zip(members); !what.empty())
      fail<Malformed>("is a zip archive that torch.save did not write: {}", what);
    fail<Malformed>(
        "is a zip archive that torch.save did not write: it has no {}{}", kPickleRecord,
        zip_.records().empty() ? "" : ", and starts with " + quote(zip_.records()[0].name));
  }
  return *found;
}

bool ZipContainer::is_big_endian(const ZipRecord& byteorder) const {
  const std::string order = is_small(byteorder) ? zip_.read(byteorder) : "...";
  if (order != "little" && order != "big") {
    fail<Malformed>("corrupt: the byte order {} is neither little nor big", quote(order));
  }
  return order == "big";
}

void ZipContainer::verify_other_records() const {
  for (const ZipRecord& record : zip_.records()) {
    if (!record.name.starts_with(folder_)) continue;
    const std::string_view name = record.name.substr(folder_.size());
    if (name.starts_with(kStorageFolder) || !is_small(record)) continue;
    const std::string content = zip_.read(record);
    if (name != "version" && name != ".data/version") continue;
    int version = 0;
    std::from_chars(content.data(), content.data() + content.size(), version);
    if (version < 1 || version > kNewestVersion) {
      fail<Malformed>("has the torch.save version {}; 1 to {} are known", quote(content),
                      kNewestVersion);
    }
  }
}

bool LegacyContainer::starts(std::string_view head) {
  if (head.starts_with(kTextMagic)) return true;
  if (head.size() < 11 || head[0] != '\x80') return false;
  // After PROTO, protocols 4 and 5 have a FRAME.
  return head.substr(head[2] == '\x95' ? 11 : 2).starts_with(kBinaryMagic);
}

LegacyContainer::LegacyContainer(const ByteSource& bytes, std::int64_t offset, std::int64_t size) {
  const std::int64_t end = offset + size;
  std::string buffer;
  read_pickle(bytes, offset, end, buffer);  // The magic number.
  const Graph version = read_pickle(bytes, offset, end, buffer);
  if (version.integer(version.root()) != kLegacyVersion) {
    fail<Malformed>("corrupt: the torch.save stream's version is not {}", kLegacyVersion);
  }
  // The writer's byte order and type sizes do not matter: this format is always little-endian.
  const Graph system = read_pickle(bytes, offset, end, buffer);
  annex_bytes = pickle::bytes_at(system, system.find(system.root(), kAnnexName));
  main_graph = read_pickle(bytes, offset, end, main_pickle, load_module_class);
  const Graph keys = read_pickle(bytes, offset, end, buffer);
  find_storages(bytes, keys, offset, end);
  sort_storages();
}

void LegacyContainer::find_storages(const ByteSource& bytes, const Graph& keys, std::int64_t offset,
                                    std::int64_t end) {
  // The stream counts elements, and only the references know how large those are.
  std::unordered_map<std::string_view, StorageId> ids;
  for (const Ref ref : main_graph.persistent_ids()) {
    const StorageId id = parse_storage_id(main_graph, ref);
    ids.emplace(id.key, id);
  }
  for (const Ref key : keys.items(keys.root())) {
    const auto found = ids.find(keys.text(key));
    if (found == ids.end()) {
      fail<Malformed>("corrupt: lists the storage {}, which nothing refers to",
                      quote(keys.text(key).substr(0, 100)));
    }
    const StorageId& id = found->second;
    std::int64_t count = 0;
    if (id.size > end - offset - std::int64_t{sizeof count}) {
      fail<Malformed>(
          "truncated: the storage {} needs {} bytes at offset {}, but the data ends at {}",
          quote(id.key), id.size, offset, end);
    }
    bytes.read(offset, std::as_writable_bytes(std::span(&count, 1)));
    offset += sizeof count;
    if (const std::int64_t expected = id.size / size_of(id.dtype); count != expected) {
      fail<Malformed>("corrupt: the storage {} has {} elements, but {} are expected", quote(id.key),
                      count, expected);
    }
    storages.push_back({id.key, {offset, id.size}});
    offset += id.size;
  }
}

}  // namespace shardwright::torch_save
