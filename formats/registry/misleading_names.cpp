#include "formats/registry/misleading_names.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "shard/fail.h"
#include "shard/option_names.h"

namespace shardwright {

void refuse_misleading_name(Store& files, const std::string& path) {
  constexpr std::array kEndings{
      ".tar",     ".tgz",    ".gz",    ".bz2",  ".xz",     ".zst", ".zip",    ".gguf",    ".ggml",
      ".npz",     ".npy",    ".onnx",  ".pkl",  ".pickle", ".pb",  ".tflite", ".pt2",     ".pte",
      ".msgpack", ".joblib", ".keras", ".nemo", ".distcp", ".hdf", ".json",   ".pdparams"};
  std::string lowered = path;
  for (char& c : lowered) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto* ending =
      std::ranges::find_if(kEndings, [&](const char* one) { return lowered.ends_with(one); });
  if (ending == kEndings.end() || files.kind(path) == PathKind::directory) return;
  fail<UsageError>(
      "{}: Shardwright writes no {} files, and would make a native directory of this name. End the "
      "name in .pt, .safetensors or .h5, or name the format: {}",
      printable(path), *ending,
      for_caller({"--to torch writes what torch.save does, and --to hdf5 the native directory",
                  R"(format="torch" writes what torch.save does, and "hdf5" the native directory)",
                  R"(SaveOptions::format is "torch" for what torch.save writes, and "hdf5" for )"
                  "the native directory"}));
}

}  // namespace shardwright
