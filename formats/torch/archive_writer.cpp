#include "formats/torch/archive_writer.h"

#include <algorithm>

#include "formats/common/annex/annex.h"
#include "formats/common/recognize/recognize.h"
#include "formats/torch/tensor_record.h"
#include "shard/binary.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright::torch_save {
namespace {

using pickle::Opcode;
using pickle::Pickler;

constexpr std::string_view kFolder = "archive/";

// The dtypes that came after typed storages count their storages in bytes.
std::int64_t counted_size(DType dtype, std::int64_t elements) {
  return typed_storage_name(dtype).empty() ? elements * size_of(dtype) : elements;
}

// Such a dtype goes into a ByteStorage: PyTorch cannot reload an UntypedStorage from a legacy file.
void write_plain_tensor(Pickler& out, DType dtype, const Shape& shape, const TensorView& view,
                        Style style) {
  const std::string_view typed = typed_storage_name(dtype);
  out.call("torch._utils", typed.empty() ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2", [&] {
    out.tuple([&] {
      out.text("storage");
      out.global("torch", typed.empty() ? "ByteStorage" : typed);
      out.text(std::to_string(view.storage));
      out.text("cpu");
      out.integer(counted_size(dtype, view.storage_size));
      if (style == Style::legacy) out.op(Opcode::none);
    });
    out.op(Opcode::binpersid);
    out.integer(view.offset);
    out.integers(shape);
    out.integers(view.strides);
    out.boolean(false);
    out.call("collections", "OrderedDict", [] {});
    if (typed.empty()) write_dtype(out, dtype);
  });
}

bool can_require_grad(DType dtype) { return is_floating_point(dtype) || is_complex(dtype); }

ByteChain pickled(const Value& value) {
  Pickler out;
  out.tree(value, {});
  return out.finish();
}

constexpr int kLegacyStreamVersion = 1001;

// The legacy stream's description of the writer's machine, which has room for the annex.
ByteChain pickled_system(const ByteChain& annex) {
  Pickler out;
  out.dict([&] {
    out.text("protocol_version");
    out.integer(kLegacyStreamVersion);
    out.text("little_endian");
    out.boolean(true);
    out.text("type_sizes");
    out.tree(Dict{{"short", 2}, {"int", 4}, {"long", 4}}, {});
    if (annex.empty()) return;
    out.text(kAnnexName);
    out.bytes(annex);
  });
  return out.finish();
}

}  // namespace

void write_tensor(Pickler& out, DType dtype, const Shape& shape, Role role, const TensorView& view,
                  Style style) {
  if (role != Role::parameter && role != Role::frozen_parameter)
    return write_plain_tensor(out, dtype, shape, view, style);
  out.call("torch._utils", "_rebuild_parameter", [&] {
    write_plain_tensor(out, dtype, shape, view, style);
    out.boolean(role == Role::parameter && can_require_grad(dtype));
    out.call("collections", "OrderedDict", [] {});
  });
}

void write_size(Pickler& out, const Shape& shape) {
  out.call("torch", "Size", [&] { out.integers(shape); });
}

void write_dtype(Pickler& out, DType dtype) { out.global("torch", to_string(dtype)); }

void write_strided_layout(Pickler& out) {
  out.once("strided", [&] {
    out.call("torch.serialization", "_get_layout", [&] { out.text("torch.strided"); });
  });
}

void write_tensor_properties(Pickler& out, std::string_view module, std::string_view encoding,
                             DType dtype) {
  out.global(module, "TensorProperties");
  out.op(Opcode::empty_tuple);
  out.op(Opcode::newobj);
  out.tuple([&] {
    write_dtype(out, dtype);
    write_strided_layout(out);
    out.boolean(false);
    out.call(module, encoding, [&] { out.integer(0); });
    out.boolean(false);
  });
  out.op(Opcode::build);
}

std::string storage_record(std::size_t storage) {
  return std::string(kFolder) + "data/" + std::to_string(storage);
}

// No ".format_version": it would promise PyTorch's exact offsets.
void add_structure(ZipWriter& zip, const ByteChain& pickle, const ByteChain& annex) {
  pickle::require_readable_size(annex.size());
  const std::string folder(kFolder);
  zip.add(folder + "data.pkl", pickle);
  zip.add(folder + "byteorder", "little");
  zip.add(folder + "version", "3\n");
  if (!annex.empty()) zip.add(folder + std::string(kAnnexName), annex);
}

void Archive::add_tensor(const Slot& slot, Role role) {
  const Shape& shape = slot.box.shape;
  write_tensor(pickler_, slot.entry->dtype, shape, role,
               {storages_.size(), numel(shape), 0, row_major_strides(shape)}, style_);
  storages_.push_back(slot);
}

void Archive::add_tree(const Value& root) {
  pickler_.tree(root, [&](const EntryPtr& entry) {
    add_tensor({entry, Box::whole(entry->shape)}, entry->role);
  });
}

void Archive::lay_out(FileLayout& layout, const ByteChain& annex) {
  if (style_ == Style::zip) {
    ZipWriter zip(layout);
    add_structure(zip, pickler_.finish(), annex);
    for (std::size_t i = 0; i < storages_.size(); ++i) zip.add(storage_record(i), storages_[i]);
    return zip.finish();
  }
  List keys;
  for (std::size_t i = 0; i < storages_.size(); ++i) keys.emplace_back(std::to_string(i));
  layout.append(pickled(BigInt{"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"}));
  layout.append(pickled(kLegacyStreamVersion));
  layout.append(pickled_system(annex));
  layout.append(pickler_.finish());
  layout.append(pickled(keys));
  for (const Slot& slot : storages_) {
    layout.append(encode_fixed(counted_size(slot.entry->dtype, numel(slot.box.shape))));
    if (!slot.box.empty()) layout.regions.push_back({layout.skip(slot.nbytes()), {slot}});
  }
}

ByteChain annex_beside(const Pickler& pickler, const Catalog& catalog, const std::string& path) {
  const std::vector<NamedEntry> tensors = stored_tensors(catalog.root);
  const bool loses_nothing =
      pickler.is_exact() && catalog.metadata.empty() &&
      std::all_of(tensors.begin(), tensors.end(), [](const NamedEntry& tensor) {
        const Role role = tensor.entry->role;
        return role != Role::buffer &&
               (role != Role::parameter || can_require_grad(tensor.entry->dtype));
      });
  return loses_nothing ? ByteChain() : encode_annex(catalog, outline_of(catalog.root), path);
}

std::vector<std::string> warnings_about(const std::set<std::string>& foreign_names) {
  // torch.load(weights_only=True) accepts these, and PyTorch's dtypes.
  static const std::set<std::string> accepted{
      "builtins.bytearray",      "builtins.complex", "builtins.set", "collections.Counter",
      "collections.OrderedDict", "torch.Size",       "torch.device"};
  std::vector<std::string> names;
  for (const std::string& name : foreign_names) {
    const bool is_dtype =
        name.starts_with("torch.") && parse_dtype(name.substr(name.find('.') + 1));
    if (!is_dtype && !accepted.contains(name)) names.push_back(name);
  }
  if (names.empty()) return {};
  return {
      "the result names Python classes or functions, which PyTorch may refuse to load, or will "
      "run: " +
      list_briefly(names)};
}

}  // namespace shardwright::torch_save
