#include "formats/hdf5/header_messages.h"

#include <hdf5.h>

#include <bit>

namespace shardwright::hdf5 {
namespace {

enum MessageType : std::uint64_t {
  kDataspaceMessage = 1,
  kDatatypeMessage = 3,
  kOldFillMessage = 4,
  kFillMessage = 5,
  kLayoutMessage = 8,
  kFiltersMessage = 11,
  kAttributeMessage = 12,
  kSymbolTableMessage = 17,
  kLastKnownMessage = 24,
};

constexpr std::uint64_t kSharedFlag = 0x02;
constexpr std::uint64_t kShareableFlag = 0x40;
constexpr int kDeepestType = 32;

std::uint64_t checked_product(const RawFields& in, std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  in.require(!__builtin_mul_overflow(a, b, &product), "has a size that is too large");
  return product;
}

RawSpace check_dataspace(RawFields in) {
  const std::uint64_t version = in.number(1);
  RawSpace space{in.number(1)};
  const bool has_limits = (in.number(1) & 1) != 0;
  in.require(space.rank <= H5S_MAX_RANK, "has too many dimensions");
  if (version == 1) {
    in.take(5);
  } else if (in.number(1) == H5S_NULL) {
    space.elements = 0;
  }
  std::vector<std::uint64_t> sizes(space.rank);
  for (std::uint64_t& size : sizes) {
    size = in.length();
    // A sparse dataset may be larger than any file; it is refused when it is read.
    if (__builtin_mul_overflow(space.elements, size, &space.elements))
      space.elements = RawFields::kUndefined;
  }
  for (const std::uint64_t size : sizes)
    in.require(!has_limits || size <= in.length(), "has a dimension above its own maximum");
  return space;
}

void check_precision(RawFields& in, std::uint64_t size) {
  const std::uint64_t offset = in.number(2);
  const std::uint64_t precision = in.number(2);
  in.require(precision > 0 && offset + precision <= 8 * size, "has more bits than bytes for them");
  // Such a type is possible, but newer releases of HDF5 too take it for damage.
  in.require(size == 1 || 8 * size <= 2 * (offset + precision), "leaves most of its bits unused");
}

void check_float(RawFields& in, std::uint64_t size, std::uint64_t sign) {
  check_precision(in, size);
  const std::uint64_t exponent = in.number(1);
  const std::uint64_t exponent_end = exponent + in.number(1);
  const std::uint64_t mantissa = in.number(1);
  const std::uint64_t mantissa_end = mantissa + in.number(1);
  in.take(4);  // The bias.
  const auto is_field = [&](std::uint64_t begin, std::uint64_t end) {
    return begin < end && end <= 8 * size && (sign < begin || sign >= end);
  };
  in.require(sign < 8 * size && is_field(exponent, exponent_end) &&
                 is_field(mantissa, mantissa_end) &&
                 (exponent_end <= mantissa || mantissa_end <= exponent),
             "has a sign, exponent and mantissa that do not fit together");
}

RawType check_datatype(RawFields& in, int depth = 0);

void check_member(RawFields& in, std::uint64_t version, std::uint64_t size, int depth) {
  in.skip_name(version < 3 ? 8 : 1);
  const std::uint64_t offset = in.number(version < 3 ? 4 : (std::bit_width(size) + 7) / 8);
  std::uint64_t count = 1;
  if (version == 1) {
    // The oldest members can be arrays of up to four dimensions.
    const std::uint64_t rank = in.number(1);
    in.require(rank <= 4, "has too many dimensions");
    in.take(11);
    RawFields sizes = in.part(16, "a datatype");
    for (std::uint64_t d = 0; d < rank; ++d) count = checked_product(in, count, sizes.number(4));
  }
  const std::uint64_t bytes = checked_product(in, count, check_datatype(in, depth + 1).size);
  in.require(bytes > 0 && bytes <= size && offset <= size - bytes, "has a member outside itself");
}

void check_array(RawFields& in, std::uint64_t version, std::uint64_t size, int depth) {
  const std::uint64_t rank = in.number(1);
  in.require(rank <= H5S_MAX_RANK, "has too many dimensions");
  if (version < 3) in.take(3);
  std::uint64_t count = 1;
  for (std::uint64_t d = 0; d < rank; ++d) count = checked_product(in, count, in.number(4));
  if (version < 3) in.take(4 * rank);  // A permutation, which was never used.
  in.require(checked_product(in, count, check_datatype(in, depth + 1).size) == size,
             "has not the size of its elements");
}

RawType check_datatype(RawFields& in, int depth) {
  in.require(depth <= kDeepestType, "is nested too deeply");
  const std::uint64_t first = in.number(1);
  const std::uint64_t version = first >> 4;
  const std::uint64_t flags = in.number(3);
  const std::uint64_t members = flags & 0xffff;
  const RawType type{first & 15, in.number(4)};
  in.require(type.size > 0, "has no size");
  const auto check_text = [&](std::uint64_t bits) {
    in.require((bits & 15) <= H5T_STR_SPACEPAD && (bits >> 4 & 15) <= H5T_CSET_UTF8,
               "has an unknown padding or encoding");
  };
  switch (type.type_class) {
    case H5T_INTEGER:
    case H5T_BITFIELD:
      check_precision(in, type.size);
      break;
    case H5T_FLOAT:
      check_float(in, type.size, flags >> 8 & 0xff);
      break;
    case H5T_TIME:
      in.take(2);
      break;
    case H5T_STRING:
      check_text(flags);
      break;
    case H5T_OPAQUE:
      in.take(flags & 0xff);
      break;
    case H5T_COMPOUND:
      in.require(members > 0, "has no members");
      for (std::uint64_t i = 0; i < members; ++i) check_member(in, version, type.size, depth);
      break;
    case H5T_ENUM:
      in.require(check_datatype(in, depth + 1).size == type.size, "has not the size of its values");
      for (std::uint64_t i = 0; i < members; ++i) in.skip_name(version < 3 ? 8 : 1);
      in.take(members * type.size);
      break;
    case H5T_VLEN:
      in.require((flags & 15) <= 1, "is neither a sequence nor text");
      if ((flags & 15) == 1) check_text(flags >> 4);
      check_datatype(in, depth + 1);
      break;
    case H5T_ARRAY:
      check_array(in, version, type.size, depth);
      break;
    default:
      break;  // A reference has no more fields, and the library refuses a class that it lacks.
  }
  return type;
}

void check_filters(RawFields in) {
  const bool is_padded = in.number(1) == 1;
  const std::uint64_t count = in.number(1);
  if (is_padded) in.take(6);
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::uint64_t id = in.number(2);
    const std::uint64_t name_size = is_padded || id >= H5Z_FILTER_RESERVED ? in.number(2) : 0;
    in.take(2);  // Flags.
    const std::uint64_t settings = in.number(2);
    if (name_size > 0) in.part(name_size, "a filter").skip_name(1);
    RawFields values = in.part(4 * (settings + (is_padded ? settings % 2 : 0)), "a filter");
    constexpr std::uint64_t kHighestLevel = 9;
    in.require(id != H5Z_FILTER_DEFLATE || (settings == 1 && values.number(4) <= kHighestLevel),
               "has no valid level for deflate");
    in.require(id != H5Z_FILTER_SHUFFLE || settings <= 1, "has too many settings for shuffle");
  }
}

void check_attribute(RawFields in) {
  const std::uint64_t version = in.number(1);
  // From version 2, these say that the type or the dataspace is kept elsewhere.
  const std::uint64_t shared = in.number(1) * (version == 1 ? 0 : 1);
  const std::uint64_t name_size = in.number(2);
  const std::uint64_t type_size = in.number(2);
  const std::uint64_t space_size = in.number(2);
  if (version >= 3) in.take(1);
  const auto part = [&](std::uint64_t size, std::string_view what) {
    const RawFields own = in.part(size, what);
    if (version == 1) in.take((8 - size % 8) % 8);
    return own;
  };
  RawFields name = part(name_size, "an attribute's name");
  name.skip_name(1);
  in.require(name.left() == 0, "has a name that ends early");
  RawFields type = part(type_size, "an attribute's datatype");
  const RawFields space = part(space_size, "an attribute's dataspace");
  const std::uint64_t size = (shared & 1) != 0 ? 0 : check_datatype(type).size;
  in.take(checked_product(in, size, (shared & 2) != 0 ? 0 : check_dataspace(space).elements));
}

}  // namespace

