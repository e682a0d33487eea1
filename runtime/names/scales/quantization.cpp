#include "runtime/names/scales/quantization.h"

#include <algorithm>

#include "shard/computation.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/names.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {
namespace {

// The values of a `quantization_config`, by their dotted names within it. Those that are null are
// left out.
using QuantizerSettings = std::map<std::string, Value, std::less<>>;

// MXFP4 has a scale for so many values of a row.
constexpr std::int64_t kMicroBlock = 32;

[[noreturn]] void refuse_scheme(std::string_view what) {
  fail<UsageError>(
      "the checkpoint is quantised with {}, which is not a scheme that is dequantised. Use the "
      "quantiser's own library",
      what);
}

Shape block_in(const Value& setting) {
  Shape block;
  if (const std::vector<Value>* sizes = sequence_in(setting)) {
    for (const Value& size : *sizes)
      block.push_back(size.is<std::int64_t>() ? size.as<std::int64_t>() : 0);
  }
  if (block.size() != 2 || std::ranges::min(block) < 1)
    fail<UsageError>("quantization_config has blocks of {:.60}, and not of two sizes",
                     repr(setting));
  return block;
}

// This library's one method stands for many schemes.
Quantization compressed_tensors_scheme(const QuantizerSettings& settings) {
  Quantization scheme{.takes_only_matrices = true};
  for (const auto& [name, value] : settings) {
    const auto require = [&, &name = name, &value = value](bool is_right) {
      if (!is_right)
        refuse_scheme(fmt::format("compressed-tensors' {} = {:.60}", printable(name), repr(value)));
    };
    const std::string_view key = last_component(name);
    require(!is_below(name, "transform_config"));
    if (name == "sparsity_config.format") require(value == Value("dense"));
    if (name == "format")
      require(value == Value("float-quantized") || value == Value("naive-quantized"));
    if (!is_below(name, "config_groups") || last_component(parent_name(name)) != "weights")
      continue;
    if (key == "type") require(value == Value("float"));
    if (key == "num_bits") require(value == Value(std::int64_t{8}));
    if (key == "symmetric") require(value == Value(true));
    if (key == "strategy")
      require(value == Value("tensor") || value == Value("channel") || value == Value("block"));
    if (key != "block_structure") continue;
    require(scheme.block.empty() || scheme.block == block_in(value));
    scheme.block = block_in(value);
  }
  return scheme;
}

// For each dimension of a weight, how many of its indices share a scale.
Shape block_for(const Shape& weight, const Shape& scales, const Shape& stated) {
  Shape block;
  for (std::size_t d = 0; d < weight.size() && weight.size() == scales.size(); ++d) {
    const std::size_t from_end = weight.size() - d;
    const std::int64_t size = from_end <= stated.size() ? stated[stated.size() - from_end] : 1;
    for (const std::int64_t tried : {size, std::max<std::int64_t>(weight[d], 1), std::int64_t{1}}) {
      if (block.size() == d && scales[d] == weight[d] / tried + (weight[d] % tried > 0 ? 1 : 0))
        block.push_back(tried);
    }
  }
  if (block.size() == weight.size()) return block;
  fail<UsageError>("scales of the shape {} are not those of a weight of {}, {}", to_string(scales),
                   to_string(weight),
                   stated.empty() ? "as a whole or by channel, and no size of block is stated"
                                  : "in blocks of " + to_string(stated));
}

bool is_exponent(DType dtype) { return dtype == DType::uint8 || dtype == DType::float8_e8m0fnu; }

// Two float4 values in each byte of `codes`, and an exponent for each 32 values of a row.
Computation of_float4(const EntryPtr& codes, const EntryPtr& scales) {
  Shape shape = codes->shape;
  shape.back() *= 2;
  Shape block(shape.size(), 1);
  block.back() = kMicroBlock;
  Shape grid = shape;
  grid.back() /= kMicroBlock;
  if (shape.back() % kMicroBlock != 0 || grid != scales->shape) {
    fail<UsageError>("scales of the shape {} are not those of {} float4 values in blocks of {}",
                     to_string(scales->shape), to_string(shape), kMicroBlock);
  }
  return {Dequantization{block, true}, {codes, scales}, shape};
}

Computation of_float8(const Quantization& scheme, const EntryPtr& codes, EntryPtr scales) {
  const Shape& shape = codes->shape;
  if (scheme.takes_only_matrices && shape.size() != 2 && numel(scales->shape) != 1)
    fail<UsageError>("this scheme is dequantised only for matrices, and not for {}",
                     to_string(shape));
  // A scale for each row, or for each expert, may be saved without the dimensions that follow.
  if (numel(scales->shape) == 1) {
    scales = views::reshape(scales, Shape(shape.size(), 1));
  } else if (scheme.block.empty() && scales->shape.size() == 1) {
    Shape padded(shape.size(), 1);
    padded[0] = scales->shape[0];
    scales = views::reshape(scales, padded);
  }
  return {Dequantization{block_for(shape, scales->shape, scheme.block)}, {codes, scales}, shape};
}

}  // namespace

