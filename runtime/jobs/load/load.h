#pragma once

// runtime/jobs/load/ fills a target from a checkpoint. It may use all below jobs/, and the jobs
// that open and save. Start with load_catalog(): it opens the checkpoint, applies the policy,
// matches names, has the ranks agree that nothing is amiss, and only then writes to the target.

#include <shardwright/checkpoint.h>

#include "formats/store/stores.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

class Job;

/// Ends the message of a load that failed after it had begun to write.
inline constexpr std::string_view kPartlyOverwritten = "\nThe target is partly overwritten.";

/// Gets this rank's report once the names have matched, and may throw before a byte changes.
/// If a load fails earlier, but has filled tensors for a hook, it gets an empty report.
using BeforeWriting = std::function<void(const LoadReport&)>;

/// Collective. Loads from the catalog that `open`, which is collective too, gives. Messages call it
/// `path`.
LoadReport load_catalog(Stores stores, const std::function<Catalog(Job&)>& open,
                        const Target& target, const std::string& path, const LoadOptions& options,
                        const BeforeWriting& before_writing = {});

/// Collective. load(), through given stores.
LoadReport load_target(Stores stores, const Target& target, const std::string& path,
                       const LoadOptions& options, const BeforeWriting& before_writing = {});

/// A target with the names of the tensors of `root`, each replaced by `make(name, entry)`. Tied
/// names stay tied, and plain values that stand beside tensors in dicts are left out.
Dict target_like(const Value& root,
                 const std::function<Value(const std::string&, const EntryPtr&)>& make);

}  // namespace shardwright
