#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/common/publish/hidden_files.h"

namespace shardwright {

/// What a long write has done so far, so that another can go on from there. It is a hidden folder
/// of the write, with a small file for each record. No record is synced: each has a checksum of
/// itself and of all before it, and the log ends where one is missing or wrong.
///
/// A write that takes the log over also takes the id, and so all files, of the one that ended. It
/// adds a record at once. If the other only seemed to have ended, it sees that record, and then
/// neither commits nor removes anything.
class ProgressLog {
 public:
  /// What a write makes.
  struct Label {
    /// The file's name in the directory, or empty if the checkpoint is a folder.
    std::string file;
    std::string format;
    friend bool operator==(const Label&, const Label&) = default;
  };

  /// Of the write with this id. It has no file until something is appended. `files` must outlive
  /// it.
  ProgressLog(Store& files, const std::string& directory, std::uint64_t id, Label label);

  /// The longest log in the directory whose write has this label and has ended, or null. Where it
  /// takes a lease to tell that, this waits until the lease is renewed or lapses, and calls `pulse`
  /// meanwhile.
  static std::unique_ptr<ProgressLog> take_over(Store& files, const std::string& directory,
                                                const Label& label,
                                                const std::function<void()>& pulse);
  /// After take_over(): the files of that write, locked.
  const std::shared_ptr<HiddenFiles>& hidden() const { return hidden_; }
  /// After take_over(): what was appended, end to end.
  std::string take_contents() { return std::move(contents_); }

  bool empty() const { return names_.empty(); }
  /// Throws IoError if another write has taken the log over or cleared it away. So does remove().
  void append(std::string_view record);
  /// After this no other write can take over, and the log is empty.
  void remove();
  /// Removes the write's lock, so that any host can take over at once. Returns false, and does
  /// nothing, if one has done so already.
  bool leave() noexcept;

  /// `names`, of a directory, without the hidden files of unfinished writes to other destinations
  /// than `file`, unless nobody has come back to them for a week.
  static std::vector<std::string> spare_others(Store& files, const std::string& directory,
                                               std::string_view file,
                                               std::vector<std::string> names);

 private:
  std::string path_of(const std::string& name) const;
  std::vector<std::string> listed_names() const;
  std::optional<std::string> read_record(const std::string& name);
  std::optional<Label> read_label();
  void write_record(std::string_view record);
  std::int64_t last_sign_of_life() const;
  std::int64_t time_of_storage() const;
  bool await_end(const std::function<void()>& pulse);
  bool claim(const std::vector<std::string>& seen);
  bool has_only_own_records(const std::vector<std::string>& listed) const;
  bool is_own() const;
  [[noreturn]] void refuse_lost() const;

  Store& files_;
  std::shared_ptr<HiddenFiles> hidden_;
  std::string folder_;
  Label label_;
  std::string contents_;
  std::vector<std::string> names_;
  std::uint32_t sum_ = 0;
  std::optional<Lease> lease_;
};

}  // namespace shardwright
