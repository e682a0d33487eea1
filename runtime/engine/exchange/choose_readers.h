#pragma once

#include "runtime/engine/exchange/stripe_readers.h"
#include "runtime/group/communicator.h"

namespace shardwright {

// Both are collective, and must come straight after a collective. `own` is this rank's request.

/// Whether all ranks together read clearly less if each stripe of `stripe_size` bytes is read once,
/// than if each rank reads on its own.
bool sharing_pays(Communicator& group, const StripeRequest& own, std::int64_t stripe_size);

/// Who reads the stripes that this rank wants. Throws IoError for a wanted file that no rank sees.
StripeReaders choose_readers(Communicator& group, StripeRequest own);

}  // namespace shardwright
