#include "formats/torch/tar_container.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "formats/common/pickle/machine.h"
#include "shard/binary.h"
#include "shard/limits.h"

namespace shardwright::torch_save {
namespace {

using namespace std::string_view_literals;
using pickle::Graph;
using pickle::Ref;

// Field offsets in this file are those of POSIX's ustar header.
constexpr std::int64_t kTarBlock = 512;
// PyTorch writes four members, each perhaps after an extended header.
constexpr int kMostHeaders = 16;
constexpr std::int64_t kLongestExtension = 4096;

[[noreturn]] void corrupt_tar(std::string_view cause) {
  fail<Malformed>("truncated or corrupt tar: {}", cause);
}

// -1 if there is none.
std::int64_t leading_number(std::string_view text, int base) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  std::int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

std::string read_text(const ByteSource& bytes, std::int64_t offset, std::int64_t size) {
  std::string text(size, '\0');
  bytes.read(offset, writable_bytes_of(text));
  return text;
}

void verify_header(std::string header) {
  const std::int64_t expected = leading_number(header.substr(148, 8), 8);
  header.replace(148, 8, 8, ' ');
  std::int64_t sum = 0;
  for (const char byte : header) sum += static_cast<unsigned char>(byte);
  if (sum != expected) corrupt_tar("a header's checksum is wrong");
}

// Takes the little-endian integers at `offset`, and moves it past them.
template <class T>
std::vector<T> take_numbers(const ByteSource& bytes, std::int64_t& offset, std::int64_t end,
                            std::int64_t count) {
  std::vector<T> numbers(count);
  const auto out = std::as_writable_bytes(std::span(numbers));
  if (std::ssize(out) > end - offset) corrupt_tar("a member ends too early");
  if (count > 0) bytes.read(std::exchange(offset, offset + std::ssize(out)), out);
  return numbers;
}

std::int64_t index_at(const Graph& graph, Ref ref) {
  const std::int64_t number = graph.integer(ref).value_or(-1);
  if (number < 0) corrupt_tar("a key or count is negative or no integer");
  return number;
}

std::int64_t require_count(std::int64_t count) {
  if (count > kMostRecords)
    fail<Malformed>("the tar lists {} tensors or storages; the limit is {}", count, kMostRecords);
  return count;
}

// A module's class is referred to as (class, file, source).
Ref load_class(const Graph& graph, Ref id) {
  return graph.kind(id) == pickle::Kind::tuple ? graph.item(id, 0) : pickle::kAbsent;
}

}  // namespace

bool TarContainer::starts(std::string_view head) {
  const std::string_view magic = head.substr(std::min<std::size_t>(head.size(), 257));
  return magic.starts_with("ustar\0"sv) || magic.starts_with("ustar  \0"sv);
}

TarContainer::TarContainer(const ByteSource& bytes, std::int64_t size) {
  std::map<std::string, Member> members;
  std::int64_t extended_size = -1;
  std::int64_t offset = 0;
  for (int count = 0; count < kMostHeaders && offset + kTarBlock <= size; ++count) {
    const std::string header = read_text(bytes, offset, kTarBlock);
    if (header[0] == '\0') break;
    verify_header(header);
    offset += kTarBlock;
    const std::int64_t length = extended_size >= 0 ? std::exchange(extended_size, -1)
                                                   : leading_number(header.substr(124, 12), 8);
    if (length < 0 || length > size - offset) corrupt_tar("a member reaches past its end");
    if (header[156] == 'x') {
      // Lines of "length key=value". Sizes from 8 GiB are here.
      const std::string lines = read_text(bytes, offset, std::min(length, kLongestExtension));
      if (const std::size_t at = lines.find(" size="); at != std::string::npos) {
        extended_size = leading_number(lines.substr(at + " size="sv.size()), 10);
      }
    } else {
      members[header.substr(0, header.find('\0'))] = {offset, offset + length};
    }
    offset += (length + kTarBlock - 1) / kTarBlock * kTarBlock;
  }
  if (!members.contains("storages") || !members.contains("tensors") ||
      !members.contains("pickle")) {
    fail<Malformed>(
        "is a tar archive that is cut short, or that torch.save did not write. If it holds a "
        "checkpoint, unpack it");
  }
  read_storages(bytes, members["storages"]);
  sort_storages();
  read_tensors(bytes, members["tensors"]);
  main_graph =
      read_pickle(bytes, members["pickle"].offset, members["pickle"].end, main_pickle, load_class);
}

void TarContainer::add(std::int64_t key, TensorRecord tensor) {
  if (!keyed_tensors.emplace(key, std::move(tensor)).second) corrupt_tar("a key is used twice");
}

const TensorRecord& TarContainer::storage_at(const Graph& graph, Ref key) const {
  const auto found = keyed_tensors.find(index_at(graph, key));
  if (found == keyed_tensors.end()) corrupt_tar("a storage is missing");
  return found->second;
}

void TarContainer::read_storages(const ByteSource& bytes, Member member) {
  const auto whole = [](const StorageId& id) {
    return TensorRecord{.dtype = id.dtype,
                        .shape = {id.view_size / size_of(id.dtype)},
                        .unreadable = std::string(id.unreadable),
                        .storage = id,
                        .strides = {1}};
  };
  std::string buffer;
  Graph graph = read_pickle(bytes, member.offset, member.end, buffer);
  for (std::int64_t left = require_count(index_at(graph, graph.root())); left > 0; --left) {
    graph = read_pickle(bytes, member.offset, member.end, buffer);  // (key, location, class)
    const std::int64_t key = index_at(graph, graph.item(graph.root(), 0));
    StorageId id = parse_storage_class(graph, graph.item(graph.root(), 2));
    const std::int64_t count = take_numbers<std::int64_t>(bytes, member.offset, member.end, 1)[0];
    if (count < 0 || count > (member.end - member.offset) / size_of(id.dtype)) {
      corrupt_tar("a storage reaches past the end of its member");
    }
    id.key = keys_.emplace_back(std::to_string(key));
    id.size = id.view_size = count * size_of(id.dtype);
    storages.push_back({id.key, {member.offset, id.size}});
    member.offset += id.size;
    add(key, whole(id));
  }
  graph = read_pickle(bytes, member.offset, member.end, buffer);
  for (const Ref view : graph.items(graph.root())) {  // (key, storage, offset, count)
    StorageId id = storage_at(graph, graph.item(view, 1)).storage;
    const std::int64_t first = index_at(graph, graph.item(view, 2));
    const std::int64_t count = index_at(graph, graph.item(view, 3));
    if (count > id.view_size / size_of(id.dtype) - first)
      corrupt_tar("a view reaches outside its storage");
    id.view_offset += first * size_of(id.dtype);
    id.view_size = count * size_of(id.dtype);
    add(index_at(graph, graph.item(view, 0)), whole(id));
  }
}

void TarContainer::read_tensors(const ByteSource& bytes, Member member) {
  const auto take_indices = [&](std::int64_t count) {
    Shape numbers = take_numbers<std::int64_t>(bytes, member.offset, member.end, count);
    if (std::ranges::any_of(numbers, [](std::int64_t number) { return number < 0; })) {
      corrupt_tar("a shape, stride or offset is negative");
    }
    return numbers;
  };
  std::string buffer;
  Graph graph = read_pickle(bytes, member.offset, member.end, buffer);
  for (std::int64_t left = require_count(index_at(graph, graph.root())); left > 0; --left) {
    graph = read_pickle(bytes, member.offset, member.end, buffer);  // (key, storage, class)
    TensorRecord tensor = storage_at(graph, graph.item(graph.root(), 1));
    // Four bytes of no meaning follow.
    const std::uint32_t dimensions =
        take_numbers<std::uint32_t>(bytes, member.offset, member.end, 2)[0];
    if (dimensions > limits::kDimensions) {
      fail<Malformed>("a tensor has {} dimensions; the limit is {}", dimensions,
                      limits::kDimensions);
    }
    tensor.shape = take_indices(dimensions);
    tensor.strides = take_indices(dimensions);
    tensor.offset = take_indices(1)[0];
    add(index_at(graph, graph.item(graph.root(), 0)), std::move(tensor));
  }
}

}  // namespace shardwright::torch_save
