#include "formats/common/publish/progress_log.h"

#include <algorithm>
#include <ctime>
#include <thread>

#include "formats/common/publish/publication.h"
#include "formats/store/urls.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kProgressSuffix = "progress";

std::vector<std::uint64_t> writes_with_progress(const std::vector<std::string>& names) {
  std::vector<std::uint64_t> ids;
  for (const std::string& name : names) {
    const std::optional<std::uint64_t> id = HiddenFiles::owner_of(name);
    if (id && name == HiddenFiles::name(*id, kProgressSuffix)) ids.push_back(*id);
  }
  return ids;
}

}  // namespace

ProgressLog::ProgressLog(Store& files, const std::string& directory, std::uint64_t id, Label label)
    : files_(files),
      hidden_(std::make_shared<HiddenFiles>(directory, id)),
      folder_(hidden_->path(kProgressSuffix)),
      label_(std::move(label)) {}

std::string ProgressLog::path_of(const std::string& name) const {
  return path_inside(folder_, name, folder_);
}

std::vector<std::string> ProgressLog::listed_names() const {
  files_.refresh();
  if (!is_url(folder_) && files_.kind(folder_) != PathKind::directory) return {};
  return without_bookkeeping(files_.list(folder_));
}

// Nothing unless it follows the records that have been read or written so far.
std::optional<std::string> ProgressLog::read_record(const std::string& name) {
  const auto file = files_.open(path_of(name));
  const std::string bytes = file->read_string(0, file->size());
  std::string record = bytes.substr(std::min(bytes.size(), sizeof sum_));
  const std::uint32_t sum = crc32_of(bytes_of(name + record), sum_);
  if (!bytes.starts_with(object_bytes(sum))) return std::nullopt;
  sum_ = sum;
  names_.push_back(name);
  return record;
}

// The names sort by their numbers, and no two writes would choose the same.
void ProgressLog::write_record(std::string_view record) {
  const std::string name = fmt::format("{:08}-{}", names_.size(), id_text(random_id()));
  names_.push_back(name);
  sum_ = crc32_of(bytes_of(record), crc32_of(bytes_of(name), sum_));
  write_new_file(files_, path_of(name), encode_fixed(sum_).append(record), /*sync=*/false);
  // In a bucket the write's lock has a lease.
  if (!lease_ && !is_url(folder_)) lease_.emplace(files_, path_of(names_[0]), "");
}

std::optional<ProgressLog::Label> ProgressLog::read_label() try {
  const std::vector<std::string> listed = listed_names();
  const std::optional<std::string> record = listed.empty() ? std::nullopt : read_record(listed[0]);
  if (!record) return std::nullopt;
  BinaryReader in(*record, folder_);
  return Label{std::string(in.text()), std::string(in.text())};
} catch (const Error&) {
  return std::nullopt;  // It is another user's, or it is just being removed.
}

void ProgressLog::append(std::string_view record) {
  if (empty()) {
    files_.make_directories(folder_);
    BinaryWriter label;
    label.text(label_.file);
    label.text(label_.format);
    write_record(label.bytes());
  } else if (!is_own()) {
    refuse_lost();
  }
  write_record(record);
}

bool ProgressLog::has_only_own_records(const std::vector<std::string>& listed) const {
  return std::ranges::includes(names_, listed);
}

bool ProgressLog::is_own() const {
  const std::vector<std::string> listed = listed_names();
  return !listed.empty() && listed[0] == names_[0] && has_only_own_records(listed);
}

void ProgressLog::refuse_lost() const {
  fail<IoError>(
      "{}: this write was stopped or cut off for so long that another has taken it over, or its "
      "hidden files have been removed",
      printable(hidden_->directory()));
}

// This removes the first record and then looks for a claim, while claim() adds a record and then
// looks for the first. So at least one of the two sees the other.
void ProgressLog::remove() {
  if (empty()) return;
  if (!is_own()) refuse_lost();
  lease_.reset();
  files_.remove(path_of(names_[0]));
  if (!has_only_own_records(listed_names())) refuse_lost();
  std::vector<std::string> rest = std::exchange(names_, {});
  rest.erase(rest.begin());
  for (std::string& name : rest) name = path_of(name);
  remove_files(files_, rest);
  if (!is_url(folder_)) remove_quietly(files_, {folder_});
}

bool ProgressLog::leave() noexcept try {
  lease_.reset();
  hidden_->give_up();
  if (!is_own()) return false;
  hidden_->unlock(files_);
  return true;
} catch (const std::exception&) {
  return true;  // The lock stays, as after a kill.
}

