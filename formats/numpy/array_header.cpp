#include "formats/numpy/array_header.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "formats/common/malformed.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/geometry.h"

namespace shardwright::numpy {
namespace {

// The magic, two bytes of version, and the header's length in two bytes or, from version 2, four.
constexpr std::int64_t kLongestPreamble = 12;
constexpr std::int64_t kLongestHeader = 1 << 20;
constexpr std::size_t kAlignment = 64;

// NumPy spells a dtype as a byte order, a letter for its kind, and its size: "<f4".
constexpr auto kDTypes =
    std::to_array<std::pair<std::string_view, DType>>({{"b1", DType::boolean},
                                                       {"u1", DType::uint8},
                                                       {"i1", DType::int8},
                                                       {"u2", DType::uint16},
                                                       {"i2", DType::int16},
                                                       {"u4", DType::uint32},
                                                       {"i4", DType::int32},
                                                       {"u8", DType::uint64},
                                                       {"i8", DType::int64},
                                                       {"f2", DType::float16},
                                                       {"f4", DType::float32},
                                                       {"f8", DType::float64},
                                                       {"c8", DType::complex64},
                                                       {"c16", DType::complex128}});

// The header is a Python dict with three keys. It is never evaluated: each value is found by its
// key.
class HeaderText {
 public:
  explicit HeaderText(std::string text) : text_(std::move(text)) {
    std::erase_if(text_,
                  [](char letter) { return letter == ' ' || letter == '\t' || letter == '\n'; });
    std::ranges::replace(text_, '"', '\'');
  }

  /// Empty for an array of records, whose dtype is a list.
  std::string_view dtype() const {
    const std::string_view rest = after("'descr':");
    return rest.starts_with('\'') ? rest.substr(1, rest.find('\'', 1) - 1) : "";
  }

  bool is_column_major() const {
    const std::string_view rest = after("'fortran_order':");
    if (!rest.starts_with("True") && !rest.starts_with("False")) refuse();
    return rest.starts_with("True");
  }

  Shape shape() const {
    Shape shape;
    for (std::string_view rest = after("'shape':("); !rest.starts_with(')');) {
      const auto [end, error] = std::from_chars(rest.begin(), rest.end(), shape.emplace_back());
      if (error != std::errc()) refuse();
      rest = {end, rest.end()};
      if (rest.starts_with('L')) rest.remove_prefix(1);  // Python 2 wrote its integers so.
      if (rest.starts_with(',')) rest.remove_prefix(1);
    }
    return shape;
  }

 private:
  std::string_view after(std::string_view key) const {
    const std::size_t at = text_.find(key);
    if (at == text_.npos) refuse();
    return std::string_view(text_).substr(at + key.size());
  }
  [[noreturn]] void refuse() const {
    fail<Malformed>("corrupt: {} is not the header of an array", quote(text_.substr(0, 100)));
  }

  std::string text_;
};

// Everything before the elements, and where in that the text starts.
std::pair<std::string, std::size_t> read_header(const ByteSource& bytes, std::int64_t offset,
                                                std::int64_t size) {
  std::string header;
  const auto read_up_to = [&](std::int64_t end) {
    if (end > size) fail<Malformed>("truncated: it ends inside an array's header");
    const std::int64_t held = std::ssize(header);
    header.resize(end);
    bytes.read(offset + held, writable_bytes_of(header).subspan(held));
  };
  read_up_to(kLongestPreamble);
  if (!header.starts_with(kMagic)) fail<Malformed>("corrupt: it does not start as an array does");
  BinaryReader in(std::string_view(header).substr(kMagic.size()));
  const int major = in.fixed<std::uint8_t>();
  const int minor = in.fixed<std::uint8_t>();
  if (major < 1 || major > 3 || minor != 0)
    fail<Malformed>("has the .npy version {}.{}; 1.0 to 3.0 are known", major, minor);
  const std::int64_t length = major == 1 ? in.fixed<std::uint16_t>() : in.fixed<std::uint32_t>();
  if (length < 2 || length > kLongestHeader)
    fail<Malformed>("corrupt: an array's header has {} bytes", length);
  const std::int64_t start = kLongestPreamble - (major == 1 ? 2 : 0);
  read_up_to(start + length);
  return {std::move(header), start};
}

}  // namespace

EntryPtr open_array(const ByteSource& bytes, Source source, std::int64_t offset, std::int64_t size,
                    std::optional<std::uint32_t> crc, const std::string& origin) {
  const auto [header, start] = read_header(bytes, offset, size);
  const HeaderText text(header.substr(start));
  const std::string_view code = text.dtype();
  const auto* known = std::ranges::find_if(kDTypes, [&](const auto& one) {
    return code.find_first_of("<>|=") == 0 && code.substr(1) == one.first;
  });
  if (known == kDTypes.end()) {
    return make_defective_entry(
        DType::uint8, {},
        fmt::format("{} is an array of {}, which no tensor can hold", origin,
                    code.empty()   ? "records"
                    : code == "|O" ? "pickled objects"
                                   : "the dtype " + quote(code)));
  }
  const DType dtype = known->second;
  const Shape shape = text.shape();
  const std::optional<std::int64_t> needed = checked_nbytes(shape, dtype);
  if (!needed) fail<Malformed>("corrupt: an array cannot have its header's shape");
  const std::int64_t stored = size - std::ssize(header);
  if (stored < *needed)
    fail<Malformed>("truncated: the array needs {} bytes, but has only {}", *needed, stored);
  if (stored > *needed) {
    return make_defective_entry(dtype, shape,
                                fmt::format("{}: {} more bytes follow the array. If several arrays "
                                            "were saved into one file, save them with numpy.savez",
                                            origin, stored - *needed));
  }

  offset += std::ssize(header);
  if (crc) {
    // Loads read only the elements, so the header's part is taken out of the sum. A damaged header
    // then shows as a wrong sum of the elements.
    const std::uint32_t of_elements = crc32_join(crc32_of(bytes_of(header)), *crc, stored);
    if (stored == 0 && of_elements != 0)
      fail<Malformed>("corrupt: an empty array has a wrong checksum");
    source.checksum = {Checksum::Kind::whole, of_elements, offset, offset + stored};
  }
  Strides strides = row_major_strides(shape, size_of(dtype));
  if (text.is_column_major()) {
    strides = row_major_strides({shape.rbegin(), shape.rend()}, size_of(dtype));
    std::ranges::reverse(strides);
  }
  const ElementOps ops{.byte_swap = code[0] == '>' && size_of(dtype) > 1};
  return make_entry(dtype, shape, {std::move(source), offset, std::move(strides), ops});
}

std::string encode_header(const Entry& entry, const std::string& path, std::string_view name) {
  const auto* known =
      std::ranges::find_if(kDTypes, [&](const auto& one) { return one.second == entry.dtype; });
  if (known == kDTypes.end()) {
    fail<FormatError>("{}: NumPy has no dtype for {}, which is {}; cast it, or write safetensors",
                      printable(path), quote(name), to_string(entry.dtype));
  }
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 size_of(entry.dtype) == 1 ? '|' : '<', known->first,
                                 fmt::join(entry.shape, ", "), entry.shape.size() == 1 ? "," : "");
  const std::string version = std::string(kMagic) + '\1' + '\0';
  const std::size_t used = version.size() + sizeof(std::uint16_t) + text.size();
  text += std::string(kAlignment - 1 - used % kAlignment, ' ') + '\n';
  return version + encode_fixed(static_cast<std::uint16_t>(text.size())) + text;
}

}  // namespace shardwright::numpy
