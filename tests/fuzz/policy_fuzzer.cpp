// The input is a policy, which is then applied to a small catalog, forwards and back.

#include <shardwright/policy.h>

#include "runtime/names/policy/policy_rules.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/memory_files.h"

void shardwright::test::fuzz(std::string_view input) {
  const auto tensor = [] {
    return StoredTensor(make_memory_entry(Tensor::empty({4, 2}, DType::float32)));
  };
  Dict weights{{"module.features.0.weight", tensor()},
               {"module.conv.1.bias", tensor()},
               {"module._orig_mod.bn.num_batches_tracked", tensor()}};
  weights.attributes()["_metadata"] = Dict{{"module.conv", Dict{{"version", 1}}}};
  Catalog catalog{Dict{{"state_dict", std::move(weights)},
                       {"model", List{tensor(), 3}},
                       {7, "text"},
                       {"experts", Dict{{"e.0.w", tensor()}, {"e.1.w", tensor()}}}}};
  MemoryFiles files;
  tolerate_errors([&] {
    const Policy policy = Policy::parse(input);
    Catalog changed = policy.rules().apply(std::move(catalog));
    read_entries(files, changed);
    read_entries(files, policy.reversed().rules().apply(std::move(changed)));
  });
}
