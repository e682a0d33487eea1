// The .npy and .npz formats.
//
// numpy.load lists every record in an archive's directory as an array. So the annex is the first
// record of the file, and is left out of the directory.
#include <algorithm>

#include "formats/common/annex/annex.h"
#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"
#include "formats/common/pickle/literals.h"
#include "formats/common/publish/file_writer.h"
#include "formats/common/recognize/recognize.h"
#include "formats/common/zip/fields.h"
#include "formats/common/zip/zip_reader.h"
#include "formats/common/zip/zip_writer.h"
#include "formats/numpy/array_header.h"
#include "shard/crc.h"

namespace shardwright {
namespace numpy {
namespace {

constexpr Extension kNpy{".npy"};
constexpr Extension kNpz{".npz", HoldsState::sometimes};
constexpr std::size_t kLongestRecordName = 0xffff;

// From the local header at the start of an archive.
struct FirstRecord {
  explicit FirstRecord(std::string_view head) {
    if (!head.starts_with(zip_fields::kLocalHeader) ||
        std::ssize(head) < zip_fields::kLocalHeaderSize)
      return;
    BinaryReader in(head.substr(14));
    crc = in.fixed<std::uint32_t>();
    in.fixed<std::uint32_t>();  // Its compressed size.
    size = in.fixed<std::uint32_t>();
    const auto name_size = in.fixed<std::uint16_t>();
    offset = zip_fields::kLocalHeaderSize + name_size + in.fixed<std::uint16_t>();
    name = head.substr(zip_fields::kLocalHeaderSize, name_size);
  }

