#include "cpu/gemms.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "core/integers.hpp"
#include "cpu/convert.hpp"
#include "cpu/factor.hpp"
#include "cpu/sgemm.hpp"
#include "numerics/microscale.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse::cpu {
namespace {

// A task makes one block of output. Its three FP32 buffers come to 1 MiB, about a core's L2.
constexpr int kBlockRows = 384;
constexpr int kBlockColumns = 256;
constexpr int kBlockDepth = 256;
static_assert(kBlockRows % kPatchRows == 0 && kBlockColumns % kPatchColumns == 0);
static_assert(std::max({kBlockRows, kBlockColumns, kBlockDepth}) <= kMostPieceSize);

int whole_patches(int rows) { return round_up(rows, kPatchRows); }

struct alignas(64) Scratch {
  std::array<float, std::size_t{kBlockRows} * kBlockDepth> a;
  std::array<float, std::size_t{kBlockColumns} * kBlockDepth> b;
  std::array<float, std::size_t{kBlockRows} * kBlockColumns> sums;

  float* sums_of(std::ptrdiff_t row) { return &sums[row * kBlockColumns]; }

  void clear_sums(int rows) {
    std::fill_n(sums.begin(), whole_patches(rows) * kBlockColumns, 0.0F);
  }

  void scale_sums(int rows, const ProductScale& scale, int expert) {
    if (!scale) return;
    const float factor = scale.of(expert);
    std::for_each_n(sums.begin(), rows * kBlockColumns, [factor](float& sum) { sum *= factor; });
  }

