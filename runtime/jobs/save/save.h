#pragma once

#include <functional>

#include <shardwright/checkpoint.h>

#include "runtime/jobs/write/write_job.h"

namespace shardwright {

/// A save, with the door and the writer that it goes through.
struct SaveTask {
  /// Must outlast the save.
  Store& files;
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

/// Collective. convert() through a given door.
SaveReport convert_checkpoint(Store& files, const std::string& source,
                              const std::string& destination, const ConvertOptions& options);

}  // namespace shardwright