void HeaderMessages::add(std::uint64_t type, std::uint64_t flags, RawFields body) {
  const bool is_shareable = type == kDataspaceMessage || type == kDatatypeMessage ||
                            type == kOldFillMessage || type == kFillMessage ||
                            type == kFiltersMessage || type == kAttributeMessage;
  body.require(
      is_shareable || type > kLastKnownMessage || (flags & (kSharedFlag | kShareableFlag)) == 0,
      "is marked as shared, but cannot be");
  if ((flags & kSharedFlag) != 0) return;  // It only points to the real message.
  if (type == kDataspaceMessage) space_ = check_dataspace(body);
  if (type == kDatatypeMessage) type_ = check_datatype(body);
  if (type == kOldFillMessage) fill_sizes_.push_back(body.take(body.number(4)).size());
  if (type == kFillMessage) add_fill_value(body);
  if (type == kLayoutMessage) add_layout(body);
  if (type == kFiltersMessage) check_filters(body);
  if (type == kAttributeMessage) check_attribute(body);
  if (type == kSymbolTableMessage) b_tree = body.address();
}

void HeaderMessages::add_fill_value(RawFields body) {
  bool has_value = false;
  if (body.number(1) < 3) {
    const std::uint64_t allocation = body.number(1);
    const std::uint64_t filling = body.number(1);
    body.require(allocation <= H5D_ALLOC_TIME_INCR && filling <= H5D_FILL_TIME_IFSET,
                 "has an unknown time for filling");
    has_value = body.number(1) != 0;
  } else {
    has_value = (body.number(1) & 0x20) != 0;
  }
  if (!has_value) return;
  // A size of -1 stands for no value.
  if (const std::uint64_t size = body.number(4); size != UINT32_MAX)
    fill_sizes_.push_back(body.take(size).size());
}

