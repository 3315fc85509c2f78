// The whole GPU sorts the candidates into buckets. Then one block to an image takes them a chunk at
// a time, sorts the chunk and suppresses, until it has enough: most candidates are never sorted.

#include "core/device.h"
#include "ops/nms/buckets.cuh"

namespace trtgraft::nms {
namespace {

// One candidate to a thread.
constexpr int kChunk = kThreads;
// With more results than this, the kept boxes lie in the workspace and not in shared memory.
constexpr int kNearKept = 512;
constexpr int kMaxGridRows = 65535;

// A bitonic sort, largest first, of up to 2 * kThreads keys. It zeroes those up to a power of two.
__device__ void sort_keys(Key* keys, int count) {
  const int size = count <= 1 ? 1 : 1 << (32 - __clz(count - 1));
  for (int i = count + threadIdx.x; i < size; i += kThreads) keys[i] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int step = run / 2; step > 0; step /= 2) {
      const int first = 2 * threadIdx.x - (threadIdx.x & (step - 1));
      if (first < size) {
        const Key a = keys[first], b = keys[first + step];
        if ((a < b) == ((first & run) == 0)) {
          keys[first] = b;
          keys[first + step] = a;
        }
      }
      // Steps of up to 32 stay within the 64 keys of one warp.
      const int next = step > 1 ? step / 2 : run;
      step > 32 || next > 32 ? __syncthreads() : __syncwarp();
    }
  }
  __syncthreads();
}

// One image's candidates in order, a chunk at a time. The whole block calls each function.
class Queue {
 public:
  struct Shared {
    Key keys[2 * kChunk];
    int starts[kBuckets + 1];
    int filled;
  };

  __device__ Queue(const Geometry& g, const Workspace& workspace, Shared& shared)
      : shared_(shared), keys_(workspace.keys_of(g, blockIdx.x)) {
    find_bucket_starts(workspace.bucket_sizes + blockIdx.x * kBuckets, shared.starts);
    total_ = shared.starts[kBuckets];
    if (g.max_candidates) total_ = min(total_, g.max_candidates);
  }

  __device__ bool empty() const { return taken_ >= total_; }

  // Puts the next candidates at the front of the shared keys, and returns how many.
  __device__ int take() {
    const int bucket = bucket_at(taken_), begin = shared_.starts[bucket];
    // Whole buckets that fit a chunk, or one bucket that does not.
    const int last = max(bucket_at(min(taken_ + kChunk, total_)), bucket + 1);
    const int count = min(select(begin, shared_.starts[last]), total_ - taken_);
    taken_ += count;
    ceiling_ = shared_.keys[count - 1];
    return count;
  }

 private:
  // The last bucket that starts at or before `place`. Past the end it is kBuckets.
  __device__ int bucket_at(int place) const {
    if (shared_.starts[kBuckets] <= place) return kBuckets;
    int bucket = 0;
    for (int step = kBuckets / 2; step > 0; step /= 2) {
      if (shared_.starts[bucket + step] <= place) bucket += step;
    }
    return bucket;
  }

  // Sorts the best keys of a range that have not been taken, up to a chunk of them.
  __device__ int select(int begin, int end) {
    Key floor = 0;
    int count = 0;
    if (threadIdx.x == 0) shared_.filled = 0;
    __syncthreads();
    const auto read = [&](int first) {
      return first + threadIdx.x < end ? keys_[first + threadIdx.x] : 0;
    };
    Key next = read(begin);
    for (int first = begin; first < end; first += kThreads) {
      const Key key = next;
      next = read(first + kThreads);
      const bool wanted = key > floor && key < ceiling_;
      if (wanted) shared_.keys[atomicAdd(&shared_.filled, 1)] = key;
      count += __syncthreads_count(wanted);
      if (count <= kChunk && first + kThreads < end) continue;
      sort_keys(shared_.keys, count);
      if (count <= kChunk) break;
      count = kChunk;
      floor = shared_.keys[kChunk - 1];
      if (threadIdx.x == 0) shared_.filled = kChunk;
      __syncthreads();
    }
    return count;
  }

  Shared& shared_;
  const Key* keys_;
  int total_, taken_ = 0;
  Key ceiling_ = ~Key{0};
};

// Whether this thread's candidate is among the best of its class. The whole block calls it.
__device__ bool within_class_limit(const Geometry& g, int* visits, bool present, int label) {
  __shared__ int labels[kChunk];
  labels[threadIdx.x] = label;
  int rank = present ? __ldcg(&visits[label]) : 0;
  __syncthreads();
  if (present && rank < g.max_class_candidates && rank + threadIdx.x >= g.max_class_candidates) {
    for (int i = 0; i < threadIdx.x; ++i) rank += labels[i] == label;
  }
  if (present) atomicAdd(&visits[label], 1);
  return rank < g.max_class_candidates;
}

// Few boxes come near, so several are screened at once and only those are measured.
template <typename Box>
__device__ bool overlaps_any(const Box* kept, int begin, int end, const Box& box, float threshold) {
  constexpr int kAtOnce = 4;
  for (int first = begin; first < end; first += kAtOnce) {
    unsigned near = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Box other = kept[min(first + i, end - 1)];
      near |= ((other.group == box.group) & ((threshold <= 0) | other.may_overlap(box, threshold)))
              << i;
    }
    for (; near; near &= near - 1) {
      if (overlaps(kept[min(first + __ffs(near) - 1, end - 1)], box, threshold)) return true;
    }
  }
  return false;
}

