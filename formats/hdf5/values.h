#pragma once

#include <functional>
#include <optional>

#include <shardwright/value.h>

#include "formats/hdf5/text_heap.h"

// HDF5 attributes and text as plain values.
namespace shardwright::hdf5 {

/// Bounds the memory of the plain values and repeated groups that one file gives, since a few bytes
/// of HDF5 can claim any amount of either.
class Budget {
 public:
  /// What a node of the tree is taken to cost beside its text.
  static constexpr std::int64_t kNodeCost = 2 * sizeof(Value);

  explicit Budget(const File& file);
  bool allows(std::int64_t count, std::int64_t size) const;
  /// Throws a FormatError unless allows().
  void spend(std::int64_t count, std::int64_t size);
  std::int64_t spent() const { return spent_; }

 private:
  std::string path_;
  std::int64_t limit_;
  std::int64_t spent_ = 0;
};

/// Nothing for a null dataspace. Sizes beyond int64 come out negative.
std::optional<Shape> shape_of(const Session& session, hid_t space);
/// A word for the class of a type, such as "compound".
std::string_view class_name(hid_t type);

/// Fills a buffer with all the elements of an attribute or dataset, converted to a type.
using ReadElements = std::function<herr_t(hid_t memory_type, void* buffer)>;

/// Reads the plain values of one file.
struct ValueReader {
  ValueReader(const OpenFile& opened, const File& file)
      : session(opened.session), budget(file), heap(opened, file) {}

  /// Text, numbers and booleans, as nested lists where there are dimensions. Anything else becomes
  /// an inert object that names its class, such as `hdf5.reference`.
  Value read_value(hid_t type, hid_t space, const ReadElements& read);
  Dict read_attributes(hid_t object);

  const Session& session;
  Budget budget;
  TextHeap heap;
};

}  // namespace shardwright::hdf5
