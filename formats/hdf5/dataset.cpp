#include "formats/hdf5/dataset.h"

#include "formats/common/malformed.h"
#include "formats/hdf5/chunks.h"
#include "shard/binary.h"
#include "shard/dtype_traits.h"
#include "shard/entry.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::hdf5 {
namespace {

std::shared_ptr<const std::byte> share(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {owner, bytes_of(*owner).data()};
}

// Keras stores bfloat16 as opaque pairs of bytes; the native format stores float8 as integers.
std::optional<DType> tagged_dtype(const Dict& attributes) {
  const Value* tag = attributes.find(kDtypeAttribute);
  if (tag == nullptr || !tag->is<std::string>()) return std::nullopt;
  const auto dtype = parse_dtype(tag->as<std::string>());
  if (dtype && (is_tagged(*dtype) || dtype == DType::bfloat16)) return dtype;
  return std::nullopt;
}

std::string storage_defect(const Session& session, hid_t creation, H5D_layout_t layout) {
  if (layout == H5D_VIRTUAL) return "is a virtual dataset, and those are not followed";
  if (session.check(H5Pget_external_count(creation)) > 0) {
    return "is stored in another file, which is not followed";
  }
  return layout == H5D_CHUNKED ? filter_defect(session, creation) : "";
}

}  // namespace

DatasetReader::DatasetReader(const OpenFile& opened, const File& file, ValueReader& values)
    : opened_(opened),
      session_(values.session),
      file_(file),
      values_(values),
      source_(file.as_source()) {
  for (const H5T_order_t order : {H5T_ORDER_LE, H5T_ORDER_BE}) {
    for (std::uint64_t code = 0; const auto dtype = dtype_from_code(code); ++code) {
      if (is_tagged(*dtype)) continue;
      known_types_.emplace_back(make_type(session_, *dtype, order),
                                Element{*dtype, order == H5T_ORDER_BE && size_of(*dtype) > 1});
    }
  }
#if H5_VERSION_GE(2, 0, 0)
  // HDF5 2 has complex numbers of its own, where earlier versions had compounds.
  for (const auto& [type, element] :
       {std::pair(H5T_COMPLEX_IEEE_F32LE, Element{DType::complex64, false}),
        std::pair(H5T_COMPLEX_IEEE_F32BE, Element{DType::complex64, true}),
        std::pair(H5T_COMPLEX_IEEE_F64LE, Element{DType::complex128, false}),
        std::pair(H5T_COMPLEX_IEEE_F64BE, Element{DType::complex128, true})}) {
    known_types_.emplace_back(session_.own(H5Tcopy(type)), element);
  }
#endif
}

Value DatasetReader::defective(const std::string& name, std::string_view cause, DType dtype,
                               Shape shape) const {
  return StoredTensor(
      make_defective_entry(dtype, std::move(shape),
                           fmt::format("{}: {} {}", printable(file_.path()), quote(name), cause)));
}

std::optional<DatasetReader::Element> DatasetReader::match(hid_t type,
                                                           const Dict& attributes) const {
  std::optional<DType> tagged = tagged_dtype(attributes);
  if (tagged && size_of(*tagged) != session_.check_size(H5Tget_size(type))) tagged.reset();
  const H5T_class_t type_class = session_.check(H5Tget_class(type));
  if (tagged && type_class == H5T_OPAQUE) return Element{*tagged, false};
  for (const auto& [known, element] : known_types_) {
    if (session_.check(H5Tequal(type, known)) == 0) continue;
    return tagged && type_class == H5T_INTEGER ? Element{*tagged, element.byte_swap} : element;
  }
  return std::nullopt;
}

