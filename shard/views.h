#pragma once

#include <vector>

#include "shard/entry.h"

// Entries that rearrange others, as PyTorch's functions of these names do, by translating what is
// asked of them. A view has the role of its first input, and any input's defect. Arguments that do
// not fit are a UsageError, whose message names no tensor.
namespace shardwright::views {

/// The index of dimension `dim` in `shape`. A negative `dim` counts from the end.
std::size_t dimension(std::int64_t dim, const Shape& shape);

EntryPtr permute(const EntryPtr& base, const std::vector<std::size_t>& dims);
/// One size may be -1.
EntryPtr reshape(const EntryPtr& base, Shape shape);
EntryPtr narrow(const EntryPtr& base, std::size_t dim, std::int64_t start, std::int64_t length);
/// Repeats the one index of a dimension.
EntryPtr expand(const EntryPtr& base, std::size_t dim, std::int64_t size);
EntryPtr concat(std::vector<EntryPtr> parts, std::size_t dim);
EntryPtr stack(std::vector<EntryPtr> parts, std::size_t dim);
EntryPtr zeros(DType dtype, const Shape& shape);

/// `shape` with one dimension replaced by any number of others.
Shape replacing(Shape shape, std::size_t dim, const Shape& sizes);

}  // namespace shardwright::views
