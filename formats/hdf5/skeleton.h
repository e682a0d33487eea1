#pragma once

#include <memory>
#include <span>
#include <string>

#include <shardwright/value.h>

#include "shard/layout.h"

namespace shardwright::hdf5 {

/// A box of a virtual dataset, and the run of a flat dataset in another file that holds it.
struct Mapping {
  Box box;
  std::string file;  ///< Relative to the virtual dataset's file; without '%', as is `dataset`.
  std::string dataset;
  std::int64_t dataset_elements = 0;
  std::int64_t first_element = 0;
};

/// Builds the structure of an HDF5 file in memory, leaving holes for the payload. The same calls
/// give the same bytes. It holds the HDF5 lock for as long as it lives.
class Skeleton {
 public:
  static constexpr std::size_t kMaxDimensions = 32;

  /// In which a group lists its members.
  enum class Order { name, creation };

  /// `path` is where the file will be; `payload` is the total size of its flat datasets.
  Skeleton(const std::string& path, std::int64_t payload, Order order = Order::name);
  ~Skeleton();

  void add_group(const std::string& name);
  /// Adds a contiguous dataset of one or more elements and returns the offset of its hole.
  std::int64_t add_flat(const std::string& name, DType dtype, std::int64_t elements) {
    return add_dense(name, dtype, {elements});
  }
  /// The same of any shape. With no elements it has no hole.
  std::int64_t add_dense(const std::string& name, DType dtype, const Shape& shape);
  /// Text, Bytes, a boolean, an integer or a float; or a list of one of these kinds other than
  /// Bytes. An attribute that the object has already is replaced.
  void set_attribute(const std::string& object, const std::string& name, const Value& value);
  /// What lies in a missing file reads as NaN, or as all bits set where the dtype has no NaN.
  void add_virtual(const std::string& name, DType dtype, const Shape& shape,
                   std::span<const Mapping> mappings);
  void add_hard_link(const std::string& name, const std::string& target);
  /// The file's size, with all but the holes as literals. Nothing can be added afterwards.
  FileLayout finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::hdf5
