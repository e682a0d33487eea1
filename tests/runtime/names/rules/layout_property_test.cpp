// Random chains of layout rules and computed entries, through the planner and the engine, against
// index arithmetic on whole tensors.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>

#include <shardwright/checkpoint.h>

#include "shard/geometry.h"
#include "tests/support/dice.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

struct Array {
  Array() = default;
  Array(Shape sizes, const std::function<std::int32_t(Shape)>& element) : shape(std::move(sizes)) {
    for (std::int64_t flat = 0; flat < numel(shape); ++flat) {
      Shape index = row_major_strides(shape);
      for (std::size_t d = 0; d < shape.size(); ++d) index[d] = flat / index[d] % shape[d];
      values.push_back(element(index));
    }
  }
  std::int32_t at(const Shape& index) const {
    return values.at(dot(index, row_major_strides(shape)));
  }

  Shape shape;
  std::vector<std::int32_t> values;
};

using Arrays = std::map<std::string, Array>;

Shape with(Shape shape, std::size_t dim, std::int64_t size) {
  shape[dim] = size;
  return shape;
}

// Adds rules one by one, and does to its arrays what each should.
class Chain {
 public:
  Chain(Dice& dice, Arrays start) : arrays(std::move(start)), dice_(dice) {}

  void extend() {
    const std::string name =
        std::next(arrays.begin(), dice_.between(0, static_cast<int>(arrays.size()) - 1))->first;
    const Array old = arrays.at(name);
    if (old.shape.empty()) return reshape(name, old);
    const std::size_t dim = dice_.between(0, static_cast<int>(old.shape.size()) - 1);
    switch (dice_.between(0, 9)) {
      case 0:
        return permute(name, old);
      case 1:
        return transpose(name, old, dim);
      case 2:
        return rotary(name, old);
      case 3:
        return pad(name, old, dim);
      case 4:
        return split(name, old, dim);
      case 5:
        return concat_with_itself(name, old, dim);
      case 6:
        return restack(name, old, dim);
      case 7:
        return dice_.one_in(3) ? slice(name, old, dim) : permute(name, old);
      default:
        return reshape(name, old);
    }
  }

  Arrays arrays;
  std::string yaml = "rules:\n";
  bool is_reversible = true;

 private:
  template <class... Args>
  void add(fmt::format_string<Args...> rule, Args&&... args) {
    yaml += "- " + fmt::format(rule, std::forward<Args>(args)...) + "\n";
  }
  std::string fresh() { return "t" + std::to_string(count_++); }
  std::int64_t divisor_of(std::int64_t size) {
    std::int64_t divisor = dice_.between(1, static_cast<int>(std::min<std::int64_t>(size, 12)));
    while (size % divisor != 0) --divisor;
    return divisor;
  }

