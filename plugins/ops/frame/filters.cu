#include <cmath>

#include "core/for_each.cuh"
#include "ops/frame/pixels.cuh"

namespace trtgraft::frame {
namespace {

template <typename Sample>
Status write_picture(const Call& call, const Geometry& g, const Sample& sample, bool tuned) {
  const int64_t pixels = g.picture.shape[0] * g.y.size * g.x.size;
  const WritePicture<Sample> body{g, sample, tuned && has_packed_pixels(g.picture)};
  return for_each(call, std::max<int64_t>(pixels, 1), 12, body);
}

// OpenCV's INTER_LINEAR on bytes: weights of 11 bits, and sums that lose bits where its do.
struct LinearTaps {
  static constexpr int kOne = 2048;
  int low, high, weight;

  GRAFT_HD LinearTaps(const Axis& axis, int at) {
    const int64_t step = 2 * int64_t{axis.resized};
    int64_t position = (2 * int64_t{at - axis.lead} + 1) * axis.source - axis.resized;
    if (position < 0) position = 0;
    low = static_cast<int>(position / step);
    high = low + 1 < axis.source ? low + 1 : low;
    weight = static_cast<int>(((position - low * step) * kOne + axis.resized) / step);
  }
};

template <typename Byte>
struct SampleLinear {
  GRAFT_HD Colour operator()(const Geometry& g, int64_t image, int y, int x) const {
    const LinearTaps rows(g.y, y), columns(g.x, x);
    const Colour a = read_pixel<Byte>(g, image, rows.low, columns.low);
    const Colour b = read_pixel<Byte>(g, image, rows.low, columns.high);
    const Colour c = read_pixel<Byte>(g, image, rows.high, columns.low);
    const Colour d = read_pixel<Byte>(g, image, rows.high, columns.high);
    constexpr int kOne = LinearTaps::kOne;
    const auto along = [&](int left, int right, int weight) {
      return ((left * (kOne - columns.weight) + right * columns.weight) >> 4) * weight >> 16;
    };
    const auto blend = [&](int top_left, int top_right, int bottom_left, int bottom_right) {
      const int top = along(top_left, top_right, kOne - rows.weight);
      return (top + along(bottom_left, bottom_right, rows.weight) + 2) >> 2;
    };
    return {blend(a.red, b.red, c.red, d.red), blend(a.green, b.green, c.green, d.green),
            blend(a.blue, b.blue, c.blue, d.blue)};
  }
};

// Pillow's filters: across and then down, with weights of 22 bits, rounded to bytes each time.
constexpr int kWeightBits = 22;

// The frame's pixels under the filter of the picture's pixel `at`.
struct Window {
  int first, end;

  GRAFT_HD Window(const Axis& axis, Filter filter, int at) {
    const int64_t step = 2 * int64_t{axis.resized};
    const int64_t center = (2 * int64_t{at - axis.lead} + 1) * axis.source + axis.resized;
    const int64_t reach = (filter == Filter::kPilBicubic ? 4 : 2) * int64_t{longer(axis)};
    const int64_t last = (center + reach) / step;
    first = center > reach ? static_cast<int>((center - reach) / step) : 0;
    end = last < axis.source ? static_cast<int>(last) : axis.source;
  }

  static GRAFT_HD int longer(const Axis& axis) {
    return axis.source > axis.resized ? axis.source : axis.resized;
  }
};

// For each pixel of an axis that shows the frame, its window and then tap by tap its weights.
struct Table {
  Window* windows;
  int* weights;
  int length;

  // A window spans at most four times the step between windows, or four pixels, and one more.
  static size_t bytes(const Axis& axis) {
    return round_up(sizeof(int) * (4 * size_t(axis.source) + 7 * size_t(axis.size)), 256);
  }

  Table(const Axis& axis, char* memory)
      : windows(reinterpret_cast<Window*>(memory)),
        weights(reinterpret_cast<int*>(windows + axis.shown())),
        length(axis.shown()) {}

  GRAFT_HD void fill(const Axis& axis, Filter filter, int entry) const {
    const int at = axis.begin() + entry;
    const Window window = windows[entry] = Window(axis, filter, at);
    const double center = (2.0 * (at - axis.lead) + 1) * axis.source;
    const double unit = 0.5 / Window::longer(axis);
    const auto weight = [&](int pixel) {
      const double t = fabs((2.0 * pixel + 1) * axis.resized - center) * unit;
      if (filter == Filter::kPilBilinear) return t < 1 ? 1 - t : 0.0;
      return t < 1 ? (1.5 * t - 2.5) * t * t + 1 : t < 2 ? ((2.5 - 0.5 * t) * t - 4) * t + 2 : 0.0;
    };
    double sum = 0;
    for (int pixel = window.first; pixel < window.end; ++pixel) sum += weight(pixel);
    const double scale = (1 << kWeightBits) / sum;
    for (int pixel = window.first; pixel < window.end; ++pixel) {
      weights[(pixel - window.first) * length + entry] =
          static_cast<int>(floor(weight(pixel) * scale + 0.5));
    }
  }

