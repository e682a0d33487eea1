#include "formats/common/publish/replacement.h"

#include <algorithm>
#include <set>

#include "formats/common/publish/name_lists.h"
#include "formats/common/publish/replacement_places.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {

void Replacement::note_files(const Formats& formats, Store& files, const HiddenFiles& hidden,
                             const std::vector<std::string>& names) {
  std::set<std::string_view> old(leaving.begin(), leaving.end());
  old.insert(data_files.begin(), data_files.end());
  bystanders = names_where(names, [&](std::string_view name) {
    return !old.contains(name) && formats.entry_point(name) != EntryPoint::no;
  });
  known.add(files, hidden.directory(),
            names_where(names, [&](std::string_view name) { return old.contains(name); }));
  known.add(files, hidden.path(kStagingSuffix), arriving);
}

void Replacement::store(Store& files, const HiddenFiles& hidden, bool sync) const {
  BinaryWriter out;
  out.text(old_index);
  for (const auto* names : {&leaving, &arriving, &data_files, &bystanders})
    encode_names(out, *names);
  known.encode(out);
  write_new_file(files, hidden.path(kPlanSuffix), out.bytes(), sync);
}

// No file is moved before the plan is whole, so a torn one counts as none.
std::optional<Replacement> Replacement::stored(Store& files, const HiddenFiles& hidden) try {
  constexpr std::int64_t kLongestPlan = std::int64_t{64} << 20;
  const std::string path = hidden.path(kPlanSuffix);
  if (files.kind(path) != PathKind::file) return std::nullopt;
  const auto file = files.open(path);
  const std::string bytes = file->read_string(0, std::min(file->size(), kLongestPlan));
  BinaryReader in(bytes, path);
  Replacement plan;
  plan.old_index = in.text();
  for (auto* names : {&plan.leaving, &plan.arriving, &plan.data_files}) *names = decode_names(in);
  if (in.done()) return plan;  // Version 0.1 stored no more.
  plan.bystanders = decode_names(in);
  plan.known = KnownFiles::decode(in);
  return plan;
} catch (const FormatError&) {
  return std::nullopt;
} catch (const IoError&) {
  files.refresh();
  if (files.kind(hidden.path(kPlanSuffix)) != PathKind::missing) throw;
  return std::nullopt;  // Its write has just finished.
}

void Replacement::carry_out(Store& files, const HiddenFiles& hidden, const DirectoryLock& lock,
                            bool sync) const {
  const ReplacementPlaces places(files, hidden);
  // The syncs keep a power cut from showing either index beside the other checkpoint's files.
  const auto sync_home = [&] {
    if (sync) files.sync_directory(places.home);
  };
  store(files, hidden, sync && !leaving.empty());
  if (!leaving.empty()) {
    files.make_directories(places.aside);
    if (sync) files.sync_directory(places.staging);
    sync_home();
  }
  if (!leaving.empty()) {
    places.move(leaving.front(), places.home, places.aside);
    sync_home();
    places.move_all(std::span(leaving).subspan(1), places.home, places.aside);
  }
  places.move_all(std::span(arriving).first(arriving.size() - 1), places.staging, places.home);
  sync_home();
  lock.require_held();
  places.move(arriving.back(), places.staging, places.home, arriving.back() == old_index);
  sync_home();
}

}  // namespace shardwright
