#include <shardwright/checkpointer.h>

#include "runtime/checkpointer/run.h"

namespace shardwright {

Checkpointer::Checkpointer(const std::string& folder, const CheckpointerOptions& options)
    : run_(std::make_shared<Run>(Stores(), folder, options)) {}

Resumption Checkpointer::resume(Dict& state, const ResumeOptions& options) {
  return run_->resume(state, options);
}

SaveReport Checkpointer::save(std::int64_t step, const Dict& state) {
  return run_->save(step, state);
}

PendingSave Checkpointer::async_save(std::int64_t step, const Dict& state) {
  return run_->async_save(step, state);
}

void Checkpointer::wait() { run_->wait(); }

void Checkpointer::drain() { run_->drain(); }

std::vector<std::int64_t> Checkpointer::steps() const { return run_->steps(); }

}  // namespace shardwright