  std::string name;
  std::uint32_t crc = 0;
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

Recognized recognize_npy(const File& /*file*/, std::string_view head) {
  return head.starts_with(kMagic) ? Recognized::yes : Recognized::no;
}

Recognized recognize_npz(const File& file, std::string_view head) {
  const std::string first = FirstRecord(head).name;
  if (first.ends_with(kNpy.text) || first == kAnnexName) return Recognized::yes;
  return is_zip(head) && kNpz.ends(file.path()) ? Recognized::maybe : Recognized::no;
}

std::optional<Catalog> open_npy(const File& file) try {
  const EntryPtr array =
      open_array(file, {.file = file.as_source()}, 0, file.size(), {}, printable(file.path()));
  return Catalog{StoredTensor(array), "npy"};
} catch (const Malformed& fault) {
  fault.blame(file.path());
}

EntryPtr open_record(const File& file, const std::shared_ptr<const SourceFile>& source,
                     const ZipRecord& record) try {
  const std::string origin = fmt::format("{}: {}", printable(file.path()), quote(record.name));
  if (!record.name.ends_with(kNpy.text))
    return make_defective_entry(DType::uint8, {}, origin + " is not an array");
  if (const auto encoding = ZipReader::encoding_of(record)) {
    return open_array(DecodedBytes(file, *encoding), {.file = encoded_source(*source, *encoding)},
                      0, record.size, record.crc, origin);
  }
  return open_array(file, {.file = source}, record.data_offset, record.size, record.crc, origin);
} catch (const Malformed& fault) {
  fail<Malformed>("{}: {}", quote(record.name), fault.what());
}

std::optional<Catalog> open_npz(const File& file) try {
  const ZipReader zip(file, 0, file.size());
  const auto is_array = [](const ZipRecord& record) { return record.name.ends_with(kNpy.text); };
  // torch.save writes a zip under whatever name it is given.
  if (!zip.records().empty() && std::ranges::none_of(zip.records(), is_array)) return std::nullopt;
  const auto source = file.as_source();
  Dict arrays;
  for (const ZipRecord& record : zip.records()) {
    const std::string name(
        record.name.substr(0, record.name.size() - (is_array(record) ? kNpy.text.size() : 0)));
    if (arrays.contains(name)) fail<Malformed>("holds two arrays with the name {}", quote(name));
    arrays[name] = StoredTensor(open_record(file, source, record));
  }
  Catalog catalog{std::move(arrays), "npz"};
  if (const std::int64_t unlisted = zip.records().empty() ? 0 : zip.records()[0].header_offset) {
    const FirstRecord first(read_head(file));
    const bool is_annex = first.name == kAnnexName && first.offset + first.size == unlisted;
    const std::string annex = is_annex ? file.read_string(first.offset, first.size) : "";
    if (!is_annex || crc32_of(bytes_of(annex)) != first.crc)
      fail<Malformed>("corrupt: the {} bytes before its first array are no sound annex", unlisted);
    restore_from_annex(catalog, annex, outline_of(catalog.root), file.path());
  }
  return catalog;
} catch (const Malformed& fault) {
  fault.blame(file.path());
}

template <auto open>
bool holds_only_tensors(const File& file) try {
  const std::optional<Catalog> catalog = open(file);
  return catalog && std::ranges::all_of(stored_tensors(catalog->root), [](const NamedEntry& array) {
           return array.entry->defect().empty();
         });
} catch (const FormatError&) {
  return true;  // Whoever opens it reports the damage.
}

// Whether a reader gets the whole catalog back from the arrays' names alone.
bool is_flat(const Catalog& catalog) {
  const auto* dict = catalog.root.get_if<Dict>();
  std::unordered_set<const Entry*> seen;
  return dict != nullptr && dict->kind() == Dict().kind() && dict->attributes().empty() &&
         catalog.metadata.empty() &&
         std::all_of(dict->begin(), dict->end(), [&](const DictItem& item) {
           const auto* tensor = item.value.get_if<StoredTensor>();
           return item.key.is<std::string>() && tensor != nullptr &&
                  tensor->entry()->role == Role::plain && seen.insert(tensor->entry().get()).second;
         });
}

std::unique_ptr<Writer> make_npz_writer(const WriteRequest& request, const Formats& formats) {
  const std::vector<NamedEntry> tensors = distinctly_named_tensors(request, "npz");
  FileLayout layout;
  ZipWriter zip(layout);
  if (!is_flat(request.catalog)) {
    const ByteChain annex =
        encode_annex(request.catalog, outline_of(request.catalog.root), request.path);
    if (tensors.empty() || annex.size() >= std::numeric_limits<std::uint32_t>::max()) {
      fail<FormatError>(
          "{}: an npz file needs a tensor, and less than 4 GiB of other values; write the native "
          "format",
          printable(request.path));
    }
    ZipWriter(layout).add(std::string(kAnnexName), annex);
  }
  std::unordered_set<std::string> records;
  for (const NamedEntry& tensor : tensors) records.insert(tensor.name + std::string(kNpy.text));
  for (const auto& [name, entry] : tensors) {
    const std::string record = name + std::string(kNpy.text);
    // Asked for "a.npy", numpy.load gives the array "a" if there is one.
    if (records.contains(name) || record.size() > kLongestRecordName ||
        name.find('\0') != name.npos || !pickle::is_utf8(name)) {
      fail<FormatError>("{}: NumPy would not find a tensor by the name {:.200}; rename it",
                        printable(request.path), quote(name));
    }
    zip.add(record, {entry, Box::whole(entry->shape)}, encode_header(*entry, request.path, name));
  }
  zip.finish();
  return std::make_unique<FileWriter>(request, formats, std::move(layout));
}

std::unique_ptr<Writer> make_npy_writer(const WriteRequest& request, const Formats& formats) {
  const Value& root = request.catalog.root;
  const std::vector<NamedEntry> tensors = stored_tensors(root);
  if (tensors.size() != 1 ||
      any_node(root, [](const Value& node) { return !contains_tensor(node); })) {
    fail<FormatError>("{}: an npy file holds one tensor and nothing else; select one, or write npz",
                      printable(request.path));
  }
  const auto& [name, entry] = tensors[0];
  FileLayout layout;
  layout.append(encode_header(*entry, request.path, name));
  const Slot whole{entry, Box::whole(entry->shape)};
  if (!whole.box.empty()) layout.regions.push_back({layout.skip(whole.nbytes()), {whole}});
  std::vector<std::string> warnings;
  if (name != kBareTensorName)
    warnings.push_back(fmt::format("an npy file has no names, so {} is read back as {}",
                                   quote(name), quote(kBareTensorName)));
  return std::make_unique<FileWriter>(request, formats, std::move(layout), std::move(warnings));
}

}  // namespace
}  // namespace numpy

std::vector<Format> numpy_formats() {
  return {Format{.name = "npz",
                 .extensions = {numpy::kNpz},
                 .recognize = numpy::recognize_npz,
                 .open_file = [](const OpenContext&,
                                 const File& file) { return numpy::open_npz(file); },
                 .make_writer = numpy::make_npz_writer,
                 .is_for_any_data = true,
                 .holds_only_tensors = numpy::holds_only_tensors<numpy::open_npz>},
          Format{.name = "npy",
                 .extensions = {numpy::kNpy},
                 .recognize = numpy::recognize_npy,
                 .open_file = [](const OpenContext&,
                                 const File& file) { return numpy::open_npy(file); },
                 .make_writer = numpy::make_npy_writer,
                 .is_for_any_data = true,
                 .holds_only_tensors = numpy::holds_only_tensors<numpy::open_npy>}};
}

}  // namespace shardwright
