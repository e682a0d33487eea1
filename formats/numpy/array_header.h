#pragma once

#include <string>

#include "shard/entry.h"

// NumPy's files. A .npy file is one array: a short text header, and then its elements. A .npz file
// is a zip archive with one .npy record for each name. This folder may use formats/common/. Start
// with numpy.cpp, which describes the two formats; this header is about a single array.
namespace shardwright::numpy {

inline constexpr std::string_view kMagic = "\x93NUMPY";

/// The array that fills `size` bytes of `source`, from `offset` on. `bytes` reads that source, and
/// `crc` covers the whole range if it is set. An array that no tensor can hold, such as one of text
/// or of pickled objects, has a defect that starts with `origin`. Other faults are Malformed.
EntryPtr open_array(const ByteSource& bytes, Source source, std::int64_t offset, std::int64_t size,
                    std::optional<std::uint32_t> crc, const std::string& origin);

/// What comes before the row-major elements of a tensor. Throws FormatError if NumPy has no such
/// dtype; `path` and `name` are for that message.
std::string encode_header(const Entry& entry, const std::string& path, std::string_view name);

}  // namespace shardwright::numpy
