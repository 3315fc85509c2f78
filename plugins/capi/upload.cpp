// One core copies a fraction of what PCIe moves. So several fill the pinned block piece by piece,
// while the caller sends each stretch that is complete.

#include <cuda.h>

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
constexpr size_t kPrefetchBytes = 8 << 10;

// It writes past the caches: with memcpy(), a frame's upload took 1.7 times as long. It
// prefetches what is `ahead` bytes on, which the CPU does not do across pages.
void copy_for_device(char* target, const char* source, size_t size, [[maybe_unused]] size_t ahead) {
  size_t at = 0;
#ifdef __SSE2__
  at = std::min(-reinterpret_cast<uintptr_t>(target) % 64, size);
  std::memcpy(target, source, at);
  for (; at + 64 <= size; at += 64) {
    _mm_prefetch(source + at + ahead, _MM_HINT_T1);
    const auto* from = reinterpret_cast<const __m128i*>(source + at);
    auto* to = reinterpret_cast<__m128i*>(target + at);
    const __m128i line[] = {_mm_loadu_si128(from), _mm_loadu_si128(from + 1),
                            _mm_loadu_si128(from + 2), _mm_loadu_si128(from + 3)};
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, line[i]);
  }
#endif
  std::memcpy(target + at, source + at, size - at);
}

// Of `size` bytes, the first `width` in every `pitch`.
struct Stripes {
  size_t size, width, pitch;
};

// Whoever is awake takes the next piece, so a helper that comes late, or never, costs nothing.
class Copy {
 public:
  Copy(char* target, const char* source, const Stripes& stripes)
      : target_(target),
        source_(source),
        stripes_(stripes),
        piece_(divide_up(kPieceBytes, stripes.width) * stripes.pitch),
        done_(divide_up(stripes.size, piece_)) {}

  // Whether there was a piece left.
  bool step() {
    const size_t piece = next_++, end = std::min((piece + 1) * piece_, stripes_.size);
    if (piece >= done_.size()) return false;
    const size_t ahead = stripes_.width < stripes_.pitch ? stripes_.pitch : kPrefetchBytes;
    for (size_t at = piece * piece_; at < end; at += stripes_.pitch) {
      copy_for_device(target_ + at, source_ + at, std::min(stripes_.width, end - at), ahead);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    done_[piece] = true;
    return true;
  }

  // The end of the bytes that are there, from `start` on.
  size_t complete_from(size_t start) const {
    while (start < stripes_.size && done_[start / piece_]) start += piece_;
    return std::min(start, stripes_.size);
  }

 private:
  char* target_;
  const char* source_;
  Stripes stripes_;
  size_t piece_;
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
    offered_.notify_all();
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
                                size_t width, size_t pitch, void* stream, trtgraft_send send,
                                int32_t* sent_status) {
  using namespace trtgraft;
  return to_result(guarded([&]() -> Status {
    GRAFT_REQUIRE(pinned && source && send && sent_status, "an upload got a null pointer");
    GRAFT_REQUIRE(width > 0 && width <= pitch, "an upload's width must be from 1 to its pitch");
    char* target = static_cast<char*>(pinned);
    *sent_status = 0;
    const auto send_rows = [&](size_t start, size_t bytes, size_t rows) {
      CUDA_MEMCPY2D copy{};
      copy.srcMemoryType = CU_MEMORYTYPE_HOST;
      copy.srcHost = target + start;
      copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.dstDevice = device + start;
      copy.srcPitch = copy.dstPitch = pitch;
      copy.WidthInBytes = bytes;
      copy.Height = rows;
      if (rows > 0 && *sent_status == 0) *sent_status = send(&copy, stream);
    };
    const auto send_between = [&](size_t start, size_t end) {
      const size_t rows = (end - start + pitch - width) / pitch, rest = start + rows * pitch;
      send_rows(start, width, rows);
      if (rest < end) send_rows(rest, end - rest, 1);
    };
    if (pinned == source) {
      send_between(0, size);
      return {};
    }
    const auto copy = std::make_shared<Copy>(target, static_cast<const char*>(source),
                                             Stripes{size, width, pitch});
    Helpers::shared().offer(copy);
    // It goes on after a failure, since a helper may still be reading the source.
    for (size_t start = 0, end; start < size; start = end) {
      if (!copy->step()) std::this_thread::yield();
      send_between(start, end = copy->complete_from(start));
    }
    return {};
  }));
}
