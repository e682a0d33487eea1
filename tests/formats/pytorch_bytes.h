#pragma once

#include <string>
#include <vector>

#include "shard/binary.h"
#include "shard/crc.h"

// Spells pickles, zips and DCP metadata by hand, for the files that PyTorch would never write.
// What it does write is tested in tests/interop/test_torch_files.py.
namespace shardwright::test::pytorch {

using std::string;

template <class... Fields>
string packed(Fields... fields) {
  BinaryWriter out;
  (out.fixed(fields), ...);
  return out.take();
}

inline string repeat(const string& part, int count) {
  string all;
  for (int i = 0; i < count; ++i) all += part;
  return all;
}

inline string text(const string& value) {
  return "X" + packed(std::uint32_t(value.size())) + value;
}
inline string integer(std::int64_t value) { return "\x8a\x08" + packed(value); }
inline string put(std::uint32_t index) { return "r" + packed(index); }
inline string get(std::uint32_t index) { return "j" + packed(index); }
inline string tuple(const string& items) { return "(" + items + "t"; }
inline string list(const string& items) { return "](" + items + "e"; }
inline string dict(const string& items) { return "}(" + items + "u"; }
inline string global(const string& module, const string& name) {
  return "c" + module + "\n" + name + "\n";
}
inline string call(const string& module, const string& name, const string& args) {
  return global(module, name) + tuple(args) + "R";
}
inline string instance(const string& name, const string& state) {
  return global("some.module", name) + ")\x81" + state + "b";
}
inline string pickled(const string& value) { return "\x80\x02" + value + "."; }

inline string indices(const Shape& values) {
  string items;
  for (const std::int64_t value : values) items += integer(value);
  return tuple(items);
}

/// A reference to `count` bytes.
inline string storage(const string& key, std::int64_t count, const string& view = "") {
  return tuple(text("storage") + global("torch", "ByteStorage") + text(key) + text("cpu") +
               integer(count) + view) +
         "Q";
}

inline string tensor(const string& storage, std::int64_t offset, const Shape& shape,
                     const Strides& strides) {
  return call("torch._utils", "_rebuild_tensor_v2",
              storage + integer(offset) + indices(shape) + indices(strides) + "\x89}");
}

struct Record {
  string name;
  string content;
};

/// Laid out as PyTorch does it: padded local headers without sizes, and descriptors. With `wide`,
/// as if every size and offset were past 4 GiB.
inline string zip(const std::vector<Record>& records, bool wide = false) {
  using U16 = std::uint16_t;
  using U32 = std::uint32_t;
  using U64 = std::uint64_t;
  string out;
  string directory;
  for (const Record& record : records) {
    const string name = "archive/" + record.name;
    const U32 crc = crc32_of(bytes_of(record.content));
    const U64 size = record.content.size();
    const auto narrow = [&](U64 value) { return wide ? ~U32(0) : U32(value); };
    const string extra = wide ? packed(U16(1), U16(24), size, size, U64(out.size())) : "";
    directory +=
        "PK\1\2" + packed(U32(0), U16(8), U16(0), U32(0), crc, narrow(size), narrow(size),
                          U16(name.size()), U16(extra.size()), U16(0), U64(0), narrow(out.size()));
    directory += name + extra;
    out += "PK\3\4" + packed(U16(0), U16(8), U16(0), U64(0), U64(0), U16(name.size()), U16(8));
    out += name + "FB" + packed(U16(4)) + "ZZZZ" + record.content + "PK\7\10" + packed(crc);
    out += wide ? packed(size, size) : packed(U32(size), U32(size));
  }
  const U64 count = records.size();
  return out + directory + "PK\6\6" +
         packed(U64(44), U32(0), U64(0), count, count, U64(directory.size()), U64(out.size())) +
         "PK\6\7" + packed(U32(0), U64(out.size() + directory.size()), U32(1)) + "PK\5\6" +
         packed(U32(0), U16(count), U16(count), U32(directory.size()), U32(out.size()), U16(0));
}

/// A torch.save zip whose storage "0" holds `payload`.
inline string saved(const string& value, const string& payload = "", bool wide = false) {
  return zip({{"data.pkl", pickled(value)},
              {"byteorder", "little"},
              {"data/0", payload},
              {"version", "3\n"}},
             wide);
}

/// The same as a legacy stream.
inline string saved_legacy(const string& value, const string& payload) {
  return "L119547037146038801333356L\n.I1001\n.}." + pickled(value) + pickled(list(text("0"))) +
         packed(std::int64_t(payload.size())) + payload;
}

/// Collects the items of a DCP directory.
struct DcpFiles {
  string described;
  string paths;
  string places;
  string data;

  void place(const string& key, const string& corner, std::size_t offset, std::size_t size,
             const string& file = "__0_0.distcp", const string& more = "") {
    places += instance("MetadataIndex", dict(text("fqn") + text(key) + text("offset") + corner));
    places +=
        instance("_StorageInfo", dict(text("relative_path") + text(file) + text("offset") +
                                      integer(offset) + text("length") + integer(size) + more));
  }
  void store(const string& key, const string& corner, const string& item, const string& more = "") {
    place(key, corner, data.size(), item.size(), "__0_0.distcp", more);
    data += item;
  }
  void describe_tensor(const string& key, const Shape& shape, const std::vector<Box>& boxes) {
    string chunks;
    for (const Box& box : boxes) {
      chunks += instance("ChunkStorageMetadata", dict(text("offsets") + indices(box.offset) +
                                                      text("sizes") + indices(box.shape)));
    }
    const string properties = instance("TensorProperties", tuple(global("torch", "uint8")));
    described += text(key) + instance("TensorStorageMetadata",
                                      dict(text("properties") + properties + text("size") +
                                           indices(shape) + text("chunks") + list(chunks)));
  }
  void add_value(const string& key, const string& path, const string& item,
                 const string& more = "") {
    described += text(key) + global("some.module", "BytesStorageMetadata") + ")\x81";
    paths += text(key) + tuple(path);
    store(key, "N", item, more);
  }
  string metadata() const {
    return pickled(instance(
        "Metadata", dict(text("state_dict_metadata") + dict(described) + text("planner_data") +
                         dict(paths) + text("storage_data") + dict(places))));
  }
};

}  // namespace shardwright::test::pytorch
