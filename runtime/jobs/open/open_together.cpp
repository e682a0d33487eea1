#include "runtime/jobs/open/open_together.h"

#include <algorithm>

#include <shardwright/error.h>

#include "formats/registry/open/open.h"
#include "formats/registry/steps/open_step.h"
#include "formats/store/forwarding_store.h"
#include "formats/store/paths.h"
#include "runtime/jobs/open/pooled_store.h"
#include "runtime/jobs/open/read_once.h"
#include "shard/crc.h"

namespace shardwright {
namespace {

// Notes the version of each file, and sums up everything that is read.
class WitnessStore final : public ForwardingStore {
 public:
  WitnessStore(Store& behind, FileVersions& versions)
      : ForwardingStore(behind), versions_(versions) {}

  std::unique_ptr<File> open(const std::string& path) override {
    auto file = std::make_unique<WitnessedFile>(ForwardingStore::open(path), digest_);
    versions_[path] = file->version();
    return file;
  }
  std::uint32_t digest() const { return digest_; }

 private:
  class WitnessedFile final : public File {
   public:
    WitnessedFile(std::unique_ptr<File> file, std::uint32_t& digest)
        : file_(std::move(file)), digest_(digest) {
      digest_ = crc32_of(bytes_of(path() + encode_fixed(size())), digest_);
    }
    const std::string& path() const override { return file_->path(); }
    std::int64_t size() const override { return file_->size(); }
    std::uint64_t version() const override { return file_->version(); }
    // The digest depends on the order of the reads.
    RequestLimits request_limits() const override { return {}; }
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      read_all(std::array{Request(offset, out)});
    }
    void read_all(std::span<const Request> requests) const override {
      file_->read_all(requests);
      for (const auto& [offset, out] : requests) {
        // A CRC alone would not do: bytes that end in their own CRC all give the same one.
        const std::string own = digest_of({reinterpret_cast<const char*>(out.data()), out.size()});
        digest_ = crc32_of(bytes_of(own), digest_);
      }
    }

   private:
    std::unique_ptr<File> file_;
    std::uint32_t& digest_;
  };

  FileVersions& versions_;
  std::uint32_t digest_ = 0;
};

// Most checkpoints open without a look at any value, so the engine starts on first use. It has one
// thread, since the store may be one on which every call is collective.
class EnginePayload final : public PayloadReader {
 public:
  explicit EnginePayload(Store& files) : files_(files) {}

  std::vector<std::uint32_t> digests(const std::vector<Slot>& slots) override {
    return engine().digests(slots);
  }
  StoredView resolve(const Source& framed) override {
    return engine().resolve(framed.frame, *framed.file);
  }

 private:
  Engine& engine() {
    return engine_ ? *engine_
                   : engine_.emplace(files_, EngineOptions{.memory = 2 << 20, .verify = false});
  }

  Store& files_;
  std::optional<Engine> engine_;
};

// How opening went for some ranks, each on its own.
struct Attempt {
  std::string path;
  /// Of all that was read. None if it failed.
  std::optional<std::uint32_t> digest;
  bool is_one_path = true;
  bool is_one_digest = true;

  static void merge(Attempt& all, const Attempt& later) {
    all.is_one_path = all.is_one_path && later.is_one_path && all.path == later.path;
    all.is_one_digest = all.is_one_digest && later.is_one_digest && all.digest == later.digest;
    if (!later.digest) all.digest.reset();
  }
};

// The step of a run, or else the path itself; and its tables, if it is a native checkpoint.
using FirstLook = std::pair<std::string, std::string>;

FirstLook look_first(Store& files, const std::string& path) {
  if (is_url(path) || files.kind(path) != PathKind::directory) return {path, ""};
  const std::vector<std::string> names = files.list(path);
  const std::string step = newest_step_of({files, path, names});
  const std::string& folder = step.empty() ? path : step;
  try {
    return {folder, read_shared_index({files, folder, step.empty() ? names : files.list(step)})};
  } catch (const Error&) {
    return {folder, ""};  // Opening it in the usual way says what is wrong.
  }
}

// Rank 0 reads a native index, or all headers behind a URL, and passes that on. Any other
// checkpoint all ranks first open on their own, and compare a digest of what they read. If any
// fails or differs, they open it again together, through a store on which every call is collective.
Catalog open_as_found(Job& job, Store& files, const std::string& path, const FirstLook& found,
                      StepScope scope) {
  Communicator& group = job.group();
  Catalog catalog;
  if (is_url(found.first)) {
    read_once(job, [&](const OpenContext& once) {
      catalog = open_checkpoint(once.files, path, once.payload, scope);
    });
    job.reads_remotely = true;
    return catalog;
  }
  // A native checkpoint's files are named after its index, so no rank can mistake another's for
  // them.
  if (const std::string_view tables = found.second; !tables.empty()) {
    group.together(kOpening, [&] { catalog = open_shared_index(tables, path); });
    return catalog;
  }
  std::exception_ptr failure;
  const auto attempt = [&] {
    Attempt own{path};
    try {
      WitnessStore witness(files, job.versions);
      catalog = open_alone(witness, path, scope);
      own.digest = witness.digest();
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return own;
  };
  const Attempt all = group.reduce(kOpening, attempt, Attempt::merge);
  if (all.digest && (all.is_one_digest || !all.is_one_path)) return catalog;
  group.together(kOpening, [&] {
    if (all.is_one_path && group.size() > 1) {
      PooledStore pooled(group, files);
      WitnessStore witness(pooled, job.versions);
      catalog = open_alone(witness, path, scope);
    } else if (failure) {
      std::rethrow_exception(failure);
    }
  });
  return catalog;
}

}  // namespace

Catalog open_alone(Store& files, const std::string& path, StepScope scope) {
  EnginePayload payload(files);
  return open_checkpoint(files, path, payload, scope);
}

std::string newest_step_together(Communicator& group, Store& files, const std::string& path) {
  std::string own_path;
  const std::string step = group.agree(
      kOpening, [&] { return own_path = expand_path(path); }, Communicator::kMayDiffer,
      [&] { return newest_step_in(files, own_path); });
  return step.empty() ? own_path : step;
}

Catalog open_together(Job& job, Store& files, const std::string& given_path, StepScope scope) {
  std::string own_path;
  const auto look = [&](StepScope wanted) -> FirstLook {
    return job.group().agree(
        kOpening, [&] { return (own_path = expand_path(given_path)) + static_cast<char>(wanted); },
        Communicator::kMayDiffer, [&] { return look_first(files, own_path); });
  };
  if (const FirstLook found = look(scope); !found.first.empty())
    return open_as_found(job, files, found.first, found, scope);
  // The ranks differ in their paths, or in what they want of a step. Then all open it whole.
  const FirstLook found = look(StepScope::whole);
  if (found.first.empty()) return open_as_found(job, files, own_path, found, scope);
  Catalog catalog = open_as_found(job, files, found.first, found, StepScope::whole);
  if (scope == StepScope::top || scope == StepScope::weights) keep_only_weights(catalog);
  return catalog;
}

}  // namespace shardwright
