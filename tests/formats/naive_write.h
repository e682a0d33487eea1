#pragma once

#include <random>

#include <shardwright/error.h>

#include "formats/registry/open/open.h"
#include "formats/registry/registry.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/tree.h"
#include "tests/support/naive_read.h"

namespace shardwright::test {

/// A stored tensor of seeded random bytes.
inline Value random_tensor(const Shape& shape, DType dtype = DType::float32,
                           Role role = Role::plain) {
  static std::mt19937 random(7);
  const Tensor tensor = Tensor::empty(shape, dtype);
  tensor.set_role(role);
  for (std::byte& byte : std::span(tensor.data(), tensor.nbytes())) byte = std::byte(random());
  return StoredTensor(make_memory_entry(tensor));
}

/// Shards every tensor by rows, and puts scalars into shard 0.
inline WriteRequest request_for(std::string path, Value root, int shards = 1) {
  static std::uint64_t next_id = 0xabc0;
  WriteRequest request{.path = std::move(path), .shards = shards, .id = next_id++, .sync = false};
  request.catalog.root = std::move(root);
  for (const NamedEntry& tensor : stored_tensors(request.catalog.root)) {
    request.shardings.emplace(tensor.entry.get(), tensor.entry->shape.empty()
                                                      ? Sharding(Mesh::line(1), {Replicate{}})
                                                      : Sharding(Mesh::line(shards), {Shard{0}}));
  }
  return request;
}

inline void write_region(OutputFile& file, const Region& region) {
  std::string bytes;
  for (const Slot& slot : region.slots) bytes += naive_read(*slot.entry, slot.box);
  file.write(region.offset, bytes_of(bytes));
  const Checksum& checksum = region.checksum;
  if (checksum.kind != Checksum::Kind::blocks) return;
  BinaryWriter sums;
  for (std::int64_t at = 0; at < std::ssize(bytes); at += checksum.block_size) {
    sums.fixed(block_crc(checksum.salt, region.offset + at,
                         bytes_of(std::string_view(bytes).substr(at, checksum.block_size))));
  }
  file.write(checksum.table_offset, bytes_of(sums.bytes()));
}

/// Drives a writer from start to end without the engine.
inline void naive_write(const WriteRequest& request, std::string_view format = "",
                        Store& files = posix_store()) {
  const auto writer = make_writer(format, request);
  try {
    writer->prepare(files);
    std::vector<std::string> receipts;
    for (std::size_t i = 0; i < writer->file_count(); ++i) {
      const FileLayout layout = writer->file(i);
      receipts.push_back(layout.receipt);
      if (layout.size == 0) continue;
      const auto file = files.create(layout.path, layout.size);
      for (const Literal& literal : layout.literals)
        literal.stream([&](std::int64_t at, auto bytes) { file->write(at, bytes); });
      for (const Region& region : layout.regions) write_region(*file, region);
      file->finish(request.sync);
    }
    writer->commit(files, receipts);
  } catch (const Error&) {
    writer->abandon(files);
    throw;
  }
}

/// It applies no conversion, so it suits only tensors that are stored as they are.
class NaivePayloadReader final : public PayloadReader {
 public:
  std::vector<std::uint32_t> digests(const std::vector<Slot>& slots) override {
    std::vector<std::uint32_t> sums;
    for (const Slot& slot : slots)
      sums.push_back(crc32_of(bytes_of(naive_read(*slot.entry, slot.box))));
    return sums;
  }
  StoredView resolve(const Source& framed) override {
    return framed.frame->resolve(*posix_store().open(framed.file->path), *framed.file);
  }
};

inline Catalog open_path(const std::string& path, Store& files = posix_store()) {
  NaivePayloadReader payload;
  return open_checkpoint(files, path, payload);
}

/// The tree with each tensor replaced by its description and bytes, so that trees can be compared.
inline Value spelled_out(Value root) {
  walk(root, [](const std::string&, Value& node) {
    if (!node.is<StoredTensor>()) return true;
    const Entry& entry = *node.as<StoredTensor>().entry();
    node = Tuple{repr(node), static_cast<int>(entry.role), Bytes{naive_read(entry)}};
    return false;
  });
  return root;
}

/// A state with nesting, plain values, attributes, keys of several types and a tie.
inline Value training_state() {
  const Value embedding = random_tensor({7, 3}, DType::bfloat16, Role::parameter);
  Dict model{{"embed.weight", embedding},
             {"norm.count", random_tensor({}, DType::int64, Role::buffer)},
             {"mask", random_tensor({5}, DType::uint8)},
             {"none_yet", random_tensor({0, 4})},
             {"head.weight", embedding}};
  model.set_kind(Dict::Kind::ordered);
  model.attributes()["_metadata"] = Dict{{"", Dict{{"version", 2}}}};
  return Dict{{"model", model},
              {"state", Dict{{0, List{random_tensor({2, 9}), None{}}}}},
              {"betas", Tuple{0.9, 0.999}},
              {"note", Bytes{std::string("\0\xff", 2)}}};
}

}  // namespace shardwright::test
