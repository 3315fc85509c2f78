// The places of a vector's elements that are not zero, in order and then -1, and their count.
//
// A tree counts them: each tier holds, for each of its groups, how many come before it among its
// siblings. An element's rank is the sum along its way to the root.

#include "core/for_each.cuh"
#include "core/numbered.cuh"

namespace trtgraft::non_zero {
namespace {

// A group of the lowest tier is the bits of one word.
constexpr int kGroupLog = 5, kGroup = 1 << kGroupLog;
constexpr int kMaxTiers = 7;
static_assert(kMaxNumbered >> (kGroupLog * kMaxTiers) == 0, "the last tier has one group");

GRAFT_HD int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

struct Tree {
  // Of the workspace's words. The bits come first, and the last tier is the total alone.
  int64_t starts[kMaxTiers], sizes[kMaxTiers], words;
  int tiers = 0;

  explicit Tree(int64_t length) : starts{}, sizes{} {
    int64_t size = words = std::max<int64_t>(divide_up(length, kGroup), 1);
    for (bool more = true; more && tiers < kMaxTiers; size = divide_up(size, kGroup)) {
      starts[tiers] = words;
      words += sizes[tiers++] = size;
      more = size > 1;
    }
  }
};

struct Mark {
  Numbered x;
  int64_t length;
  uint32_t *bits, *counts;

  GRAFT_HD void operator()(int64_t group) const {
    uint32_t word = 0;
    for (int i = 0; i < kGroup && group * kGroup + i < length; ++i) {
      const uint32_t place = group * kGroup + i;
      word |= uint32_t{x.is_integer() ? x.integer(place) != 0 : x.real<double>(place) != 0} << i;
    }
    bits[group] = word;
    counts[group] = count_bits(word);
  }
};

struct Sum {
  int64_t size;
  uint32_t *counts, *totals;

  GRAFT_HD void operator()(int64_t group) const {
    uint32_t* first = counts + group * kGroup;
    const int64_t left = size - group * kGroup;
    uint32_t own[kGroup], total = 0;
    for (int i = 0; i < kGroup; ++i) own[i] = i < left ? first[i] : 0;
    for (int i = 0; i < kGroup; total += own[i++]) {
      if (i < left) first[i] = total;
    }
    totals[group] = total;
  }
};

struct Emit {
  Numbered indices, count;
  int64_t length;
  Tree tree;
  const uint32_t* words;

  GRAFT_HD void operator()(int64_t place) const {
    const uint32_t total = words[tree.words - 1];
    if (place == 0) count.integer(0) = total;
    if (place >= length) return;
    if (place >= total) indices.integer(place) = -1;
    const uint32_t bit = uint32_t{1} << (place % kGroup), word = words[place / kGroup];
    if (!(word & bit)) return;
    uint32_t rank = count_bits(word & (bit - 1));
    for (int tier = 0; tier + 1 < tree.tiers; ++tier) {
      rank += words[tree.starts[tier] + (place >> kGroupLog * (tier + 1))];
    }
    indices.integer(rank) = static_cast<int32_t>(place);
  }
};

class NonZero final : public Operator {
 public:
  explicit NonZero(AttributeReader&) {}

  Signature signature() const override {
    return {{{"x", Element::kData, Layout::kLinear}},
            {{"indices", Element::kInt32, Layout::kLinear},
             {"count", Element::kInt32, Layout::kLinear}},
            true};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape& x = in[0];
    GRAFT_REQUIRE(x.rank == 1 && may_be_at_least(kMaxNumbered, x[0]),
                  "'x' must be a vector of less than 2^31 elements, not %s", x.text().chars);
    out[0] = x;
    out[1] = {1};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    return Tree(call.in[0].size()).words * sizeof(uint32_t);
  }

  Status run_generic(const Call& call) const override {
    const Tensor& x = call.in[0];
    GRAFT_REQUIRE(x.type == DType::kInt32 || is_floating(x.type),
                  "'x' must be floating-point or int32, not %s", name_of(x.type));
    const int64_t length = x.size();
    const Tree tree(length);
    auto* words = static_cast<uint32_t*>(call.workspace);
    const auto tier = [&](int number) { return words + tree.starts[number]; };
    GRAFT_TRY(for_each(call, tree.sizes[0], kGroup, Mark{Numbered(x), length, words, tier(0)}));
    for (int i = 0; i + 1 < tree.tiers; ++i) {
      const Sum sum{tree.sizes[i], tier(i), tier(i + 1)};
      GRAFT_TRY(for_each(call, tree.sizes[i + 1], kGroup, sum));
    }
    const Emit emit{Numbered(call.out[0]), Numbered(call.out[1]), length, tree, words};
    return for_each(call, std::max<int64_t>(length, 1), tree.tiers, emit);
  }
};

GRAFT_REGISTER(NonZero);

}  // namespace
}  // namespace trtgraft::non_zero
