#include "runtime/names/rules/dequantize.h"

#include <algorithm>
#include <array>
#include <set>

#include "runtime/names/scales/quantization.h"
#include "runtime/names/scales/scaled_weights.h"
#include "shard/any_tensor.h"
#include "shard/computation.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kBlocks = "_blocks";

// A quantised weight, and its scales if it has any.
struct Quantized {
  Leaf* codes = nullptr;
  std::vector<Leaf*> scales;

  // The name of its values.
  std::string name() const {
    const std::string& own = codes->name;
    return own.substr(0, own.size() - (own.ends_with(kBlocks) ? kBlocks.size() : 0));
  }
};

class Dequantizer {
 public:
  explicit Dequantizer(Scope& scope) : scope_(scope) {
    for (Leaf* leaf : scope.leaves()) by_name_.emplace(leaf->name, leaf);
  }

  // Each float8 tensor that is no scale, and each other tensor of bytes that has one.
  std::vector<Quantized> find() const {
    const Catalog& catalog = scope_.catalog();
    std::unordered_multimap<std::string_view, std::string_view> scales_in_file;
    for (const auto& [weight, scale] : catalog.scaled_weights)
      scales_in_file.emplace(weight, scale);
    // A rule may have renamed a weight and not its scale.
    std::unordered_map<std::string, Leaf*> by_name_in_file;
    for (Leaf* leaf : scope_.leaves()) {
      if (!is_rearranged(*leaf)) by_name_in_file.emplace(name_in_file(*leaf), leaf);
    }
    std::unordered_multimap<std::string, std::string> scales_now;
    for (auto& pair : find_scaled_weights(catalog.root)) scales_now.insert(std::move(pair));

    std::vector<Quantized> found;
    std::set<const Leaf*> all_scales;
    for (Leaf* leaf : scope_.leaves()) {
      if (!is_tensor(*leaf->value) || size_of(dtype_of(*leaf->value)) != 1) continue;
      Quantized one{leaf};
      if (is_rearranged(*leaf) || !scales_in_file.contains(name_in_file(*leaf))) {
        for (auto [at, end] = scales_now.equal_range(leaf->name); at != end; ++at)
          one.scales.push_back(named(at->second));
      } else {
        for (auto [at, end] = scales_in_file.equal_range(name_in_file(*leaf)); at != end; ++at)
          one.scales.push_back(by_name_in_file[std::string(at->second)]);
      }
      std::erase(one.scales, nullptr);
      all_scales.insert(one.scales.begin(), one.scales.end());
      if (!one.scales.empty() || is_float8_code(dtype_of(*leaf->value))) found.push_back(one);
    }
    std::erase_if(found, [&](const Quantized& one) { return all_scales.contains(one.codes); });
    return found;
  }

  void apply(const Quantized& one, const Quantization& scheme, DType dtype, bool is_default) try {
    Leaf& codes = *one.codes;
    if (one.scales.empty())
      fail<UsageError>("it has no scale beside it. If it needs none, `cast` it before");
    if (one.scales.size() > 1 || !is_tensor(*one.scales[0]->value))
      fail<UsageError>("it needs exactly one tensor of scales beside it");
    Leaf& scales = *one.scales[0];
    require_in_step(codes, scales);
    for (const char* suffix : {"_zero_point", "_g_idx"}) {
      if (named(codes.name + suffix) != nullptr)
        fail<UsageError>("{} beside it belongs to another scheme", quote(codes.name + suffix));
    }
    EntryPtr& made = made_[{entry_of(*codes.value), entry_of(*scales.value)}];
    if (!made) {
      made = dequantized_entry(scheme, entry_of(*codes.value), entry_of(*scales.value), dtype,
                               is_default);
    }
    scope_.compute(codes, made, {scales.name});
    scope_.rename(codes, relative_name(one.name(), scope_.under()));
    scales.dropped = true;
    drop_activation_scales(codes.name);
    scope_.catalog().dequantized.push_back(one.name());
  } catch (const UsageError& error) {
    scope_.reject(fmt::format("{}: {}", quote(one.codes->name), error.what()));
  }

 private:
  Leaf* named(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found != by_name_.end() ? found->second : nullptr;
  }
  std::string name_in_file(const Leaf& leaf) const {
    return names_in_file(leaf.name, scope_.catalog()).back();
  }
  bool is_rearranged(const Leaf& leaf) const {
    const Origin* origin = scope_.catalog().origin_of(leaf.name);
    return origin != nullptr && origin->is_rearranged;
  }

  // One scale for a whole tensor still fits when its elements move, but not when others join them.
  void require_in_step(const Leaf& codes, const Leaf& scales) const {
    if (!is_rearranged(codes) || is_rearranged(scales)) return;
    if (numel(shape_of(*scales.value)) > 1 ||
        names_in_file(codes.name, scope_.catalog()).size() > 1)
      fail<UsageError>("an earlier rule has rearranged it without its scales; dequantize first");
  }