  void reorder(const std::string& name, const Array& old, const Shape& order) {
    Shape shape;
    for (const std::int64_t dim : order) shape.push_back(old.shape[dim]);
    arrays[name] = {shape, [&](Shape index) {
                      for (std::size_t d = 0; const std::int64_t i : Shape(index))
                        index[order[d++]] = i;
                      return old.at(index);
                    }};
  }
  void permute(const std::string& name, const Array& old) {
    Shape order;
    for (int d = 0; d < std::ssize(old.shape); ++d)
      order.insert(order.begin() + dice_.between(0, d), d);
    add("permute: {{match: {}, dims: {}}}", name, to_string(order));
    reorder(name, old, order);
  }
  void transpose(const std::string& name, const Array& old, std::size_t dim) {
    Shape order(old.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[dim], order.back());
    add("transpose: {{match: {}, dims: [{}, -1]}}", name, dim);
    reorder(name, old, order);
  }
  void reshape(const std::string& name, const Array& old) {
    Shape shape{numel(old.shape)};
    for (int cuts = dice_.between(0, 3); cuts > 0; --cuts) {
      const std::int64_t size = divisor_of(shape.back());
      shape.back() /= size;
      shape.insert(shape.end() - 1, size);
    }
    add("reshape: {{match: {}, from: {}, to: {}}}", name, to_string(old.shape), to_string(shape));
    arrays[name].shape = shape;
  }
  void rotary(const std::string& name, const Array& old) {
    if (old.shape[0] % 2 != 0) return;
    const std::int64_t heads = divisor_of(old.shape[0] / 2);
    const std::int64_t size = old.shape[0] / heads;
    add("rotary: {{match: {}, heads: {}, to: halves}}", name, heads);
    arrays[name] = {
        old.shape, [&](const Shape& index) {
          const std::int64_t row = index[0] % size;
          return old.at(with(index, 0, index[0] - row + 2 * (row % (size / 2)) + row / (size / 2)));
        }};
  }
  void pad(const std::string& name, const Array& old, std::size_t dim) {
    const std::int64_t size = old.shape[dim];
    const std::int64_t unit = dice_.between(1, 4);
    const bool repeats = dice_.one_in(2);
    add("pad: {{match: {}, dim: {}, from: {}, multiple_of: {}, with: {}}}", name, dim, size, unit,
        repeats ? "last" : "zeros");
    arrays[name] = {with(old.shape, dim, (size + unit - 1) / unit * unit), [&](const Shape& index) {
                      return index[dim] < size ? old.at(index)
                             : repeats         ? old.at(with(index, dim, size - 1))
                                               : 0;
                    }};
  }
  void slice(const std::string& name, const Array& old, std::size_t dim) {
    const int start = dice_.between(0, static_cast<int>(old.shape[dim]) - 1);
    const int stop = dice_.between(start + 1, static_cast<int>(old.shape[dim]));
    add("slice: {{match: {}, dim: {}, start: {}, stop: {}}}", name, dim, start, stop);
    arrays[name] = {with(old.shape, dim, stop - start), [&](const Shape& index) {
                      return old.at(with(index, dim, index[dim] + start));
                    }};
    is_reversible = false;
  }
  void split(const std::string& name, const Array& old, std::size_t dim) {
    const std::int64_t groups = divisor_of(old.shape[dim]);
    const std::int64_t run = old.shape[dim] / groups;
    if (run < 2) return;
    const std::int64_t first = dice_.between(1, static_cast<int>(run) - 1);
    const std::array names{fresh(), fresh()};
    add("split: {{from: {}, to: [{}, {}], dim: {}, groups: {}, parts: [{}, {}]}}", name, names[0],
        names[1], dim, groups, first, run - first);
    arrays.erase(name);
    for (const int part : {0, 1}) {
      const std::int64_t size = part == 0 ? first : run - first;
      arrays[names[part]] = {
          with(old.shape, dim, groups * size), [&](const Shape& index) {
            return old.at(
                with(index, dim, index[dim] / size * run + part * first + index[dim] % size));
          }};
    }
  }
  void concat_with_itself(const std::string& name, const Array& old, std::size_t dim) {
    const std::string other = fresh();
    const std::int64_t groups = divisor_of(old.shape[dim]);
    const std::int64_t run = old.shape[dim] / groups;
    add("tie: {{from: {}, to: {}}}", name, other);
    add("concat: {{from: [{0}, {1}], to: {0}, dim: {2}, groups: {3}, parts: [1, 1]}}", name, other,
        dim, groups);
    arrays[name] = {
        with(old.shape, dim, 2 * old.shape[dim]), [&](const Shape& index) {
          return old.at(with(index, dim, index[dim] / (2 * run) * run + index[dim] % run));
        }};
  }
  // Takes an axis apart, and stacks it again elsewhere.
  void restack(const std::string& name, const Array& old, std::size_t dim) {
    Shape order(old.shape.size());
    std::iota(order.begin(), order.end(), 0);
    order.erase(order.begin() + std::ptrdiff_t(dim));
    const int place = dice_.between(0, static_cast<int>(order.size()));
    order.insert(order.begin() + place, static_cast<std::int64_t>(dim));
    add("unstack: {{from: {0}, to: '{0}.{{n}}', dim: {1}}}", name, dim);
    add("stack: {{from: '{0}.{{n}}', to: {0}, dim: {1}}}", name, place);
    reorder(name, old, order);
  }

  Dice& dice_;
  int count_ = 0;
};

