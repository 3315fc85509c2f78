#pragma once

#include <cstdint>
#include <functional>

namespace trtgraft {

int usable_cores();

// Calls `body(begin, end)` on ranges that cover [0, count), on as many threads as the work is
// worth. `cost` is roughly the number of elements that one item reads.
void parallel_ranges(int64_t count, int64_t cost,
                     const std::function<void(int64_t, int64_t)>& body);

}  // namespace trtgraft
