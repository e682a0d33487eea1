#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/store/store.h"
#include "shard/tree.h"

// Whether the weights of an export fit the configuration that they are given.
namespace shardwright::hf {

/// The dtype that a configuration should name in place of `stated`, or nothing if that one fits.
/// Matrices decide, since 16-bit models keep norms in float32. Quantised weights decide nothing.
std::optional<DType> better_dtype(const std::vector<NamedEntry>& tensors, DType stated);

/// The tensors of the Transformers model in `folder`; none if it has no weights that can be read.
std::vector<NamedEntry> weights_in(Store& files, const std::string& folder);

/// Their names, which an index gives even where the weights were not downloaded.
std::set<std::string> weight_names_in(Store& files, const std::string& folder);

/// Whether `tensors` follow another scheme of names than a model whose weights have these `names`.
bool are_named_otherwise(const std::vector<NamedEntry>& tensors,
                         const std::set<std::string>& names);

/// A prefix that hides all of `tensors` from from_pretrained(), going by the `names` of a model's
/// weights and the text of its configuration. Empty unless those prove it.
std::string hiding_prefix(const std::vector<NamedEntry>& tensors,
                          const std::set<std::string>& names, std::string_view config);

}  // namespace shardwright::hf
