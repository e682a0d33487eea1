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
/// handle does not protect the elements. Work on a GPU has finished when a call returns.
class Tensor {
 public:
  /// A float32 tensor of shape [0].
  Tensor();
  /// Allocates row-major elements and leaves them uninitialised.
  static Tensor empty(Shape shape, DType dtype = DType::float32, Device device = {});
  static Tensor zeros(Shape shape, DType dtype = DType::float32, Device device = {});
  /// Refers to the caller's memory, which must outlive the tensor unless `owner` keeps it alive.
  /// Strides count elements and are not negative; none means row-major.
  static Tensor from_blob(void* data, Shape shape, DType dtype, Strides strides = {},
                          std::shared_ptr<void> owner = nullptr, Device device = {});

  DType dtype() const;
  const Shape& shape() const;
  const Strides& strides() const;
  std::int64_t numel() const;
  std::int64_t nbytes() const;
  bool is_contiguous() const;
  Device device() const;
  /// An address on device().
  std::byte* data() const;
  Role role() const;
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

  /// Opaque to users. The views of one tensor have the same.
  const std::shared_ptr<const Storage>& storage() const;

 private:
  struct State;
  explicit Tensor(std::shared_ptr<State> state);
  void require_contiguous(DType dtype) const;

  std::shared_ptr<State> state_;
};

}  // namespace shardwright
