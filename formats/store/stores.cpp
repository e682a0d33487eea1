#include "formats/store/stores.h"

#include "formats/store/forwarding_store.h"

namespace shardwright {

class Stores::Router final : public ForwardingStore {
 public:
  explicit Router(Store& for_files) : ForwardingStore(for_files) {}

  void refresh() override {
    if (cache) cache->refresh();
  }

  std::optional<ListingCache> cache;

 private:
  Store& behind(const std::string& path) override {
    if (!is_url(path)) return ForwardingStore::behind(path);
    return cache ? *cache : remote_store(path);
  }
};

Stores Stores::with_new_cache() const {
  Stores result = *this;
  result.router_ = std::make_shared<Router>(for_files_ != nullptr ? *for_files_ : posix_store());
  result.router_->cache.emplace();
  return result;
}

Stores Stores::with_files_through(Store& store) const {
  Stores result = *this;
  (only_ != nullptr ? result.only_ : result.for_files_) = &store;
  return result.with_new_cache();
}

ListingCache& Stores::cache() const { return *router_->cache; }

Store& Stores::files() const {
  // Never destroyed, since saves also end at exit.
  static auto* const uncached = new Router(posix_store());
  if (only_ != nullptr) return *only_;
  return router_ ? *router_ : *uncached;
}

}  // namespace shardwright
