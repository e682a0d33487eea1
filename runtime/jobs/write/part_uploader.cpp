#include "runtime/jobs/write/part_uploader.h"

#include <algorithm>

#include "formats/store/activity.h"
#include "formats/store/patience.h"

namespace shardwright {
namespace {

// A small part counts as this much, which bounds the number of connections.
std::int64_t weight_of_part(std::int64_t size) { return std::max(size, std::int64_t{4} << 20); }

}  // namespace

class PartUploader::Sink final : public PartSink {
 public:
  Sink(PartUploader& uploader, Upload& upload) : uploader_(uploader), upload_(upload) {}

  Buffer take_buffer() override {
    const std::lock_guard lock(uploader_.mutex_);
    if (uploader_.spare_.empty()) return {};
    Buffer buffer = std::move(uploader_.spare_.back());
    uploader_.spare_.pop_back();
    return buffer;
  }
  void put(std::int64_t number, Buffer buffer, std::int64_t size) override {
    uploader_.start(upload_, number, std::move(buffer), size);
  }

 private:
  PartUploader& uploader_;
  Upload& upload_;
};

std::unique_ptr<PartSink> PartUploader::sink_for(Upload& upload) {
  return std::make_unique<Sink>(*this, upload);
}

void PartUploader::await(std::unique_lock<std::mutex>& lock,
                         const std::function<bool()>& is_ready) {
  while (!changed_.wait_for(lock, std::chrono::milliseconds(50),
                            [&] { return failure_ || is_ready(); })) {
    // A request gives up by itself, so waiting for one is no hang.
    ActivityListener::notify();
    PatienceScope::note_waiting();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void PartUploader::start(Upload& upload, std::int64_t number, Buffer buffer, std::int64_t size) {
  std::unique_lock lock(mutex_);
  const std::int64_t weight = weight_of_part(size);
  await(lock, [&] { return in_flight_ == 0 || in_flight_ + weight <= memory_; });
  threads_.remove_if([](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  auto send = [=, this, &upload, buffer = std::move(buffer)]() mutable {
    std::exception_ptr failure;
    std::string receipt;
    try {
      receipt = uploads_.put_part(upload, number, buffer.take(size));
      uploaded_ += size;
    } catch (...) {
      failure = std::current_exception();
    }
    const std::lock_guard again(mutex_);
    upload.receipts[number] = std::move(receipt);
    if (!failure_) failure_ = failure;
    in_flight_ -= weight;
    spare_.push_back(std::move(buffer));
    changed_.notify_all();
  };
  threads_.push_back(start_helper(std::move(send)));
  in_flight_ += weight;
}

std::string PartUploader::receipt(const Upload& upload, std::int64_t number) {
  const std::lock_guard lock(mutex_);
  return upload.receipts[number];
}

void PartUploader::wait() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return in_flight_ == 0; });
}

}  // namespace shardwright
