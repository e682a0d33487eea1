#include "formats/registry/registry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "formats/common/recognize/other_formats.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/native.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/tree.h"

// Declares the function by which a folder describes its formats, and adds those to `list`.
#define ADD_FORMATS(describe)            \
  extern std::vector<Format> describe(); \
  std::ranges::move(describe(), std::back_inserter(list))

namespace shardwright {

// A path is offered to the formats in this order, so the stricter of two tests comes first.
const Formats& all_formats() {
  // Never destroyed, since an exit handler may still be finishing a save.
  static const Formats* const formats = [] {
    std::vector<Format> list;
    ADD_FORMATS(deepspeed_formats);
    ADD_FORMATS(megatron_formats);  // It opens any DCP checkpoint, and completes Megatron's.
    ADD_FORMATS(consolidated_formats);
    ADD_FORMATS(dcp_formats);
    ADD_FORMATS(safetensors_formats);  // Its first bytes can pass for a pickle, a zip or JSON.
    ADD_FORMATS(numpy_formats);
    ADD_FORMATS(torch_formats);  // It takes any zip or tar, if only to say what that is.
    ADD_FORMATS(native_formats);
    ADD_FORMATS(hdf5_formats);  // It takes any HDF5 file, whatever precedes the signature.
    ADD_FORMATS(hf_formats);    // It takes any JSON.
    return new Formats(std::move(list));
  }();
  return *formats;
}

namespace {

std::string as_alternatives(std::span<const std::string_view> words) {
  if (words.size() < 2) return fmt::format("{}", fmt::join(words, ""));
  return fmt::format("{} or {}", fmt::join(words.first(words.size() - 1), ", "), words.back());
}

}  // namespace

const Format& default_format() { return *all_formats().named(native::kFormatName); }

// Any dot that starts no extension is part of a directory's name, as in "llama-3.2" or "lr0.001".
const Format& format_to_write(std::string_view name, const std::string& path) {
  const Format* format =
      name.empty() ? all_formats().by_extension(path) : all_formats().named(name);
  if (format != nullptr && format->make_writer != nullptr) return *format;
  if (format == nullptr && name.empty()) return default_format();
  fail<UsageError>("{}: cannot write the format {}; choose {}", printable(path),
                   quote(name.empty() ? format->name : name), writable_formats());
}

std::unique_ptr<Writer> make_writer(std::string_view name, const WriteRequest& request) {
  if (request.path.empty()) fail<UsageError>("the destination's path is empty");
  const Format& format = format_to_write(name, request.path);
  for (const NamedEntry& tensor : stored_tensors(request.catalog.root)) {
    if (const std::string defect = tensor.entry->defect(); !defect.empty())
      fail<FormatError>("tensor {} cannot be read: {}", quote(tensor.name), defect);
  }
  return format.make_writer(request, all_formats());
}

std::string writable_formats(bool Format::*trait) {
  std::vector<std::string_view> names;
  for (const Format& format : all_formats()) {
    if (format.make_writer != nullptr && (trait == nullptr || format.*trait))
      names.push_back(format.name);
  }
  std::ranges::sort(names, {},
                    [](auto name) { return std::pair(name != native::kFormatName, name); });
  return as_alternatives(names);
}

void refuse_misleading_name(Store& files, const std::string& path) {
  const Extension* promised = other_extension(path);
  if (promised == nullptr || all_formats().by_extension(path) != nullptr ||
      files.kind(path) == PathKind::directory)
    return;
  std::vector<std::string_view> endings;
  for (const Format& format : all_formats()) {
    if (format.make_writer != nullptr && !format.extensions.empty())
      endings.push_back(format.extensions[0].text);
  }
  fail<UsageError>(
      "{}: Shardwright writes no {} files, and would make a native directory of this name. End the "
      "name in {}, or name the format: {}",
      printable(path), promised->text, as_alternatives(endings),
      for_caller({"--to torch writes what torch.save does, and --to hdf5 the native directory",
                  R"(format="torch" writes what torch.save does, and "hdf5" the native directory)",
                  R"(SaveOptions::format is "torch" for what torch.save writes, and "hdf5" for )"
                  "the native directory"}));
}

HoldsState holds_state_by_name(std::string_view name) {
  for (const Format& format : all_formats()) {
    for (const Extension& extension : format.extensions) {
      if (extension.ends(name)) return extension.holds_state;
    }
  }
  const Extension* other = other_extension(name);
  return other != nullptr ? other->holds_state : HoldsState::never;
}

std::shared_ptr<const Frame> decode_frame(BinaryReader& in) {
  const Format* format = all_formats().named(in.text());
  if (format == nullptr || format->decode_frame == nullptr) in.corrupt("a frame has no format");
  return format->decode_frame(in);
}

void start_format_libraries() { start_hdf5(); }
std::string format_library_versions() { return "HDF5 " + hdf5_version(); }

}  // namespace shardwright
