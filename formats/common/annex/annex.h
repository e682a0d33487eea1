#pragma once

#include <string>

#include "shard/byte_chain.h"
#include "shard/catalog.h"

// A foreign format has no place for some of a state: the exact tree, key types, roles, ties, the
// file's metadata. An annex keeps those, in a spot that the format's own library ignores.
//
// That library may change the file and leave the annex in it. So an annex never decides which bytes
// a name gets, and it carries an "outline": a checksum of what that library sees, such as the
// tensors' names. It counts only while the outline still matches the file.
namespace shardwright {

/// What an annex is called, wherever a format has room for one.
inline constexpr std::string_view kAnnexName = "shardwright.annex";

/// A checksum of the names of a tree's tensors, in order.
std::uint32_t outline_of(const Value& root);

/// `outline` sums up what a reader will see of the file, whose tensors are those of `catalog` in
/// the same order. Throws FormatError, naming `path`, for a tensor that is a dict's key or
/// attribute.
ByteChain encode_annex(const Catalog& catalog, std::uint32_t outline, const std::string& path);

/// The annex's tree, with None for each tensor; None if the annex is of a later version.
Value tree_in_annex(std::string_view annex, const std::string& path);

/// Gives `catalog` the annex's tree and metadata, and says so, unless the annex is of a later
/// version or was made for another outline. Throws FormatError if it is damaged.
bool restore_from_annex(Catalog& catalog, std::string_view annex, std::uint32_t outline,
                        const std::string& path);

}  // namespace shardwright
