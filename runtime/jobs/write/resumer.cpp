#include "runtime/jobs/write/resumer.h"

#include <charconv>
#include <cstdlib>

#include "formats/common/publish/publication.h"
#include "formats/store/paths.h"
#include "runtime/jobs/write/plan_digest.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

constexpr std::string_view kLookingBack = "looking for an earlier conversion";
constexpr std::int64_t kLeastPayload = std::int64_t{256} << 20;
constexpr std::int64_t kLongestStretch = std::int64_t{64} << 20;

NotedProgress progress_in(ProgressLog& log) try {
  return NotedProgress::read(log.take_contents());
} catch (const FormatError&) {
  return {};  // Another release has written it.
}

}  // namespace

std::int64_t Resumer::wished_step() {
  const char* given = std::getenv("SHARDWRIGHT_RESUME_STEP");
  const std::string_view text = given != nullptr ? given : "";
  std::int64_t step = 0;
  if (!text.empty() &&
      (std::from_chars(text.begin(), text.end(), step).ptr != text.end() || step <= 0))
    fail<UsageError>("SHARDWRIGHT_RESUME_STEP is {}, but must be a number of bytes", quote(text));
  return step;
}

bool Resumer::is_worthwhile(std::span<const NamedEntry> tensors, std::int64_t step) {
  std::int64_t lacking = step > 0 ? step : kLeastPayload;
  for (const auto& [name, entry] : tensors) {
    lacking -= numel(entry->shape) * size_of(entry->dtype);
    if (lacking <= 0) return true;
  }
  return false;
}

bool Resumer::take_over(const std::string& directory, const std::string& format) {
  const std::optional<std::uint64_t> id = job_.group().on_root(kLookingBack, [&] {
    const bool is_file = directory == parent_directory(request_.path) && directory != request_.path;
    label_ = {std::string(is_file ? base_name(request_.path) : ""), format};
    log_ = ProgressLog::take_over(files_, directory, label_, [&] { job_.group().pulse(); });
    if (log_) request_.resumed = log_->hidden();
    return log_ ? std::optional(log_->hidden()->id()) : std::nullopt;
  });
  request_.id = id.value_or(request_.id);
  return id.has_value();
}

bool Resumer::begin(RankLayouts& layouts, std::int64_t step) {
  step_ = step;
  // A file that can only be written in order cannot be opened again.
  const bool can_go_on = layouts.writer.preparation.abilities.writes != Abilities::Writes::in_order;
  const PlanDigest plan = can_go_on ? digest_plan(layouts) : PlanDigest();
  enum class Start { unnoted, fresh, resumed, over };
  const auto decide = [&] {
    plan_ = plan.digest;
    if (!request_.resumed) {
      log_ = std::make_unique<ProgressLog>(files_, layouts.writer.directory(), request_.id, label_);
      return plan_.empty() ? Start::unnoted : Start::fresh;
    }
    noted_ = progress_in(*log_);
    if (plan_.empty() || noted_.plan != plan_) {
      noted_ = {};
      return Start::over;
    }
    sums_.restore(noted_, plan.sources);
    noted_.sums = {};
    for (const auto& [file, stretches] : std::exchange(noted_.stretches, {})) {
      Stretches joined;
      for (const SummedRange& range : stretches.in_order()) joined.add(range, longest_stretch());
      stretches_[file] = joined.in_order();
    }
    // An upload may have been begun and never noted.
    request_.has_stray_uploads = true;
    return Start::resumed;
  };
  Start start = Start::unnoted;
  std::tie(start, stretches_) = job_.group().on_root(kLookingBack, [&] {
    const Start decided = decide();
    return std::pair(decided, stretches_);
  });
  has_resumed_ = start == Start::resumed;
  is_active_ = has_resumed_ || start == Start::fresh;
  return start != Start::over;
}

std::int64_t Resumer::longest_stretch() const {
  return step_ > 0 ? std::min(step_, kLongestStretch) : kLongestStretch;
}

// Collective. Returns whether any rank has more to write. All ranks' sums go into the same record
// as the bytes that they vouch for, since one rank may have read what another has written.
bool Resumer::end_leg(bool has_more, const std::function<void(ProgressNotes&)>& note) {
  struct Report {
    bool has_more = false;
    std::string notes;
  };
  const auto report = [&] {
    ProgressNotes notes;
    if (log_ && log_->empty()) notes.plan(plan_);
    sums_.note(notes);
    note(notes);
    return Report{has_more, notes.take()};
  };
  const auto merge = [](Report& all, const Report& later) {
    all.has_more = all.has_more || later.has_more;
    all.notes += later.notes;
  };
  const std::optional<double> next =
      job_.group().reduce("writing", report, merge, [&](Report&& all) -> std::optional<double> {
        if (!all.has_more) return std::nullopt;
        log_->append(all.notes);
        return legs_.choose_next();
      });
  if (!next) return false;
  has_noted_ = true;
  legs_.start(*next);
  return true;
}

void Resumer::with_streams(RankLayouts& layouts, const Job::Sources& sources,
                           const std::function<void(const Job::Stream&)>& body,
                           const std::function<void(ProgressNotes&)>& note) {
  if (!is_active_) return layouts.with_streams(sources, body);
  // Ranks in lockstep can only meet once none of them asks for bytes.
  const auto let_others_finish = [&] {
    if (job_.is_in_lockstep()) job_.serve_others();
  };
  layouts.with_streams(sources, [&](const Job::Stream& stream) {
    legs_ = Legs(step_);
    body([&](const BatchSource& next) {
      for (bool has_more = true;;) {
        stream([&](std::int64_t most) -> std::optional<Batch> {
          if (legs_.is_over()) return std::nullopt;
          std::optional<Batch> batch = next(most);
          has_more = batch.has_value();
          if (batch) legs_.count(batch->nbytes());
          return batch;
        });
        if (!has_more) return;
        let_others_finish();
        end_leg(/*has_more=*/true, note);
      }
    });
  });
  while (end_leg(/*has_more=*/false, note)) let_others_finish();
  if (has_resumed_ || has_noted_) sums_.bridge(has_resumed_);
}

ReadAccount Resumer::finish_reading() {
  ReadAccount account = job_.finish_reading(/*shares_all_sums=*/true);
  sums_.add_to(account);
  return account;
}

void Resumer::forget() {
  if (log_) log_->remove();
}

std::string Resumer::leave() {
  if (!log_->leave()) return "";
  return fmt::format(
      "What has been converted is kept, and the same conversion goes on from there; to drop it, "
      "remove the files of {} that have {} in their names",
      printable(log_->hidden()->directory()), id_text(log_->hidden()->id()));
}

}  // namespace shardwright
