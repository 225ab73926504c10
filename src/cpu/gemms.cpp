#include "cpu/gemms.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

#include "core/integers.hpp"
#include "cpu/sgemm.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse::cpu {
namespace {

// A task makes one block of output. Its three FP32 buffers come to 1 MiB, about a core's L2.
constexpr int kBlockRows = 384;
constexpr int kBlockColumns = 256;
constexpr int kBlockDepth = 256;
static_assert(kBlockRows % kPatchRows == 0 && kBlockColumns % kPatchColumns == 0);

struct alignas(64) Scratch {
  std::array<float, std::size_t{kBlockRows} * kBlockDepth> a;
  std::array<float, std::size_t{kBlockColumns} * kBlockDepth> b;
  std::array<float, std::size_t{kBlockRows} * kBlockColumns> sums;

  float* sums_of(std::ptrdiff_t row) { return &sums[row * kBlockColumns]; }

  void clear_sums(int rows) { std::fill_n(sums.begin(), rows * kBlockColumns, 0.0F); }

  template <class T>
  void store_sums(const Matrix& out, Range rows, Range columns) {
    for (int row = 0; row < rows.size; ++row) {
      std::transform(sums_of(row), sums_of(row) + columns.size,
                     out.at<T>(rows.begin + row, columns.begin), [](float sum) { return T(sum); });
    }
  }
};

// Left uninitialised: a small call touches few of its pages.
std::unique_ptr<Scratch[]> scratch_for(const Call& call) {
  return std::unique_ptr<Scratch[]>(new Scratch[call.threads]);
}

// A factor of the product, logically [outputs, depth].
struct Factor {
  Matrix stored;
  bool transposed;

  // FP32 is read in place.
  template <class T>
  Panel widen(Range outputs, Range depth, float* buffer) const {
    const Range rows = transposed ? depth : outputs;
    const Range columns = transposed ? outputs : depth;
    if constexpr (std::is_same_v<T, float>) {
      return {stored.at<float>(rows.begin, columns.begin), static_cast<int>(stored.stride),
              transposed};
    } else {
      float* target = buffer;
      for (int row = rows.begin; row < rows.end(); ++row) {
        const T* source = stored.at<T>(row, columns.begin);
        target = std::transform(source, source + columns.size, target,
                                [](T value) { return static_cast<float>(value); });
      }
      return {buffer, columns.size, transposed};
    }
  }

  // Into the layout that ordered_product() reads, a half-filled last patch completed with zeros.
  template <class T>
  void widen_to_patches(Range outputs, Range depth, float* buffer) const {
    const std::int64_t output_step = transposed ? 1 : stored.stride;
    const std::int64_t depth_step = transposed ? stored.stride : 1;
    for (int first = outputs.begin; first < outputs.end(); first += kPatchColumns) {
      const int width = std::min(kPatchColumns, outputs.end() - first);
      for (int k = depth.begin; k < depth.end(); ++k, buffer += kPatchColumns) {
        const T* source = stored.at<T>(0) + first * output_step + k * depth_step;
        for (int i = 0; i < width; ++i) buffer[i] = static_cast<float>(source[i * output_step]);
        std::fill(buffer + width, buffer + kPatchColumns, 0.0F);
      }
    }
  }
};

// scratch.sums = a[rows] b[columns]^T over `depth`. With kOrdered, see ordered_product().
template <class T, bool kOrdered>
void multiply_block(const Factor& a, Range rows, const Factor& b, Range columns, Range depth,
                    Scratch& scratch) {
  const int padded_rows = ceil_div(rows.size, kPatchRows) * kPatchRows;
  scratch.clear_sums(padded_rows);
  for (int begin = depth.begin; begin < depth.end(); begin += kBlockDepth) {
    const Range step{begin, std::min(kBlockDepth, depth.end() - begin)};
    const ProductShape shape{rows.size, columns.size, step.size};
    const Panel left = a.widen<T>(rows, step, scratch.a.data());
    if constexpr (kOrdered) {
      std::fill_n(scratch.a.begin() + rows.size * step.size, (padded_rows - rows.size) * step.size,
                  0.0F);
      b.widen_to_patches<T>(columns, step, scratch.b.data());
      ordered_product(shape, left, scratch.b.data(), scratch.sums.data(), kBlockColumns);
    } else {
      const Panel right = b.widen<T>(columns, step, scratch.b.data());
      blas_product(shape, left, right, scratch.sums.data(), kBlockColumns);
    }
  }
}

template <class T>
void add_bias(const Bias& bias, const Segment& segment, Range columns, Scratch& scratch) {
  const T* values = bias.values.at<T>(segment.expert, columns.begin);
  for (int row = 0; row < segment.rows.size; ++row) {
    const float scale = load_scale(bias.scale, segment.rows.begin + row);
    float* sums = scratch.sums_of(row);
    for (int i = 0; i < columns.size; ++i) sums[i] += scale * static_cast<float>(values[i]);
  }
}

}  // namespace

void linear(const Call& call, const Matrix& x, const ExpertMatrices& w, const Bias& bias,
            const Matrix& y) {
  const std::vector<Segment> segments = call.segments(kBlockRows);
  const std::vector<Range> column_blocks = split({0, y.columns}, kBlockColumns);
  const auto scratches = scratch_for(call);
  call.visit_element([&](auto element) {
    using T = decltype(element);
    // Only the 16-bit types promise a row the same bits in any batch.
    constexpr bool kOrdered = !std::is_same_v<T, float>;
    call.in_parallel(segments.size() * column_blocks.size(), [&](std::size_t task, int thread) {
      const Segment& segment = segments[task / column_blocks.size()];
      const Range columns = column_blocks[task % column_blocks.size()];
      Scratch& scratch = scratches[thread];
      multiply_block<T, kOrdered>({x, false}, segment.rows,
                                  {w.stored_by<T>(segment.expert), w.transposed}, columns,
                                  {0, x.columns}, scratch);
      if (bias.values) add_bias<T>(bias, segment, columns, scratch);
      scratch.store_sums<T>(y, segment.rows, columns);
    });
    for (int row = call.live_rows(); row < y.rows; ++row) std::fill_n(y.at<T>(row), y.columns, T{});
  });
}

void sum_outer_products(const Call& call, const Matrix& left, const Matrix& right,
                        const ExpertMatrices& out) {
  const std::vector<Range> row_blocks = split({0, out.stored.rows}, kBlockRows);
  const std::vector<Range> column_blocks = split({0, out.stored.columns}, kBlockColumns);
  const std::size_t blocks = row_blocks.size() * column_blocks.size();
  const auto scratches = scratch_for(call);
  call.visit_element([&](auto element) {
    using T = decltype(element);
    call.in_parallel(out.experts * blocks, [&](std::size_t task, int thread) {
      const auto expert = static_cast<int>(task / blocks);
      const Range rows = row_blocks[task % blocks / column_blocks.size()];
      const Range columns = column_blocks[task % column_blocks.size()];
      Scratch& scratch = scratches[thread];
      multiply_block<T, false>({left, true}, rows, {right, true}, columns, call.experts[expert],
                               scratch);
      scratch.store_sums<T>(out.stored_by<T>(expert), rows, columns);
    });
  });
}

}  // namespace moefuse::cpu
