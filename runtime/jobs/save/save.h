#pragma once

#include <functional>

#include <shardwright/checkpoint.h>

#include "runtime/jobs/write/write_job.h"

namespace shardwright {

/// A save, with the stores and the writer that it goes through.
struct SaveTask {
  Stores stores;
  /// Called once, before the save's function returns.
  std::function<Dict()> state;
  std::string path;
  SaveOptions options;
  /// If none, that of the options' format.
  MakeWriter make_writer;
};

/// Collective. save() and async_save().
SaveReport save_now(const SaveTask& task);
PendingSave save_behind(const SaveTask& task);

/// Collective. convert() through given stores.
SaveReport convert_checkpoint(Stores stores, const std::string& source,
                              const std::string& destination, const ConvertOptions& options);

}  // namespace shardwright