  // read(pixel) gives a Colour.
  template <typename Read>
  GRAFT_HD Colour apply(int entry, const Read& read) const {
    const Window window = windows[entry];
    constexpr int kHalf = 1 << (kWeightBits - 1);
    Colour sum{kHalf, kHalf, kHalf};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int pixel = window.first; pixel < window.end; ++pixel) {
      const int weight = weights[(pixel - window.first) * length + entry];
      const Colour c = read(pixel);
      sum = {sum.red + weight * c.red, sum.green + weight * c.green, sum.blue + weight * c.blue};
    }
    return {clamp_byte(sum.red >> kWeightBits), clamp_byte(sum.green >> kWeightBits),
            clamp_byte(sum.blue >> kWeightBits)};
  }
};

// The frame's pixels on one axis that any window holds.
Window used_pixels(const Axis& axis, Filter filter) {
  Window used(axis, filter, axis.begin());
  used.end = Window(axis, filter, axis.end() - 1).end;
  return used;
}

struct SamplePillow {
  Table down, across;
  Window rows, columns;
  // Packed colours, [images, used rows, shown columns].
  uint32_t* narrowed;

  SamplePillow(const Geometry& g, char* workspace)
      : down(g.y, workspace),
        across(g.x, workspace + Table::bytes(g.y)),
        rows(used_pixels(g.y, g.filter)),
        columns(used_pixels(g.x, g.filter)),
        narrowed(reinterpret_cast<uint32_t*>(workspace + Table::bytes(g.y) + Table::bytes(g.x))) {}

  GRAFT_HD int row_count() const { return rows.end - rows.first; }

  GRAFT_HD Colour operator()(const Geometry& g, int64_t image, int y, int x) const {
    const uint32_t* column = narrowed + image * row_count() * across.length + (x - g.x.begin());
    return down.apply(y - g.y.begin(), [&](int row) {
      return Colour::unpack(column[(row - rows.first) * across.length]);
    });
  }
};

struct FillTables {
  Geometry g;
  SamplePillow p;

  GRAFT_HD void operator()(int64_t item) const {
    const int entry = static_cast<int>(item);
    entry < p.down.length ? p.down.fill(g.y, g.filter, entry)
                          : p.across.fill(g.x, g.filter, entry - p.down.length);
  }
};

template <typename Byte>
struct NarrowRows {
  Geometry g;
  SamplePillow p;

  GRAFT_HD void operator()(int64_t item) const {
    const int64_t row = item / p.across.length, image = row / p.row_count();
    const int y = p.rows.first + static_cast<int>(row % p.row_count());
    const auto read = [&](int x) { return read_pixel<Byte>(g, image, y, x); };
    p.narrowed[item] = p.across.apply(static_cast<int>(item % p.across.length), read).packed();
  }
};

constexpr int kRowThreads = 256;
constexpr size_t kMaxRowBytes = 48 * 1024;

// A block to a row, whose pixels it converts once, into shared memory.
template <typename Byte>
__global__ void __launch_bounds__(kRowThreads)
    narrow_rows_kernel(const __grid_constant__ Geometry g, const __grid_constant__ SamplePillow p) {
  extern __shared__ uint32_t row_pixels[];
  const int row = blockIdx.x, image = row / p.row_count(), y = p.rows.first + row % p.row_count();
#pragma unroll 4
  for (int x = p.columns.first + threadIdx.x; x < p.columns.end; x += kRowThreads) {
    row_pixels[x - p.columns.first] = read_pixel<Byte>(g, image, y, x).packed();
  }
  __syncthreads();
  const uint32_t* pixels = row_pixels;
  const auto read = [&](int x) { return Colour::unpack(pixels[x - p.columns.first]); };
  for (int entry = threadIdx.x; entry < p.across.length; entry += kRowThreads) {
    p.narrowed[int64_t{row} * p.across.length + entry] = p.across.apply(entry, read).packed();
  }
}

template <typename Byte>
Status fit(const Call& call, const Geometry& g, bool tuned) {
  if (g.filter == Filter::kLinear) return write_picture(call, g, SampleLinear<Byte>{}, tuned);
  const SamplePillow p(g, static_cast<char*>(call.workspace));
  GRAFT_TRY(for_each(call, p.down.length + p.across.length, 32, FillTables{g, p}));
  const int64_t rows = g.picture.shape[0] * p.row_count();
  const size_t row_bytes = sizeof(uint32_t) * (p.columns.end - p.columns.first);
  if (tuned && rows > 0 && rows <= INT32_MAX && row_bytes <= kMaxRowBytes) {
    narrow_rows_kernel<Byte>
        <<<static_cast<unsigned>(rows), kRowThreads, row_bytes, call.stream>>>(g, p);
    GRAFT_TRY(check_launch());
  } else {
    GRAFT_TRY(for_each(call, rows * p.across.length, 32, NarrowRows<Byte>{g, p}));
  }
  return write_picture(call, g, p, tuned);
}

}  // namespace

bool has_packed_pixels(const Tensor& picture) {
  return size_of(picture.type) == 2 && picture.is_channels_last() && picture.pixel_stride() == 8 &&
         picture.shape[1] + picture.channel_padding == 8 && picture.is_aligned(16);
}

size_t workspace_size(int64_t images, const Axis& y, const Axis& x) {
  return Table::bytes(y) + Table::bytes(x) + sizeof(uint32_t) * images * y.source * x.size;
}

Status launch(const Call& call, const Geometry& g, bool tuned) {
  switch (g.frame.type) {
    case DType::kUInt8:
      return fit<uint8_t>(call, g, tuned);
    case DType::kFloat16:
      return fit<__half>(call, g, tuned);
    default:
      return fit<float>(call, g, tuned);
  }
}

}  // namespace trtgraft::frame
