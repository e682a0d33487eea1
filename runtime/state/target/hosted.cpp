#include "runtime/state/target/hosted.h"

#include "shard/fail.h"

namespace shardwright {

Dict HostedModule::state_dict() {
  fail<UsageError>("a module cannot stand inside a value that is replaced as a whole");
}

void HostedModule::load_state_dict(const Dict& /*state*/) { state_dict(); }

}  // namespace shardwright
