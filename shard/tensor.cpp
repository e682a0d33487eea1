#include <shardwright/tensor.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "shard/device_backend.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/storage.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::align_val_t kCacheLine{64};

Tensor copy_to(const Tensor& source, Device device) {
  Tensor copy = Tensor::empty(source.shape(), source.dtype(), device);
  copy.set_role(source.role());
  copy.copy_from(source);
  return copy;
}

}  // namespace

int Device::index() const { return is_host() ? -1 : backend_->index(); }

std::string to_string(Device device) {
  return device.is_host() ? "cpu" : fmt::format("cuda:{}", device.index());
}

struct Tensor::State {
  DType dtype;
  Shape shape;
  Strides strides;
  std::byte* data;
  std::shared_ptr<const Storage> storage;
  Device device;
  Role role = Role::plain;
};

Tensor::Tensor() : Tensor(from_blob(nullptr, {0}, DType::float32)) {}
Tensor::Tensor(std::shared_ptr<State> state) : state_(std::move(state)) {}

Tensor Tensor::empty(Shape shape, DType dtype, Device device) {
  const std::int64_t size = valid_nbytes(shape, dtype);
  std::shared_ptr<void> memory;
  if (device.is_host()) {
    memory = {::operator new(size, kCacheLine),
              [](void* data) { ::operator delete(data, kCacheLine); }};
  } else if (size > 0) {
    memory = device.backend()->allocate(size);
  }
  return from_blob(memory.get(), std::move(shape), dtype, {}, memory, device);
}

Tensor Tensor::zeros(Shape shape, DType dtype, Device device) {
  Tensor tensor = empty(std::move(shape), dtype, device);
  if (device.is_host()) {
    std::memset(tensor.data(), 0, tensor.nbytes());
  } else if (tensor.numel() > 0) {
    device.backend()->zero(tensor.data(), tensor.nbytes());
  }
  return tensor;
}

Tensor Tensor::from_blob(void* data, Shape shape, DType dtype, Strides strides,
                         std::shared_ptr<void> owner, Device device) {
  if (valid_nbytes(shape, dtype) > 0 && data == nullptr) {
    fail<UsageError>("a tensor of shape {} needs memory", to_string(shape));
  }
  if (strides.empty()) strides = row_major_strides(shape);
  if (strides.size() != shape.size() ||
      std::any_of(strides.begin(), strides.end(), [](std::int64_t step) { return step < 0; })) {
    fail<UsageError>("strides {} do not suit the shape {}", to_string(strides), to_string(shape));
  }
  std::int64_t span = shardwright::numel(shape) > 0 ? 1 : 0;
  for (std::size_t d = 0; d < shape.size() && span > 0; ++d) span += (shape[d] - 1) * strides[d];
  auto* first = static_cast<std::byte*>(data);
  auto storage = std::make_shared<const Storage>(Storage{first, span, std::move(owner)});
  return Tensor(std::make_shared<State>(
      State{dtype, std::move(shape), std::move(strides), first, std::move(storage), device}));
}

const std::shared_ptr<const Storage>& Tensor::storage() const { return state_->storage; }
DType Tensor::dtype() const { return state_->dtype; }
const Shape& Tensor::shape() const { return state_->shape; }
const Strides& Tensor::strides() const { return state_->strides; }
std::int64_t Tensor::numel() const { return shardwright::numel(shape()); }
std::int64_t Tensor::nbytes() const { return numel() * size_of(dtype()); }
Device Tensor::device() const { return state_->device; }
std::byte* Tensor::data() const { return state_->data; }
Role Tensor::role() const { return state_->role; }
void Tensor::set_role(Role role) const { state_->role = role; }

bool Tensor::is_contiguous() const {
  std::int64_t dense = 1;
  for (std::size_t d = shape().size(); d-- > 0; dense *= shape()[d]) {
    if (shape()[d] != 1 && strides()[d] != dense) return numel() == 0;
  }
  return true;
}

void Tensor::require_contiguous(DType wanted) const {
  if (wanted != dtype()) {
    fail<UsageError>("a {} tensor was used as {}", to_string(dtype()), to_string(wanted));
  }
  if (!device().is_host())
    fail<UsageError>("the tensor is on {}; bring it to() the host first", to_string(device()));
  if (!is_contiguous()) fail<UsageError>("the tensor is not contiguous; clone() it first");
}

Tensor Tensor::slice(const Box& box) const {
  if (!fits(box, shape())) {
    fail<UsageError>("{} lies outside the shape {}", to_string(box), to_string(shape()));
  }
  std::byte* first = box.empty() ? data() : data() + dot(box.offset, strides()) * size_of(dtype());
  return Tensor(
      std::make_shared<State>(State{dtype(), box.shape, strides(), first, storage(), device()}));
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  if (std::min(dim0, dim1) < 0 || std::max(dim0, dim1) >= std::ssize(shape())) {
    fail<UsageError>("cannot swap dimensions {} and {} of {}", dim0, dim1, to_string(shape()));
  }
  Tensor view = slice(Box::whole(shape()));
  std::swap(view.state_->shape[dim0], view.state_->shape[dim1]);
  std::swap(view.state_->strides[dim0], view.state_->strides[dim1]);
  return view;
}

Tensor Tensor::clone() const { return copy_to(*this, device()); }
Tensor Tensor::to(Device other) const { return other == device() ? *this : copy_to(*this, other); }

void Tensor::copy_from(const Tensor& source) const {
  if (source.shape() != shape() || source.dtype() != dtype()) {
    fail<UsageError>("cannot copy {} {} into {} {}", to_string(source.dtype()),
                     to_string(source.shape()), to_string(dtype()), to_string(shape()));
  }
  if (numel() == 0) return;
  if (const Device gpu = device().is_host() ? source.device() : device(); !gpu.is_host()) {
    return gpu.backend()->copy(source, *this);
  }
  const std::int64_t element = size_of(dtype());
  std::vector<Axis> axes;
  for (std::size_t d = 0; d < shape().size(); ++d) {
    axes.push_back({shape()[d], source.strides()[d] * element, strides()[d] * element});
  }
  simplify_axes(axes, element, element);
  for_each_index(
      std::span(axes).first(axes.size() - 1), source.data(), data(),
      [&](const std::byte* from, std::byte* to) { copy_strided(axes.back(), element, from, to); });
}

void Tensor::set_data(const Tensor& other) const {
  const Role kept = role();
  *state_ = *other.state_;
  set_role(kept);
}

}  // namespace shardwright
