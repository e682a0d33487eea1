#include "formats/common/recognize/other_formats.h"

#include <algorithm>
#include <array>

#include "formats/common/recognize/recognize.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using namespace std::string_view_literals;

struct OtherFormat {
  std::string_view what;
  /// The library that can read it.
  std::string_view owner;

  std::string advice() const {
    return fmt::format(
        "it is {}, a format that is not read. Load it with {}, and save its tensors as safetensors",
        what, owner);
  }
};

constexpr OtherFormat kGguf{"a GGUF model", "llama.cpp's gguf package"};
constexpr OtherFormat kGgml{"a GGML model, from before GGUF", "the program that it was made for"};
constexpr OtherFormat kOnnx{"an ONNX model", "onnx.load"};
constexpr OtherFormat kTfLite{"a TensorFlow Lite model", "TensorFlow's Lite interpreter"};
constexpr OtherFormat kTfCheckpoint{"a TensorFlow checkpoint", "tf.train.load_checkpoint"};
constexpr OtherFormat kSavedModel{"a TensorFlow SavedModel or graph", "TensorFlow"};
constexpr OtherFormat kFlax{"a Flax msgpack checkpoint", "flax.serialization.msgpack_restore"};
constexpr OtherFormat kOrbax{"an Orbax checkpoint", "orbax.checkpoint"};
constexpr OtherFormat kZarr{"a Zarr store", "zarr, or the framework that wrote it"};
constexpr OtherFormat kExported{"a torch.export program (.pt2)", "torch.export.load"};
constexpr OtherFormat kPickle{"a plain Python pickle, not a torch.save file",
                              "Python, but only if you trust it"};

constexpr std::array kSignatures{std::pair{"GGUF"sv, &kGguf}, std::pair{"lmgg"sv, &kGgml},
                                 std::pair{"fmgg"sv, &kGgml}, std::pair{"tjgg"sv, &kGgml}};

constexpr std::array kCompressions{
    std::pair{"BZh"sv, "bzip2"sv},
    std::pair{"\3757zXZ"sv, "xz"sv},
    std::pair{"\x28\xb5\x2f\xfd"sv, "zstd"sv},
    std::pair{"\x04\x22\x4d\x18"sv, "LZ4"sv},
    std::pair{"7z\xbc\xaf"sv, "7-Zip"sv},
    std::pair{"Rar!\x1a"sv, "RAR"sv},
};

// Protocol buffers and msgpack have no signature, so the name has to help.
const OtherFormat* format_named(std::string_view path) {
  const std::string_view name = base_name(path);
  if (name.ends_with(".onnx") || name.ends_with(".onnx_data")) return &kOnnx;
  if (name.ends_with(".msgpack")) return &kFlax;
  if (name.find(".data-0") != name.npos) return &kTfCheckpoint;
  if (name.ends_with(".pb")) return &kSavedModel;
  if (name == "_CHECKPOINT_METADATA" || name == "_METADATA" || name == "manifest.ocdbt")
    return &kOrbax;
  if (name == ".zarray" || name == ".zgroup" || name == "zarr.json") return &kZarr;
  return nullptr;
}

const OtherFormat* format_holding(const File& file, std::string_view head) {
  for (const auto& [signature, format] : kSignatures) {
    if (head.starts_with(signature)) return format;
  }
  constexpr std::string_view kEndOfTfIndex = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
  if (head.size() < kEndOfTfIndex.size()) return nullptr;
  if (head.substr(4, 4) == "TFL3") return &kTfLite;
  if (file.read_string(file.size() - std::ssize(kEndOfTfIndex), kEndOfTfIndex.size()) ==
      kEndOfTfIndex)
    return &kTfCheckpoint;
  if (const OtherFormat* named = format_named(file.path())) return named;
  const auto is_in = [&](std::size_t at, int low, int high) {
    const int byte = static_cast<unsigned char>(head[at]);
    return byte >= low && byte <= high;
  };
  // The opcode PROTO and a protocol.
  if (is_in(0, 0x80, 0x80) && is_in(1, 2, 5)) return &kPickle;
  // A small msgpack map whose first key is short text.
  if (is_in(0, 0x81, 0x8f) && is_in(1, 0xa1, 0xbf) && is_in(2, '0', 'z')) return &kFlax;
  // The fields ir_version, and then producer_name or graph.
  if (head[0] == '\x08' && is_in(1, 3, 31) && (head[2] == '\x12' || head[2] == '\x3a'))
    return &kOnnx;
  return nullptr;
}