// The lanes of a warp that survive each other. `rivals` holds the earlier lanes that overlap this
// one. Each pass settles at least the first lane that is still wrong, and most chains are short.
__device__ unsigned survivors(bool alive, unsigned rivals) {
  unsigned before, lanes = __ballot_sync(kAllLanes, alive);
  do {
    before = lanes;
    lanes = __ballot_sync(kAllLanes, alive && !(rivals & before));
  } while (lanes != before);
  return lanes;
}

template <typename Box>
__global__ void __launch_bounds__(kThreads)
    suppress_kernel(const __grid_constant__ Geometry g,
                    const __grid_constant__ Workspace workspace) {
  __shared__ Queue::Shared shared;
  __shared__ Box near_kept[kNearKept], boxes[kChunk];
  // After each warp's turn.
  __shared__ int kept_counts[kWarps];
  const int image = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Box* kept = g.most_kept() <= kNearKept ? near_kept : workspace.kept_of<Box>(g, image);

  int count = 0;
  [[maybe_unused]] int seen = 0;
  for (Queue queue(g, workspace, shared); !queue.empty() && count < g.max_detections;) {
    const int size = queue.take();
    bool alive = threadIdx.x < size;
    const Key key = shared.keys[alive ? threadIdx.x : 0];
    const Candidate candidate(g, key);
    const Box box = boxes[threadIdx.x] = Box(g, image, candidate);
    if (g.max_class_candidates) {
      alive &= within_class_limit(g, workspace.class_visits_of(g, image), alive, candidate.label);
    }
    if constexpr (kFallsToAny<Box>) {
      Box* visited = workspace.visited_of(g, image);
      if (alive) visited[seen + threadIdx.x] = box;
      __syncthreads();
      alive = alive && !overlaps_any(boxes, 0, threadIdx.x, box, g.iou_threshold) &&
              !overlaps_any(visited, 0, seen, box, g.iou_threshold);
      seen += size;
    } else {
      alive = alive && !overlaps_any(kept, 0, count, box, g.iou_threshold);
    }

    unsigned rivals = 0;
    __syncwarp();
    unsigned earlier = __match_any_sync(kAllLanes, box.group) & __ballot_sync(kAllLanes, alive);
    for (earlier &= alive ? (1u << lane) - 1 : 0; earlier; earlier &= earlier - 1) {
      const int other = __ffs(earlier) - 1;
      rivals |= unsigned{overlaps(boxes[32 * warp + other], box, g.iou_threshold)} << other;
    }

    // The warps take turns to add their survivors, which those that follow then meet.
    int place = g.max_detections;
    for (int turn = 0; 32 * turn < size && count < g.max_detections; ++turn) {
      if (warp == turn) {
        const unsigned lanes = survivors(alive, rivals);
        if (lanes >> lane & 1) place = count + __popc(lanes & ((1u << lane) - 1));
        if (place < g.max_detections) kept[place] = box;
        if (lane == 0) kept_counts[turn] = min(count + __popc(lanes), g.max_detections);
      }
      __syncthreads();
      const int before = count;
      count = kept_counts[turn];
      if (warp > turn && alive && count < g.max_detections) {
        alive = !overlaps_any(kept, before, count, box, g.iou_threshold);
      }
    }
    if (place < g.max_detections) write_result<float>(g, image, place, key);
  }
  for (int64_t place = count + threadIdx.x; place < g.max_detections; place += kThreads) {
    write_result<float>(g, image, static_cast<int>(place), 0);
  }
  if (threadIdx.x == 0) write_count(g, image, count);
}

// Reduces the scores to [N, B, 1] in the workspace.
Status keep_best_classes(const Call& call, const Geometry& g, const Workspace& workspace,
                         Tensor& scores) {
  scores.data = workspace.best_scores;
  scores.type = DType::kFloat32;
  scores.shape[2] = 1;
  scores.set_linear_strides();
  return with_tuned_type(g.scores.type, [&](auto element) {
    const dim3 grid(divide_up(g.box_count, kBestClassThreads), g.images);
    best_class_kernel<decltype(element)><<<grid, kBestClassThreads, 0, call.stream>>>(g, workspace);
    return check_launch();
  });
}

}  // namespace

Status launch_tuned(const Call& call, const Geometry& g, Launched& launched) {
  if (g.scores.type == DType::kFloat64 || g.scores.size() == 0 || g.images > kMaxGridRows) {
    return Status::declined();
  }
  const Workspace workspace(g, call.workspace);
  GRAFT_TRY(check_cuda(cudaMemsetAsync(call.workspace, 0, workspace.zeroed_bytes, call.stream)));
  Tensor scores = g.scores;
  if (g.best_class) GRAFT_TRY(keep_best_classes(call, g, workspace, scores));
  const ScoreList list(scores, g.best_class ? workspace.best_labels : nullptr, g.score_threshold);
  GRAFT_TRY(with_tuned_type(scores.type, [&](auto element) {
    using T = decltype(element);
    const dim3 grid(divide_up(list.length, ScoreTile<T>::kSize), g.images);
    for (const bool counting : {true, false}) {
      bucket_kernel<T><<<grid, kThreads, 0, call.stream>>>(g, workspace, list, counting);
    }
    return check_launch();
  }));
  launched.kernel = "nms_buckets";
  return with_box(g.format, [&](auto box) {
    suppress_kernel<decltype(box)><<<g.images, kThreads, 0, call.stream>>>(g, workspace);
    return check_launch();
  });
}

}  // namespace trtgraft::nms
