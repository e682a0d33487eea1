#pragma once

#include <memory>
#include <string>

#include <shardwright/value.h>

namespace shardwright {

struct TorchWriterOptions {
  /// Whether an existing file may be replaced. It stays whole until finish().
  bool overwrite = false;
  /// Whether finish() waits until the data is on the disk.
  bool sync = true;
};

/// Writes a dict that `torch.load` can read, item by item, while the program runs. Nothing here is
/// collective, and one thread at a time may use a writer. The file appears with finish(); a writer
/// that is destroyed before that, or has failed to write, leaves none.
class TorchWriter {
 public:
  explicit TorchWriter(const std::string& path, const TorchWriterOptions& options = {});
  TorchWriter(TorchWriter&&) noexcept;
  TorchWriter& operator=(TorchWriter&&) noexcept;
  ~TorchWriter();

  /// Adds an item under a new key. The value may be a tree of plain values, Tensors on any device
  /// and Stateful objects. Its tensors are written before this returns, and are not kept.
  ///
  /// As in `torch.save`, a view brings all the memory of its base, which is written once and shared
  /// again on loading. If a view's elements have changed since then, it is written anew, alone.
  void add(const Value& key, const Value& value);
  /// Adds an empty dict, which takes the items that follow, until close_dict().
  void open_dict(const Value& key);
  void close_dict();
  /// Closes any open dicts, and publishes the file.
  void finish();

 private:
  class State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace shardwright
