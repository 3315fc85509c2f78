// One core copies a fraction of what PCIe moves. So several fill the pinned block piece by piece,
// while the caller sends each stretch that is complete.

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "capi/result.h"
#include "core/guard.h"
#include "core/integer.h"
#include "core/threads.h"

namespace trtgraft {
namespace {

// On 16 cores, more helpers gained nothing, and pieces of twice the size lost a fifth.
constexpr int kMostHelpers = 7;
constexpr size_t kPieceBytes = 128 << 10;

// It writes past the caches: with memcpy(), a frame's upload took 1.7 times as long.
void copy_for_device(char* target, const char* source, size_t size) {
  size_t at = 0;
#ifdef __SSE2__
  for (; reinterpret_cast<uintptr_t>(target) % 16 == 0 && at + 64 <= size; at += 64) {
    const auto* from = reinterpret_cast<const __m128i*>(source + at);
    auto* to = reinterpret_cast<__m128i*>(target + at);
    const __m128i line[] = {_mm_loadu_si128(from), _mm_loadu_si128(from + 1),
                            _mm_loadu_si128(from + 2), _mm_loadu_si128(from + 3)};
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, line[i]);
  }
  _mm_sfence();
#endif
  std::memcpy(target + at, source + at, size - at);
}

// Whoever is awake takes the next piece, so a helper that comes late, or never, costs nothing.
class Copy {
 public:
  Copy(char* target, const char* source, size_t size)
      : target_(target), source_(source), size_(size), done_(divide_up(size, kPieceBytes)) {}

  // Whether there was a piece left.
  bool step() {
    const size_t piece = next_++, start = piece * kPieceBytes;
    if (piece >= done_.size()) return false;
    copy_for_device(target_ + start, source_ + start, std::min(kPieceBytes, size_ - start));
    done_[piece] = true;
    return true;
  }

  // The end of the bytes that are there, from `start` on.
  size_t complete_from(size_t start) const {
    while (start < size_ && done_[start / kPieceBytes]) start += kPieceBytes;
    return std::min(start, size_);
  }

 private:
  char* target_;
  const char* source_;
  size_t size_;
  std::atomic<size_t> next_ = 0;
  std::vector<std::atomic<bool>> done_;
};

// They sleep between copies, and help with the latest.
class Helpers {
 public:
  static Helpers& shared() {
    // Never destroyed, since its threads run until the process ends.
    static Helpers* helpers = new Helpers;
    return *helpers;
  }

  void offer(std::shared_ptr<Copy> copy) {
    std::unique_lock lock(mutex_);
    latest_ = std::move(copy);
    lock.unlock();
    offered_.notify_one();
  }

 private:
  Helpers() {
    try {
      for (int i = std::min(usable_cores() - 1, kMostHelpers); i > 0; --i) {
        std::thread([this] { help(); }).detach();
      }
    } catch (const std::exception&) {
      // The threads that did start share the work.
    }
  }

  void help() {
    for (std::shared_ptr<Copy> copy;;) {
      std::unique_lock lock(mutex_);
      offered_.wait(lock, [&] { return latest_ != copy; });
      copy = latest_;
      lock.unlock();
      // Waking a thread takes microseconds, which the caller is spared.
      offered_.notify_all();
      while (copy->step()) continue;
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::shared_ptr<Copy> latest_;
};

}  // namespace
}  // namespace trtgraft

trtgraft_status trtgraft_upload(uint64_t device, void* pinned, const void* source, size_t size,
                                void* stream, trtgraft_send send, int32_t* sent_status) {
  using namespace trtgraft;
  return to_result(guarded([&]() -> Status {
    GRAFT_REQUIRE(pinned && source && send && sent_status, "an upload got a null pointer");
    char* target = static_cast<char*>(pinned);
    const auto copy = std::make_shared<Copy>(target, static_cast<const char*>(source), size);
    Helpers::shared().offer(copy);
    *sent_status = 0;
    // It goes on after a failure, since a helper may still be reading the source.
    for (size_t start = 0, end; start < size; start = end) {
      if (!copy->step()) std::this_thread::yield();
      end = copy->complete_from(start);
      if (end > start && *sent_status == 0) {
        *sent_status = send(device + start, target + start, end - start, stream);
      }
    }
    return {};
  }));
}
