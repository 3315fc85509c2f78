#include "core/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace trtgraft {
namespace {

// About a millisecond, which is far more than starting a thread takes.
constexpr int64_t kCostPerRange = 1 << 16;

}  // namespace

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void parallel_ranges(int64_t count, int64_t cost,
                     const std::function<void(int64_t, int64_t)>& body) {
  const int64_t step = std::max<int64_t>(kCostPerRange / std::max<int64_t>(cost, 1), 1);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t begin; (begin = next.fetch_add(step)) < count;) {
      body(begin, std::min(begin + step, count));
    }
  };
  const int64_t wanted = std::min<int64_t>(count / step, usable_cores());
  std::vector<std::thread> threads;
  threads.reserve(wanted);
  try {
    for (int64_t i = 1; i < wanted; ++i) threads.emplace_back(work);
  } catch (const std::exception&) {
    // The threads that did start share the work.
  }
  work();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace trtgraft
