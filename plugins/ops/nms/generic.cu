#include "core/for_each.cuh"
#include "ops/nms/workspace.cuh"

namespace trtgraft::nms {
namespace {

// Gives keys from the largest down, and orders no more of them than are taken.
class Heap {
 public:
  GRAFT_HD Heap(Key* keys, int size) : keys_(keys), size_(size) {
    for (int i = size / 2 - 1; i >= 0; --i) sink(i, keys[i]);
  }

  GRAFT_HD Key pop() {
    const Key top = keys_[0];
    --size_;
    sink(0, keys_[size_]);
    return top;
  }

 private:
  GRAFT_HD void sink(int place, Key key) {
    for (int child; (child = 2 * place + 1) < size_; place = child) {
      child += child + 1 < size_ && keys_[child + 1] > keys_[child];
      if (keys_[child] < key) break;
      keys_[place] = keys_[child];
    }
    keys_[place] = key;
  }

  Key* keys_;
  int size_;
};

template <typename Box>
struct SuppressImage {
  Geometry g;
  Workspace workspace;

  GRAFT_HD int gather(int image, Key* keys) const {
    int count = 0;
    for (int box = 0; box < g.box_count; ++box) {
      const auto score = [&](int label) {
        return load<float>(g.scores, Candidate(box, label).score_offset(g, image));
      };
      if (g.best_class) {
        const BestClass best(g, score);
        if (best.label >= 0) keys[count++] = Candidate(box, best.label).key(g, best.score);
        continue;
      }
      for (int label = 0; label < g.classes; ++label) {
        if (label == g.background_class || !(score(label) > g.score_threshold)) continue;
        keys[count++] = Candidate(box, label).key(g, score(label));
      }
    }
    return count;
  }

  GRAFT_HD void operator()(int64_t number) const {
    const int image = static_cast<int>(number);
    Key* keys = workspace.keys_of(g, image);
    Box* rivals = workspace.kept_of<Box>(g, image);
    if constexpr (kFallsToAny<Box>) rivals = workspace.visited_of(g, image);
    int* visits = workspace.class_visits_of(g, image);
    for (int i = 0; i < g.classes && g.max_class_candidates; ++i) visits[i] = 0;

    int left = gather(image, keys), count = 0, rival_count = 0;
    Heap heap(keys, left);
    if (g.max_candidates && left > g.max_candidates) left = g.max_candidates;
    for (int place = 0; place < g.max_detections; ++place) {
      Key found = 0;
      for (; left > 0 && !found; --left) {
        const Key key = heap.pop();
        const Candidate candidate(g, key);
        if (g.max_class_candidates && ++visits[candidate.label] > g.max_class_candidates) continue;
        const Box box(g, image, candidate);
        int rival = 0;
        while (rival < rival_count && !overlaps(rivals[rival], box, g.iou_threshold)) ++rival;
        const bool stands = rival == rival_count;
        if (stands || kFallsToAny<Box>) rivals[rival_count++] = box;
        if (!stands) continue;
        ++count;
        found = key;
      }
      write_result<double>(g, image, place, found);
    }
    write_count(g, image, count);
  }
};

}  // namespace

size_t workspace_size(const Geometry& g) { return Workspace(g, nullptr).bytes; }

Status launch_generic(const Call& call, const Geometry& g) {
  return with_box(g.format, [&](auto box) {
    return for_each(call, g.images, int64_t{g.box_count} * g.classes,
                    SuppressImage<decltype(box)>{g, {g, call.workspace}});
  });
}

}  // namespace trtgraft::nms