  // These are for quantising a layer's inputs, and the keys and values in the cache.
  void drop_activation_scales(const std::string& weight) {
    const std::string_view layer = parent_name(weight);
    std::vector<std::string> names{weight + "_activation_scale"};
    for (const char* own : {"input_scale", "input_scale_ub", "activation_scale", "output_scale"})
      names.push_back(join_name(layer, own));
    if (last_component(layer) == "k_proj") {
      for (const char* own : {"k_scale", "v_scale", "kv_scale"})
        names.push_back(join_name(parent_name(layer), own));
    }
    for (const std::string& name : names) {
      if (Leaf* leaf = named(name)) leaf->dropped = true;
    }
  }

  Scope& scope_;
  std::unordered_map<std::string_view, Leaf*> by_name_;
  // So that tied names share their new entry.
  std::map<std::array<EntryPtr, 2>, EntryPtr> made_;
};

std::optional<Quantization> stated_scheme(Scope& scope) try {
  return quantization_in(scope.numbers.config());
} catch (const UsageError& error) {
  scope.reject(error.what());
}

DType parse_dequantized_dtype(const Setting& setting) {
  constexpr std::array kDTypes{DType::bfloat16, DType::float16, DType::float32, DType::float64};
  return kDTypes.at(setting.one_of({"bfloat16", "float16", "float32", "float64"}));
}

std::optional<Quantization> parse_scheme(const Setting& argument) {
  const Setting* method = argument.find("scheme");
  const Setting* block = argument.find("block");
  Quantization scheme;
  if (method != nullptr && method->one_of({"fp8", "mxfp4"}) == 1)
    scheme.method = Quantization::Method::mxfp4;
  if (block == nullptr) return method != nullptr ? std::optional(scheme) : std::nullopt;
  if (method == nullptr || scheme.method != Quantization::Method::float8)
    block->reject("`block` needs `scheme: fp8`");
  for (const Setting& size : block->items()) scheme.block.push_back(size.integer());
  if (scheme.block.size() != 2 || std::ranges::min(scheme.block) < 1)
    block->expected("two sizes above zero, such as [128, 128]");
  return scheme;
}

}  // namespace

// dequantize: {match: PATTERNS, to: DTYPE, scheme: fp8, block: [ROWS, COLUMNS]}
RulePtr parse_dequantize(const Setting& argument, bool /*backwards*/) {
  argument.allow_keys({"match", "to", "scheme", "block"});
  const PatternList patterns = PatternList::required(argument.at("match"));
  const DType dtype = parse_dequantized_dtype(argument.at("to"));
  return rule_from([patterns, dtype, given = parse_scheme(argument)](Scope& scope) {
    const std::optional<Quantization> scheme = given ? given : stated_scheme(scope);
    Dequantizer dequantizer(scope);
    std::vector<bool> is_used(patterns.patterns().size());
    for (const Quantized& one : dequantizer.find()) {
      bool is_matched = false;
      for (std::size_t i = 0; i < is_used.size(); ++i) {
        const Pattern& pattern = patterns.patterns()[i];
        if (pattern.matches(scope.name(*one.codes)) ||
            pattern.matches(relative_name(one.name(), scope.under())))
          is_matched = is_used[i] = true;
      }
      if (!is_matched) continue;
      if (!scheme) {
        scope.reject(fmt::format(
            "{} is quantised, but no config.json beside it has a quantization_config. State the "
            "scheme in the rule, such as `scheme: fp8, block: [128, 128]`",
            quote(one.codes->name)));
      }
      dequantizer.apply(one, *scheme, dtype, false);
    }
    for (std::size_t i = 0; i < is_used.size(); ++i) {
      const Pattern& pattern = patterns.patterns()[i];
      if (!is_used[i]) scope.matched_nothing(pattern.text(), pattern.place(), "quantised weight");
    }
  });
}

RulePtr dequantize_for_target(PlaceOf place_of) {
  return rule_from([place_of = std::move(place_of)](Scope& scope) {
    Dequantizer dequantizer(scope);
    std::vector<Quantized> wanted;
    bool is_needed = false;
    for (const Quantized& one : dequantizer.find()) {
      if (one.scales.empty()) continue;
      const WeightPlace place = place_of(one.name(), one.scales[0]->name);
      if (place != WeightPlace::for_stored) wanted.push_back(one);
      is_needed = is_needed || place == WeightPlace::for_values;
    }
    if (wanted.empty()) return;
    std::optional<Quantization> scheme;
    try {
      scheme = stated_scheme(scope);
    } catch (const Error&) {
      // The target may want none of them. If it does, matching the names will fail.
      if (is_needed) throw;
    }
    if (!scheme) return;
    for (const Quantized& one : wanted) dequantizer.apply(one, *scheme, DType::bfloat16, true);
  });
}

}  // namespace shardwright