Sharding random_sharding(Dice& dice, const Shape& shape, const Mesh& mesh) {
  std::vector<Placement> placements(2);
  for (Placement& placement : placements) {
    if (!shape.empty() && !dice.one_in(4))
      placement = Shard{dice.between(0, static_cast<int>(shape.size()) - 1)};
  }
  return {mesh, placements};
}

// Loads each rank's slices in turn.
void expect_slices(Dice& dice, const std::string& path, const Policy& policy, const Arrays& arrays,
                   const std::string& adapter = {}) {
  const Mesh mesh({dice.between(1, 2), dice.between(1, 3)});
  std::map<std::string, Sharding> shardings;
  for (const auto& [name, array] : arrays)
    shardings.emplace(name, random_sharding(dice, array.shape, mesh));
  for (const int rank : mesh.ranks()) {
    Dict target;
    for (const auto& [name, array] : arrays)
      target[name] = ShardedTensor::zeros(array.shape, DType::int32, shardings.at(name), rank);
    load(target, path,
         {.policy = policy, .memory = 1 << 20, .threads = dice.between(1, 3), .adapter = adapter});
    for (const auto& [name, array] : arrays) {
      const LocalShard& shard = target.at(name).as<ShardedTensor>().local_shards()[0];
      const Array expected(shard.box.shape, [&, &whole = array](Shape index) {
        std::ranges::transform(index, shard.box.offset, index.begin(), std::plus());
        return whole.at(index);
      });
      const auto* found = reinterpret_cast<const std::int32_t*>(shard.tensor.data());
      ASSERT_EQ(std::vector(found, found + shard.tensor.numel()), expected.values)
          << name << " on rank " << rank;
    }
  }
}

TEST(LayoutRules, RandomChainsGiveWhatWholeTensorsDoAndRunBackwards) {
  const Scratch scratch;
  for (int seed = 0; seed < 250 && !HasFailure(); ++seed) {
    Dice dice(seed);
    Shape shape(dice.between(1, 3));
    for (std::int64_t& size : shape)
      size = dice.one_of({1, 2, 3, 4, 6, 7, 8, 12, shape.size() < 3 ? 40 : 5});
    std::int32_t next = 0;
    Arrays start{{"w", {shape, [&](const Shape&) { return ++next; }}}};
    Chain chain(dice, start);
    for (int rules = dice.between(1, 7); rules > 0; --rules) chain.extend();
    SCOPED_TRACE(fmt::format("seed {}, w {}\n{}", seed, to_string(shape), chain.yaml));

    const auto convert_at_random = [&](const std::string& from, const std::string& to,
                                       const Policy& policy) {
      convert(from, to,
              {SaveOptions{.format = dice.one_of({"hdf5", "dcp", "torch", "safetensors"}),
                           .sync = false,
                           .threads = 1},
               policy, dice.between(1, 3)});
    };
    const std::string stem = scratch.path(std::to_string(seed));
    save({{"w", Tensor::from_blob(start["w"].values.data(), shape, DType::int32)}}, stem + ".pt",
         {.sync = false});
    convert_at_random(
        stem + ".pt", stem,
        Policy::parse(fmt::format("shard: [{{match: w, dim: {}}}]", seed % shape.size())));
    const Policy policy = Policy::parse(chain.yaml);
    expect_slices(dice, stem, policy, chain.arrays);
    if (!chain.is_reversible) continue;
    convert_at_random(stem, stem + "-forward", policy);
    expect_slices(dice, stem + "-forward", policy.reversed(), start);
  }
}

// Small integers, so that all arithmetic on them is exact.
Array small_numbers(Dice& dice, const Shape& shape) {
  return {shape, [&](const Shape&) { return dice.between(-7, 7); }};
}

Tensor tensor_of(Array& array) {
  return Tensor::from_blob(array.values.data(), array.shape, DType::int32);
}

// Saves the numbers in the dtypes that `casts` gives them, in any format.
void save_cast(Dice& dice, const Dict& state, const std::string& path, const std::string& casts) {
  save(state, path + ".int", {.format = "torch", .sync = false});
  convert(
      path + ".int", path,
      {SaveOptions{.format = dice.one_of({"hdf5", "dcp", "torch", "safetensors"}), .sync = false},
       Policy::parse("rules: " + casts), dice.between(1, 3)});
}