std::optional<Quantization> quantization_in(const std::map<std::string, ConfigValue>& config) {
  QuantizerSettings settings;
  for (const std::string_view top : {"quantization_config", "text_config.quantization_config"}) {
    if (!settings.empty()) break;
    for (const auto& [name, found] : config) {
      if (is_below(name, top) && !found.is_null)
        settings.emplace(relative_name(name, top), found.value);
    }
  }
  if (settings.empty()) return std::nullopt;
  const auto named = settings.find("quant_method");
  if (named == settings.end()) refuse_scheme("a quantization_config that has no quant_method");
  const std::string method = key_name(named->second);
  if (method == "mxfp4") return Quantization{Quantization::Method::mxfp4};
  if (method == "fbgemm_fp8") return Quantization{.takes_only_matrices = true};
  if (method == "compressed-tensors") return compressed_tensors_scheme(settings);
  if (method != "fp8" && method != "mxfp8") refuse_scheme(quote(method));
  const auto block = settings.find("weight_block_size");
  return Quantization{.block = block != settings.end() ? block_in(block->second) : Shape()};
}

bool is_float8_code(DType dtype) {
  return is_floating_point(dtype) && size_of(dtype) == 1 && dtype != DType::float8_e8m0fnu;
}

EntryPtr dequantized_entry(const Quantization& scheme, const EntryPtr& codes,
                           const EntryPtr& scales, DType dtype, bool has_default_dtype) {
  if (!is_floating_point(scales->dtype) && !is_exponent(scales->dtype))
    fail<UsageError>("its scales are {}", to_string(scales->dtype));
  if (codes->shape.empty()) fail<UsageError>("it is a single number");
  const auto finish = [&](Computation computation) {
    computation.has_default_dtype = has_default_dtype;
    return make_computed_entry(std::move(computation), dtype, codes->role);
  };
  if (scheme.method == Quantization::Method::mxfp4) {
    // gpt-oss stores each expert's matrix in blocks, and transposed from how its model holds it.
    const Shape& stored = codes->shape;
    if (stored.size() != 4 || stored[3] != kMicroBlock / 2 || codes->dtype != DType::uint8 ||
        !is_exponent(scales->dtype)) {
      fail<UsageError>("MXFP4 has uint8 blocks of [experts, rows, blocks, 16] and uint8 scales");
    }
    const EntryPtr rows = views::reshape(codes, {stored[0], stored[1], stored[2] * stored[3]});
    return views::permute(finish(of_float4(rows, scales)), {0, 2, 1});
  }
  if (is_float8_code(codes->dtype)) return finish(of_float8(scheme, codes, scales));
  // DeepSeek's float8 checkpoints may have experts in MXFP4.
  if ((codes->dtype == DType::int8 || codes->dtype == DType::float4_e2m1fn_x2) &&
      is_exponent(scales->dtype))
    return finish(of_float4(codes, scales));
  fail<UsageError>("it is {} with {} scales, which is neither float8 nor MXFP4",
                   to_string(codes->dtype), to_string(scales->dtype));
}

}  // namespace shardwright
