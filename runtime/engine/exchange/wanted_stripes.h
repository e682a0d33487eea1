#pragma once

#include <functional>
#include <map>
#include <set>

#include "formats/store/stores.h"
#include "runtime/engine/exchange/negotiation.h"
#include "runtime/engine/exchange/stripe_readers.h"

namespace shardwright {

/// One rank's pieces of files, cut into stripes that wait to be told their readers.
class WantedStripes {
 public:
  explicit WantedStripes(std::int64_t stripe_size) : stripe_size_(stripe_size) {}

  void add(const Piece& piece);
  /// Comes after the last add(). It also tells which of the `hidden` files this rank sees.
  StripeRequest request(const std::set<std::string>& hidden, Stores stores);
  /// Given the answer to request(), moves out the cuts of the files that `is_shared`.
  std::vector<Assignment> assign(const StripeReaders& readers,
                                 const std::function<bool(const std::string&)>& is_shared);

 private:
  std::int64_t deciding_stripe(const Assignment& cut) const;

  std::int64_t stripe_size_;
  std::map<std::string, std::vector<Assignment>> cuts_;  // By path.
  std::int64_t direct_bytes_ = 0;
};

}  // namespace shardwright
