// Handles to memory that Python owns, and keeps alive for as long as a call uses them.
#include <shardwright/cuda.h>

#include "python/binding/call.h"
#include "runtime/device/gpu.h"
#include "runtime/state/target/optimizer_hints.h"
#include "runtime/state/target/subclass_fit.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"

namespace shardwright::python {
namespace {

// An address, a shape and strides.
using Memory = std::tuple<std::uintptr_t, Shape, Strides>;

DType dtype_named(std::string_view name) {
  const auto dtype = parse_dtype(name);
  if (!dtype) fail<UsageError>("the dtype {} is not supported", quote(name));
  return *dtype;
}

Tensor view_of(Memory memory, DType dtype, int gpu) {
  auto& [address, shape, strides] = memory;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return Tensor::from_blob(reinterpret_cast<void*>(address), std::move(shape), dtype,
                           std::move(strides), nullptr, gpu < 0 ? Device() : cuda_device(gpu));
}

Handle whole_tensor(Memory memory, std::string_view dtype, int gpu, int role) {
  const Tensor tensor = view_of(std::move(memory), dtype_named(dtype), gpu);
  tensor.set_role(static_cast<Role>(role));
  return {tensor};
}

Handle sharded_tensor(const Shape& shape, const Sharding& sharding, int rank,
                      const std::vector<std::tuple<Memory, int>>& parts,
                      std::string_view dtype_name, int role) {
  const DType dtype = dtype_named(dtype_name);
  const std::vector<Box> boxes = sharding.boxes(shape, rank);
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto& [memory, gpu] = parts[i];
    // PyTorch may give an empty shard another empty shape than its box has.
    const bool is_nothing = i < boxes.size() && boxes[i].empty() && numel(std::get<1>(memory)) == 0;
    tensors.push_back(view_of(is_nothing ? Memory{0, boxes[i].shape, {}} : memory, dtype, gpu));
  }
  const auto tensor = ShardedTensor::from_local(shape, dtype, sharding, rank, std::move(tensors));
  tensor.set_role(static_cast<Role>(role));
  return {tensor};
}

// What sharded_tensor() gives for one box, with less to convert and to check.
Handle one_shard(Shape shape, const Sharding& sharding, int rank, Memory memory,
                 std::string_view dtype_name, int gpu, int role) {
  if (numel(std::get<1>(memory)) == 0)
    return sharded_tensor(shape, sharding, rank, {{memory, gpu}}, dtype_name, role);
  const DType dtype = dtype_named(dtype_name);
  const auto tensor = ShardedTensor::from_local(std::move(shape), dtype, sharding, rank,
                                                {view_of(std::move(memory), dtype, gpu)});
  tensor.set_role(static_cast<Role>(role));
  return {tensor};
}

// For a tensor with no role that is otherwise as `like` is, if that has a regular sharding.
std::optional<Handle> at_address(const Handle& like, std::uintptr_t address) {
  const auto& model = like.value.as<ShardedTensor>();
  if (!model.sharding().is_regular()) return std::nullopt;
  const Tensor& local = model.local();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Tensor moved = Tensor::from_blob(reinterpret_cast<void*>(address), local.shape(), local.dtype(),
                                   local.strides(), nullptr, local.device());
  return Handle{ShardedTensor::from_local(model.shape(), model.dtype(), model.sharding(),
                                          model.rank(), {std::move(moved)})};
}

Sharding mesh_sharding(Shape shape, std::vector<int> ranks,
                       const std::vector<std::optional<int>>& dims) {
  std::vector<Placement> placements;
  for (const auto& dim : dims) placements.push_back(dim ? Placement(Shard{*dim}) : Replicate{});
  return {Mesh(std::move(shape), std::move(ranks)), std::move(placements)};
}

Sharding box_sharding(int rank, const std::vector<std::tuple<Shape, Shape>>& boxes) {
  std::vector<RankBox> shards;
  for (const auto& [offset, shape] : boxes) shards.push_back({rank, {offset, shape}});
  return Sharding(std::move(shards));
}

// Equal for handles to one tensor.
std::uintptr_t identity_of(const Handle& handle) {
  const auto* stored = handle.value.get_if<StoredTensor>();
  // A live tensor's shape lies in the state that its handles share.
  return reinterpret_cast<std::uintptr_t>(stored != nullptr
                                              ? static_cast<const void*>(stored->entry().get())
                                              : &shape_of(handle.value));
}

// Any thread may run out of memory, also that of an asynchronous save.
void ask_python_for_device_memory() {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("shardwright._tensors").attr("free_cached_device_memory")();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("freeing PyTorch's cache");
  }
}

void mark_as_buffer(const Handle& handle) {
  if (const auto* whole = handle.value.get_if<Tensor>()) return whole->set_role(Role::buffer);
  handle.value.as<ShardedTensor>().set_role(Role::buffer);
}

// Python keeps `make` alive for the load.
class PythonSubclassMaker final : public SubclassMaker {
 public:
  explicit PythonSubclassMaker(nb::handle make) : make_(make) {}
  Value make(std::size_t position, const std::string& key, const std::string& saved) override {
    Value made;
    with_python([&] { made = from_wire(make_(position, key, saved)); });
    return made;
  }

 private:
  nb::handle make_;
};

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::class_<Handle>(module, "Handle")
      .def("mark_as_buffer", mark_as_buffer)
      .def("at_address", at_address)
      .def_prop_ro("identity", identity_of)
      .def_prop_ro("shape", [](const Handle& self) { return to_tuple(shape_of(self.value)); })
      .def_prop_ro("dtype", [](const Handle& self) { return to_string(dtype_of(self.value)); })
      .def_prop_ro("role",
                   [](const Handle& self) { return static_cast<int>(role_of(self.value)); });
  nb::class_<Sharding>(module, "Sharding")
      .def_static("of_mesh", mesh_sharding)
      .def_static("of_boxes", box_sharding);
  Gpu::reclaim_memory_with(ask_python_for_device_memory);
  module.def("pack", pack);
  module.def("whole_tensor", whole_tensor);
  module.def("sharded_tensor", sharded_tensor);
  module.def("one_shard", one_shard);
  module.def("subclass_maker",
             [](nb::handle make) { return Handle{std::make_shared<PythonSubclassMaker>(make)}; });
  module.def("subclass_misfit", find_subclass_misfit);
  module.attr("SUBCLASS_MAKER") = attribute::kSubclassMaker;
  module.attr("FROZEN") = attribute::kFrozen;
  module.attr("MAY_SPLIT_GROUP") = attribute::kMaySplitGroup;
  module.attr("HELD_ELSEWHERE") = attribute::kHeldElsewhere;
}

}  // namespace shardwright::python