// Saves "m.weight" with its scales, and returns its values.
Array save_quantized(Dice& dice, const Shape& shape, const Shape& block, const std::string& path) {
  const auto block_of = [&](Shape index, int more) {
    for (const std::size_t d : {0, 1}) {
      std::int64_t& at = index[index.size() - 2 + d];
      at = (at + more * (block[d] - 1)) / block[d];
    }
    return index;
  };
  Array codes = small_numbers(dice, shape);
  Array scales = small_numbers(dice, block_of(shape, 1));
  save_cast(dice, {{"m.weight", tensor_of(codes)}, {"m.weight_scale_inv", tensor_of(scales)}}, path,
            "[cast: {match: m.weight, to: float8_e4m3fn}, cast: {match: '*_inv', to: float16}]");
  return {shape,
          [&](const Shape& index) { return codes.at(index) * scales.at(block_of(index, 0)); }};
}

// Saves an adapter for the module "m", and returns its weight with that merged.
Array save_adapter(Dice& dice, const Array& weight, const std::string& folder) {
  const int rank = dice.between(1, 5);
  Array a = small_numbers(dice, {rank, weight.shape[1]});
  Array b = small_numbers(dice, {weight.shape[0], rank});
  std::filesystem::create_directory(folder);
  std::ofstream(folder + "/adapter_config.json")
      << fmt::format(R"({{"peft_type": "LORA", "r": {}, "lora_alpha": {}}})", rank, 2 * rank);
  save({{"m.lora_A.weight", tensor_of(a)}, {"m.lora_B.weight", tensor_of(b)}},
       folder + "/adapter_model.safetensors",
       {.sync = false, .policy = Policy::parse("rules: [cast: {match: '*', to: bfloat16}]")});
  return {weight.shape, [&](const Shape& index) {
            std::int32_t sum = weight.at(index);
            for (int k = 0; k < rank; ++k)
              sum += 2 * b.values[index[0] * rank + k] * a.values[k * a.shape[1] + index[1]];
            return sum;
          }};
}

// The rules are views of computed entries in a load, and the inputs of computed entries in an
// average.
TEST(LayoutRules, RandomChainsComposeWithComputedEntries) {
  const Scratch scratch;
  for (int seed = 0; seed < 75 && !HasFailure(); ++seed) {
    Dice dice(seed);
    Shape shape(dice.between(2, 3));
    for (std::int64_t& size : shape) size = dice.one_of({1, 2, 3, 4, 6, 7, 12, 18, 35});
    // Too large for one tile.
    if (seed % 25 == 0) shape = {96, 1400};
    const Shape block{dice.between(1, 9), dice.between(1, 9)};
    const std::string stem = scratch.path(std::to_string(seed));
    Array weight = save_quantized(dice, shape, block, stem);
    const std::string adapter = shape.size() == 2 && !dice.one_in(3) ? stem + "-lora" : "";
    if (!adapter.empty()) weight = save_adapter(dice, weight, adapter);
    Chain chain(dice, {{"w", weight}});
    chain.yaml += fmt::format(
        "- dequantize: {{match: '*', to: float32, scheme: fp8, block: {}}}\n"
        "- rename: {{from: m.weight, to: w}}\n",
        to_string(block));
    for (int rules = dice.between(0, 5); rules > 0; --rules) chain.extend();
    SCOPED_TRACE(fmt::format("seed {}, w {}, {}\n{}", seed, to_string(shape), adapter, chain.yaml));

    const std::string to_integers = "- cast: {match: '*', to: int32}";
    expect_slices(dice, stem, Policy::parse(chain.yaml + to_integers), chain.arrays, adapter);
    const ConvertOptions how{.output = SaveOptions{.sync = false, .memory = 1 << 20},
                             .policy = Policy::parse(chain.yaml),
                             .shards = dice.between(1, 3),
                             .adapter = adapter};
    average({stem, stem, stem}, stem + "-mean", {how, {3, -1, 5}});
    expect_slices(dice, stem + "-mean", Policy::parse("rules:\n" + to_integers), chain.arrays);
  }
}

}  // namespace
}  // namespace shardwright::test