Value DatasetReader::read(hid_t dataset, const std::string& name, const Dict& attributes) const {
  const Id creation = session_.own(H5Dget_create_plist(dataset));
  const Id type = session_.own(H5Dget_type(dataset));
  const H5D_layout_t layout = session_.check(H5Pget_layout(creation));
  // Asking a virtual dataset itself for its extent can open its source files.
  std::size_t mappings = 0;
  if (layout == H5D_VIRTUAL) session_.check(H5Pget_virtual_count(creation, &mappings));
  const Id space =
      session_.own(mappings > 0 ? H5Pget_virtual_vspace(creation, 0) : H5Dget_space(dataset));
  const std::optional<Shape> shape = shape_of(session_, space);
  if (!shape) return {};

  const std::optional<Element> element = match(type, attributes);
  const DType dtype = element ? element->dtype : DType::uint8;
  const auto size = checked_nbytes(*shape, dtype);
  if (!size) return defective(name, "has a shape that is too large");
  const std::string defect = storage_defect(session_, creation, layout);
  if (!defect.empty() && *size > 0) return defective(name, defect, dtype, *shape);
  if (element) return read_tensor(dataset, name, creation, type, *element, *shape);

  const auto element_size = session_.check_size(H5Tget_size(type));
  if (session_.check(H5Tget_class(type)) != H5T_STRING) {
    return defective(name,
                     fmt::format("has a {}-byte {} type that is no tensor dtype", element_size,
                                 class_name(type)),
                     dtype, *shape);
  }
  // HDF5 itself reads text, a whole chunk at a time.
  const auto chunk =
      layout == H5D_CHUNKED ? checked_nbytes(chunk_shape(session_, creation), dtype) : size;
  if (!chunk || !values_.budget.allows(std::max(*size, *chunk), element_size + Budget::kNodeCost)) {
    return defective(name, "has too much text to hold as a plain value", dtype, *shape);
  }
  const auto read_all = [&](hid_t as, void* buffer) {
    return H5Dread(dataset, as, H5S_ALL, H5S_ALL, H5P_DEFAULT, buffer);
  };
  return values_.read_value(type, space, read_all);
}

std::optional<StoredView> DatasetReader::fill_of(hid_t creation, hid_t type, Element element,
                                                 const Shape& shape) const {
  H5D_fill_value_t fill = H5D_FILL_VALUE_UNDEFINED;
  H5D_fill_time_t fill_time = H5D_FILL_TIME_NEVER;
  session_.check(H5Pfill_value_defined(creation, &fill));
  session_.check(H5Pget_fill_time(creation, &fill_time));
  if (fill == H5D_FILL_VALUE_UNDEFINED || fill_time == H5D_FILL_TIME_NEVER) return std::nullopt;
  std::string constant(size_of(element.dtype), '\0');
  session_.check(H5Pget_fill_value(creation, type, constant.data()));
  return StoredView{.source = Source{.memory = share(std::move(constant))},
                    .strides = Strides(shape.size(), 0),
                    .ops = {.byte_swap = element.byte_swap}};
}

Value DatasetReader::read_tensor(hid_t dataset, const std::string& name, hid_t creation, hid_t type,
                                 Element element, const Shape& shape) const {
  const std::int64_t element_size = size_of(element.dtype);
  const std::int64_t size = numel(shape) * element_size;
  StoredView view{.source = Source{},
                  .strides = row_major_strides(shape, element_size),
                  .ops = {.byte_swap = element.byte_swap}};
  if (size == 0) return StoredTensor(make_entry(element.dtype, shape, std::move(view)));

  const H5D_layout_t layout = session_.check(H5Pget_layout(creation));
  const std::int64_t stored = session_.check_size(H5Dget_storage_size(dataset));
  if (stored == 0) {
    auto fill = fill_of(creation, type, element, shape);
    if (!fill)
      return defective(name, "was never written and has no fill value", element.dtype, shape);
    view = *std::move(fill);
  } else if (layout == H5D_CHUNKED) {
    view.source.file = source_;
    const ChunkedDataset chunked{dataset, creation, element.dtype,
                                 shape,   view,     fill_of(creation, type, element, shape)};
    try {
      return StoredTensor(make_chunk_grid(opened_, file_, chunked, values_.budget));
    } catch (const Malformed& fault) {
      return defective(name, fault.what(), element.dtype, shape);
    }
  } else if (stored != size) {
    fail<FormatError>("{}: corrupt: {} needs {} bytes as {} {}, but has {}",
                      printable(file_.path()), quote(name), size, to_string(element.dtype),
                      to_string(shape), stored);
  } else if (layout == H5D_COMPACT) {
    values_.budget.spend(1, size);
    std::string bytes(size, '\0');
    session_.check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
    view.source.memory = share(std::move(bytes));
  } else {
    view.source.file = source_;
    view.offset = session_.check_size(H5Dget_offset(dataset));
    file_.require_range(view.offset, size);
  }
  return StoredTensor(make_entry(element.dtype, shape, std::move(view)));
}

}  // namespace shardwright::hdf5