void HeaderMessages::add_layout(RawFields body) {
  // The first two versions date from before 2003, and later ones come with checksummed headers.
  if (body.number(1) != 3) return;
  const std::uint64_t layout = body.number(1);
  if (layout == H5D_COMPACT) data_size_ = body.take(body.number(2)).size();
  if (layout == H5D_CONTIGUOUS) {
    data_address_ = body.address();
    if (data_address_ != RawFields::kUndefined) data_size_ = body.length();
  }
  if (layout != H5D_CHUNKED) return;
  chunk.resize(body.number(1));
  b_tree = body.address();
  body.require(chunk.size() >= 2, "has chunks with no shape");
  for (std::uint64_t& size : chunk) {
    size = body.number(4);
    body.require(size > 0, "has chunks with no size");
  }
}

void HeaderMessages::require_agreement(const RawFields& header, std::uint64_t end) const {
  header.require(!space_ || chunk.empty() || chunk.size() == space_->rank + 1,
                 "has chunks of another rank than its dataset's");
  header.require(!data_size_ || (data_address_ <= end && *data_size_ <= end - data_address_),
                 "has data past the end of the file");
  if (!type_) return;
  // Types with pointers inside have had other sizes in memory than on disk.
  const bool is_plain = type_->type_class <= H5T_OPAQUE || type_->type_class == H5T_ENUM;
  for (const std::uint64_t size : fill_sizes_)
    header.require(!is_plain || size == 0 || size == type_->size,
                   "has a fill value of another size");
  header.require(!is_plain || chunk.empty() || chunk.back() == type_->size,
                 "has chunks with elements of another size");
  if (data_size_ && space_ && (is_plain || type_->type_class == H5T_VLEN)) {
    header.require(checked_product(header, space_->elements, type_->size) == *data_size_,
                   "has more or less data than its shape needs");
  }
}

}  // namespace shardwright::hdf5
