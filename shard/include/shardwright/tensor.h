#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <shardwright/box.h>
#include <shardwright/device.h>
#include <shardwright/dtype.h>

namespace shardwright {

struct Storage;

/// What a tensor is to its module. Checkpoints store these numbers: only append.
enum class Role : std::uint8_t { plain = 0, parameter = 1, frozen_parameter = 2, buffer = 3 };

/// A strided array. As in PyTorch it is a handle: copies refer to one tensor, and `const` on the
/// handle does not protect the elements. The memory lasts as long as any handle or view of it. Work
/// on a GPU has finished when a call returns.
class Tensor {
 public:
  /// A float32 tensor of shape [0].
  Tensor();
  /// Allocates row-major elements and leaves them uninitialised.
  static Tensor empty(Shape shape, DType dtype = DType::float32, Device device = {});
  /// Allocates row-major elements and sets them to zero.
  static Tensor zeros(Shape shape, DType dtype = DType::float32, Device device = {});
  /// Refers to the caller's memory, which must outlive the tensor unless `owner` keeps it alive.
  /// Strides count elements and are not negative; none means row-major.
  static Tensor from_blob(void* data, Shape shape, DType dtype, Strides strides = {},
                          std::shared_ptr<void> owner = nullptr, Device device = {});

  /// The type of the elements.
  DType dtype() const;
  /// The size of each dimension.
  const Shape& shape() const;
  /// The stride of each dimension, in elements.
  const Strides& strides() const;
  /// The number of elements.
  std::int64_t numel() const;
  /// The bytes in all elements, without any gaps between them.
  std::int64_t nbytes() const;
  /// Whether the elements lie back to back in row-major order.
  bool is_contiguous() const;
  /// Where the elements are.
  Device device() const;
  /// The address of the first element, on device().
  std::byte* data() const;
  /// What the tensor is to its module.
  Role role() const;
  /// Changes the role, for all handles.
  void set_role(Role role) const;

  /// The elements of a contiguous tensor on the host. Throws UsageError unless T is its element
  /// type.
  template <class T>
  std::span<T> values() const {
    require_contiguous(dtype_of<T>());
    return {reinterpret_cast<T*>(data()), static_cast<std::size_t>(numel())};
  }

  /// A view of part of the tensor, sharing its memory.
  Tensor slice(const Box& box) const;
  /// A view with two dimensions swapped, sharing its memory.
  Tensor transpose(int dim0, int dim1) const;
  /// A contiguous copy in new memory.
  Tensor clone() const;
  /// This tensor if it is on `device`, or else a contiguous copy there.
  Tensor to(Device device) const;
  /// Takes the values of a tensor of the same shape and dtype, on any device, whose memory is
  /// apart from this one's.
  void copy_from(const Tensor& source) const;
  /// Makes this tensor, through all its handles, refer to the memory and shape of `other`.
  void set_data(const Tensor& other) const;
  /// Whether both are handles of one tensor.
  bool is_same(const Tensor& other) const { return state_ == other.state_; }

  /// For the library's own use. A tensor and its views have the same storage.
  const std::shared_ptr<const Storage>& storage() const;

 private:
  struct State;
  explicit Tensor(std::shared_ptr<State> state);
  void require_contiguous(DType dtype) const;

  std::shared_ptr<State> state_;
};

}  // namespace shardwright
