#include "runtime/exchange/open_together.h"

#include <algorithm>

#include <shardwright/error.h>

#include "formats/io/forwarding_file_system.h"
#include "formats/open.h"
#include "formats/run/steps.h"
#include "runtime/exchange/pooled_file_system.h"
#include "shard/crc.h"

namespace shardwright {
namespace {

// Notes the version of each file, and sums up everything that is read.
class WitnessFileSystem final : public ForwardingFileSystem {
 public:
  WitnessFileSystem(FileSystem& behind, OrderReader::Versions& versions)
      : ForwardingFileSystem(behind), versions_(versions) {}

  std::unique_ptr<File> open(const std::string& path) override {
    auto file = std::make_unique<WitnessedFile>(ForwardingFileSystem::open(path), digest_);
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
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      file_->read(offset, out);
      // A CRC alone would not do: bytes that end in their own CRC all give the same one.
      const std::size_t hash =
          std::hash<std::string_view>()({reinterpret_cast<const char*>(out.data()), out.size()});
      digest_ = crc32_of(bytes_of(encode_fixed(hash)), digest_);
    }

   private:
    std::unique_ptr<File> file_;
    std::uint32_t& digest_;
  };

  OrderReader::Versions& versions_;
  std::uint32_t digest_ = 0;
};

enum class Verdict : char { done, pool, fail };

// Each attempt is a path, and a digest if it succeeded.
std::string judge(std::vector<std::string>& attempts) {
  const std::string_view first_path = BinaryReader(attempts[0]).text();
  bool is_one_path = true;
  bool have_all_opened = true;
  for (const std::string& attempt : attempts) {
    BinaryReader in(attempt);
    is_one_path = in.text() == first_path && is_one_path;
    have_all_opened = have_all_opened && !in.done();
  }
  const bool agree = std::equal(attempts.begin() + 1, attempts.end(), attempts.begin());
  if (have_all_opened && (agree || !is_one_path)) return encode_fixed(Verdict::done);
  return encode_fixed(is_one_path && attempts.size() > 1 ? Verdict::pool : Verdict::fail);
}

}  // namespace

std::string newest_step_together(Communicator& group, FileSystem& files, const std::string& path) {
  const std::string step = group.round(
      kOpening, [&] { return path; },
      [&](std::vector<std::string>& paths) {
        const bool is_one_path = std::equal(paths.begin() + 1, paths.end(), paths.begin());
        return is_one_path ? newest_step_in(files, path) : "";
      });
  return step.empty() ? path : step;
}

Catalog open_together(Communicator& group, FileSystem& files, const std::string& given_path,
                      OrderReader::Versions& versions) {
  const std::string path = newest_step_together(group, files, given_path);
  Catalog catalog;
  std::exception_ptr failure;
  const auto attempt = [&] {
    BinaryWriter out;
    out.text(path);
    try {
      WitnessFileSystem witness(files, versions);
      catalog = open_checkpoint(witness, path);
      out.fixed(witness.digest());
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return out.take();
  };
  const auto verdict = BinaryReader(group.round(kOpening, attempt, judge)).fixed<Verdict>();
  if (verdict == Verdict::done) return catalog;
  group.together(kOpening, [&] {
    if (verdict == Verdict::pool) {
      PooledFileSystem pooled(group, files);
      WitnessFileSystem witness(pooled, versions);
      catalog = open_checkpoint(witness, path);
    } else if (failure) {
      std::rethrow_exception(failure);
    }
  });
  return catalog;
}

}  // namespace shardwright
