#include "runtime/engine/local/open_files.h"

#include <algorithm>

#include "runtime/engine/local/decoder_cache.h"
#include "shard/fail.h"

namespace shardwright {

OpenFiles::OpenFiles(Stores stores, std::int64_t decoder_memory)
    : stores_(stores), decoders_(std::make_shared<DecoderCache>(decoder_memory)) {}

std::shared_ptr<const File> OpenFiles::get(const SourceFile& source) {
  std::shared_ptr<const File> file;
  try {
    file = get_stored(source);
  } catch (const IoError&) {
    require_still_there(stores_.files(), source.index);  // That is the likelier cause.
    throw;
  }
  if (source.index) require_listed(source);
  return source.encoding ? decoders_->open(std::move(file), *source.encoding) : file;
}

void OpenFiles::require_listed(const SourceFile& source) {
  std::unique_lock lock(mutex_);
  Known& known = known_.at(source.path);
  if (known.is_listed) return;
  lock.unlock();
  require_still_there(stores_.files(), source.index);
  lock.lock();
  known.is_listed = true;
}

std::shared_ptr<const File> OpenFiles::get_stored(const SourceFile& source) {
  std::unique_lock lock(mutex_);
  Known& known = known_.try_emplace(source.path, Known{source.version}).first->second;
  if (known.file) return known.file;
  lock.unlock();  // Opening may take long, and other threads have other files to open.
  std::shared_ptr<const File> file = stores_.files().open(source.path);
  lock.lock();
  if (known.version != 0 && known.version != file->version()) {
    fail<IoError>("{}: changed while it was being read", printable(source.path));
  }
  if (known.file) return known.file;
  if (open_.size() == kMostOpen) {
    open_.front()->file->require_unchanged();
    open_.front()->file = nullptr;
    open_.pop_front();
  }
  const RequestLimits wanted = file->request_limits();
  request_size_ = std::min(request_size_.load(), wanted.size);
  in_flight_ = std::max(in_flight_.load(), wanted.in_flight);
  merge_gap_ = std::max(merge_gap_.load(), wanted.merge_gap);
  known = {file->version(), file, known.is_listed};
  open_.push_back(&known);
  return file;
}

std::vector<std::shared_ptr<const File>> OpenFiles::open_now() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<const File>> files;
  for (const Known* known : open_) files.push_back(known->file);
  return files;
}

std::int64_t OpenFiles::count() {
  const std::lock_guard lock(mutex_);
  return std::ssize(known_);
}

}  // namespace shardwright