  void store_sums(DType dtype, const Matrix& out, Range rows, Range columns) {
    for (int row = 0; row < rows.size; ++row) {
      narrow(dtype, sums_of(row), out, rows.begin + row, columns);
    }
  }
};

// Left uninitialised: a small call touches few of its pages.
std::unique_ptr<Scratch[]> scratch_for(const Call& call) {
  return std::unique_ptr<Scratch[]>(new Scratch[call.threads]);
}

// The batch's rows as the outputs of a factor, or `as_depth`.
Factor rows_of(const Call& call, const Matrix& x, int /*expert*/, bool as_depth) {
  return {PlainLines{x, call.dtype}, as_depth};
}

Factor rows_of(const Call& call, const Blocks& x, int expert, bool as_depth) {
  return {BlockLines{x, as_depth, call.before[expert].rows, call.before[expert].blocks}, false};
}

const float* amax_of(const Matrix& x) { return x.amax; }
const float* amax_of(const Blocks& /*x*/) { return nullptr; }

// The columns that one of two weights side by side multiplies.
Matrix part_of(const Call& call, const Matrix& x, int part, int parts) {
  return x.column_slice(part * (x.columns / parts), x.columns / parts, call.dtype);
}

Blocks part_of(const Call& /*call*/, const Blocks& x, int part, int parts) {
  return x.part(part, parts);
}

template <class T>
Factor weights_of(const Call& call, const Weights& w, int part, int expert) {
  const ExpertMatrices& matrices = w.parts[part];
  if (w.scales[part]) {
    return {WeightLines{matrices.stored_by<std::uint8_t>(expert), w.scales[part], expert}, false};
  }
  return {PlainLines{matrices.stored_by<T>(expert), call.dtype}, matrices.transposed};
}

enum class Product { kBlas, kOrdered };  // see sgemm.hpp

// scratch.sums += a[rows] b[columns]^T over `depth`.
void multiply_block(Product product, const Factor& a, Range rows, const Factor& b, Range columns,
                    Range depth, Scratch& scratch) {
  const int padded_rows = whole_patches(rows.size);
  for (int begin = depth.begin; begin < depth.end(); begin += kBlockDepth) {
    const Range step{begin, std::min(kBlockDepth, depth.end() - begin)};
    const ProductShape shape{rows.size, columns.size, step.size};
    const Panel left = a.as_panel(rows, step, scratch.a.data());
    if (product == Product::kOrdered) {
      const int filled = rows.size * step.size;
      std::fill_n(scratch.a.begin() + filled, padded_rows * step.size - filled, 0.0F);
      b.as_patches(columns, step, scratch.b.data());
      ordered_product(shape, left, scratch.b.data(), scratch.sums.data(), kBlockColumns);
    } else {
      const Panel right = b.as_panel(columns, step, scratch.b.data());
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

// A transposed gradient is turned only here, so that its sums do not depend on its layout.
void store_gradient(const WeightGradient& dw, const Matrix& target, Range rows, Range columns,
                    Scratch& scratch) {
  const bool transposed = dw.matrices.transposed;
  if (!transposed && !dw.accumulate) {
    scratch.store_sums(dw.dtype, target, rows, columns);
    return;
  }
  const Range lines = transposed ? columns : rows;
  const Range along = transposed ? rows : columns;
  for (int line = 0; line < lines.size; ++line) {
    std::array<float, std::max(kBlockRows, kBlockColumns)> values{};
    if (dw.accumulate) widen(dw.dtype, target, lines.begin + line, along, values.data());
    for (int i = 0; i < along.size; ++i) {
      values[i] += transposed ? scratch.sums_of(i)[line] : scratch.sums_of(line)[i];
    }
    narrow(dw.dtype, values.data(), target, lines.begin + line, along);
  }
}

// y = x w^T + bias on the live rows, for weights in one part or in two side by side.
template <class Rows>
void multiply_rows(const Call& call, const Rows& x, const Weights& w, const Bias& bias,
                   const Matrix& y) {
  const std::vector<Segment> segments = call.segments(kBlockRows);
  const std::vector<Range> column_blocks = split({0, y.columns}, kBlockColumns);
  const int depth = w.parts[0].columns();
  const auto scratches = scratch_for(call);
  // Only the narrower types promise a row the same bits in any batch.
  const bool is_fp32 = call.dtype == DType::kFloat32 && std::is_same_v<Rows, Matrix>;
  const Product product = is_fp32 ? Product::kBlas : Product::kOrdered;
  visit_float(call.dtype, [&](auto element) {
    using T = decltype(element);
    call.in_parallel(segments.size() * column_blocks.size(), [&](std::size_t task, int thread) {
      const Segment& segment = segments[task / column_blocks.size()];
      const Range columns = column_blocks[task % column_blocks.size()];
      Scratch& scratch = scratches[thread];
      scratch.clear_sums(segment.rows.size);
      for (int part = 0; part < w.part_count(); ++part) {
        const Factor rows =
            rows_of(call, part_of(call, x, part, w.part_count()), segment.expert, false);
        const Factor weights = weights_of<T>(call, w, part, segment.expert);
        multiply_block(product, rows, segment.rows, weights, columns, {0, depth}, scratch);
      }
      scratch.scale_sums(segment.rows.size, {amax_of(x), w.parts[0].stored.amax}, segment.expert);
      if (bias.values) add_bias<T>(bias, segment, columns, scratch);
      scratch.store_sums(call.dtype, y, segment.rows, columns);
    });
  });
}

}  // namespace

template <class Rows>
void linear(const Call& call, const Rows& x, const Weights& w, const Bias& bias, const Matrix& y) {
  if (w.side_by_side) {
    multiply_rows(call, x, w, bias, y);
    return;
  }
  for (int part = 0; part < w.part_count(); ++part) {
    const auto of_part = [&](const Matrix& matrix) {
      return part_of(call, matrix, part, w.part_count());
    };
    multiply_rows(call, x, {{w.parts[part]}, false, {w.scales[part]}},
                  {of_part(bias.values), bias.scale}, of_part(y));
  }
}

template <class Rows>
void sum_outer_products(const Call& call, const Rows& dy, const Rows& x, const WeightGradient& dw) {
  const std::vector<Range> row_blocks = split({0, dw.matrices.rows()}, kBlockRows);
  const std::vector<Range> column_blocks = split({0, dw.matrices.columns()}, kBlockColumns);
  const std::size_t blocks = row_blocks.size() * column_blocks.size();
  const auto scratches = scratch_for(call);
  visit_float(dw.dtype, [&](auto element) {
    call.in_parallel(call.experts.size() * blocks, [&](std::size_t task, int thread) {
      const auto expert = static_cast<int>(task / blocks);
      if (dw.accumulate && call.experts[expert].size == 0) return;
      const Range rows = row_blocks[task % blocks / column_blocks.size()];
      const Range columns = column_blocks[task % column_blocks.size()];
      const Matrix target = dw.matrices.stored_by<decltype(element)>(expert);
      Scratch& scratch = scratches[thread];
      scratch.clear_sums(rows.size);
      multiply_block(Product::kBlas, rows_of(call, dy, expert, true), rows,
                     rows_of(call, x, expert, true), columns, call.experts[expert], scratch);
      scratch.scale_sums(rows.size, {amax_of(dy), amax_of(x)}, expert);
      store_gradient(dw, target, rows, columns, scratch);
    });
  });
}

template void linear(const Call&, const Matrix&, const Weights&, const Bias&, const Matrix&);
template void linear(const Call&, const Blocks&, const Weights&, const Bias&, const Matrix&);
template void sum_outer_products(const Call&, const Matrix&, const Matrix&, const WeightGradient&);
template void sum_outer_products(const Call&, const Blocks&, const Blocks&, const WeightGradient&);

}  // namespace moefuse::cpu