std::int64_t ProgressLog::last_sign_of_life() const {
  const std::string leased = is_url(folder_) ? hidden_->path("lock") : path_of(names_[0]);
  files_.refresh();
  files_.open(leased);  // That makes NFS ask the server.
  // Some mounts keep no times but those of new files.
  const std::int64_t renewed = files_.examine(leased).modified;
  return is_url(folder_) ? renewed : std::max(renewed, last_change_in(files_, folder_));
}

// The clock that dates the files may differ from this host's.
std::int64_t ProgressLog::time_of_storage() const {
  const std::string probe = hidden_->path("time-" + id_text(random_id()));
  write_new_file(files_, probe, "now", /*sync=*/false);
  const std::int64_t now = files_.examine(probe).modified;
  files_.remove(probe);
  return now;
}

// A write on another host would otherwise count as running for an hour, and a job that is queued
// again mostly starts sooner than that.
bool ProgressLog::await_end(const std::function<void()>& pulse) {
  using namespace std::chrono_literals;
  // A bucket's times are known here only to a second or so. Renewals are further apart.
  constexpr std::int64_t kLeastRenewal = 4;
  const auto is_locked = [&] {
    return files_.lock(hidden_->path("lock"), /*creates=*/false).state == Lock::State::busy;
  };
  if (hidden_->take_over(files_, /*has_more_than_lock=*/true)) return true;
  if (is_locked() && hidden_->shares_locks(files_)) return false;
  const std::int64_t seen = last_sign_of_life();
  const std::int64_t age = (is_url(folder_) ? std::time(nullptr) : time_of_storage()) - seen;
  const auto lapse = std::chrono::steady_clock::now() +
                     std::chrono::seconds(Lease::kTermSeconds + 1 - std::max<std::int64_t>(age, 0));
  while (std::chrono::steady_clock::now() < lapse) {
    for (int i = 0; i < 10; ++i) {
      pulse();
      std::this_thread::sleep_for(100ms);
    }
    if (hidden_->take_over(files_, /*has_more_than_lock=*/true)) return true;
    if (last_sign_of_life() >= seen + kLeastRenewal) return false;
  }
  return !is_locked();
}

// `seen` are the records from before the wait. Any other is the work of a write that is running.
bool ProgressLog::claim(const std::vector<std::string>& seen) {
  const DirectoryLock lock(files_, hidden_->directory());
  if (listed_names() != seen) return false;
  if (!is_url(folder_)) hidden_->unlock(files_);
  hidden_->lock(files_);
  // The checkpoint must not come to be another user's, who could go on writing to it.
  if (files_.permissions(path_of(seen[0])).owner != files_.permissions(hidden_->path("lock")).owner)
    return false;
  for (std::size_t i = 1; i < seen.size(); ++i) {
    const std::optional<std::string> record =
        names_.size() == i ? read_record(seen[i]) : std::nullopt;
    if (record) {
      contents_ += *record;
    } else {
      files_.remove(path_of(seen[i]));
    }
  }
  write_record("");
  return is_own();
}

std::unique_ptr<ProgressLog> ProgressLog::take_over(Store& files, const std::string& directory,
                                                    const Label& label,
                                                    const std::function<void()>& pulse) {
  std::vector<std::string> names;
  try {
    names = HiddenFiles::names_in(files, directory);
  } catch (const IoError&) {
    // It may not exist yet, or a user may be allowed to write to it and not to list it.
    if (is_url(directory)) throw;
  }
  std::vector<std::pair<std::vector<std::string>, std::unique_ptr<ProgressLog>>> found;
  for (const std::uint64_t id : writes_with_progress(names)) {
    auto log = std::make_unique<ProgressLog>(files, directory, id, label);
    if (log->read_label() == label) found.emplace_back(log->listed_names(), std::move(log));
  }
  std::ranges::sort(found, std::greater(), [](const auto& one) { return one.first.size(); });
  for (auto& [seen, log] : found) {
    try {
      if (!seen.empty() && log->await_end(pulse) && log->claim(seen)) return std::move(log);
    } catch (const IoError&) {
      continue;  // It is another user's, or its write has just finished.
    }
  }
  return nullptr;
}

std::vector<std::string> ProgressLog::spare_others(Store& files, const std::string& directory,
                                                   std::string_view file,
                                                   std::vector<std::string> names) {
  constexpr std::int64_t kWeekSeconds = std::int64_t{7} * 24 * 3600;
  for (const std::uint64_t id : writes_with_progress(names)) {
    ProgressLog log(files, directory, id, {});
    const std::optional<Label> label = log.read_label();
    if (!label || label->file == file) continue;
    try {
      if (std::time(nullptr) - last_change_in(files, log.folder_) > kWeekSeconds) continue;
    } catch (const IoError&) {
      // Its write is just finishing.
    }
    std::erase_if(names,
                  [&](const std::string& name) { return HiddenFiles::owner_of(name) == id; });
  }
  return names;
}

}  // namespace shardwright