bool is_weights_name(std::string_view name) {
  constexpr std::array kEndings{".pt", ".pth",         ".ckpt",   ".bin",
                                ".h5", ".safetensors", ".distcp", "/data.pkl"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

std::string describe_other_file(const File& file) {
  const std::string head = read_head(file);
  for (const auto& [signature, program] : kCompressions) {
    if (head.starts_with(signature))
      return fmt::format("it is compressed with {}; unpack it first", program);
  }
  const OtherFormat* format = format_holding(file, head);
  return format != nullptr ? format->advice() : "";
}

std::string describe_other_zip(const std::vector<std::string_view>& members) {
  const auto any_ends_with = [&](std::string_view ending) {
    return std::ranges::any_of(members, [&](auto name) { return name.ends_with(ending); });
  };
  if (any_ends_with("/archive_format") || any_ends_with("serialized_exported_program.json"))
    return kExported.advice();
  if (any_ends_with("model.weights.h5"))
    return "it is a Keras model (.keras); unzip it, and give the path of its model.weights.h5";
  std::vector<std::string> weights;
  for (const std::string_view name : members) {
    if (is_weights_name(name)) weights.emplace_back(name);
  }
  if (!weights.empty()) {
    return fmt::format("it has {} inside; unzip it first, and give the path of what it holds",
                       list_briefly(weights));
  }
  return {};
}

std::string describe_other_directory(const Directory& directory) {
  const std::vector<std::string>& names = directory.names;
  for (const std::string& name : names) {
    const OtherFormat* format = name.ends_with(".gguf")     ? &kGguf
                                : name.ends_with(".tflite") ? &kTfLite
                                                            : format_named(name);
    if (format != nullptr) return format->advice();
  }
  // Orbax's manager has a folder for each step, and Megatron's Zarr backend one for each tensor.
  constexpr std::size_t kMostLookedInto = 8;
  for (const std::string& name : std::span(names).first(std::min(names.size(), kMostLookedInto))) {
    const std::string path = directory.path_of(name);
    if (directory.files.kind(path) != PathKind::directory) continue;
    for (const char* sign : {"_CHECKPOINT_METADATA", "_METADATA", ".zarray"}) {
      if (directory.files.kind(path_inside(path, sign, path)) == PathKind::file)
        return format_named(sign)->advice();
    }
  }
  return {};
}

const Extension* other_extension(std::string_view path) {
  using enum HoldsState;
  static constexpr auto kExtensions = std::to_array<Extension>({{".distcp", always},
                                                                {".gguf", always},
                                                                {".keras", always},
                                                                {".nemo", always},
                                                                {".pdparams", always},
                                                                {".msgpack", sometimes},
                                                                {".pickle", sometimes},
                                                                {".pkl", sometimes},
                                                                {".tar", sometimes},
                                                                {".bz2"},
                                                                {".ggml"},
                                                                {".gz"},
                                                                {".hdf"},
                                                                {".joblib"},
                                                                {".json"},
                                                                {".onnx"},
                                                                {".pb"},
                                                                {".pt2"},
                                                                {".pte"},
                                                                {".tflite"},
                                                                {".tgz"},
                                                                {".xz"},
                                                                {".zip"},
                                                                {".zst"}});
  const auto* found = std::ranges::find_if(kExtensions, [&](auto& one) { return one.ends(path); });
  return found != kExtensions.end() ? found : nullptr;
}

}  // namespace shardwright
