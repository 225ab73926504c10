#include "cpu/gemms.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "core/integers.hpp"
#include "cpu/convert.hpp"
#include "cpu/sgemm.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse::cpu {
namespace {

// A task makes one block of output. Its three FP32 buffers come to 1 MiB, about a core's L2.
constexpr int kBlockRows = 384;
constexpr int kBlockColumns = 256;
constexpr int kBlockDepth = 256;
static_assert(kBlockRows % kPatchRows == 0 && kBlockColumns % kPatchColumns == 0);

int whole_patches(int rows) { return ceil_div(rows, kPatchRows) * kPatchRows; }

struct alignas(64) Scratch {
  std::array<float, std::size_t{kBlockRows} * kBlockDepth> a;
  std::array<float, std::size_t{kBlockColumns} * kBlockDepth> b;
  std::array<float, std::size_t{kBlockRows} * kBlockColumns> sums;

  float* sums_of(std::ptrdiff_t row) { return &sums[row * kBlockColumns]; }

  void clear_sums(int rows) {
    std::fill_n(sums.begin(), whole_patches(rows) * kBlockColumns, 0.0F);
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

// A factor of the product, logically [outputs, depth].
struct Factor {
  Matrix stored;
  bool transposed;

  // FP32 is read in place.
  Panel as_panel(const Call& call, Range outputs, Range depth, float* buffer) const {
    const Range rows = transposed ? depth : outputs;
    const Range columns = transposed ? outputs : depth;
    if (call.dtype == DType::kFloat32) {
      return {stored.at<float>(rows.begin, columns.begin), static_cast<int>(stored.stride),
              transposed};
    }
    float* target = buffer;
    for (int row = rows.begin; row < rows.end(); ++row, target += columns.size) {
      widen(call.dtype, stored, row, columns, target);
    }
    return {buffer, columns.size, transposed};
  }

  // Into the layout that ordered_product() reads, a half-filled last patch completed with zeros.
  void as_patches(const Call& call, Range outputs, Range depth, float* buffer) const {
    const auto place = [&](int output, int k) {
      return buffer + packed_offset(output, k, depth.size);
    };
    const int padded = ceil_div(outputs.size, kPatchColumns) * kPatchColumns;
    std::array<float, std::max(kBlockColumns, kBlockDepth)> line{};
    if (transposed) {
      for (int k = 0; k < depth.size; ++k) {
        widen(call.dtype, stored, depth.begin + k, outputs, line.data());
        for (int output = 0; output < padded; output += kPackedColumns) {
          std::copy_n(&line[output], kPackedColumns, place(output, k));
        }
      }
      return;
    }
    for (int output = 0; output < padded; ++output) {
      if (output == outputs.size) line.fill(0.0F);
      if (output < outputs.size) {
        widen(call.dtype, stored, outputs.begin + output, depth, line.data());
      }
      for (int k = 0; k < depth.size; ++k) *place(output, k) = line[k];
    }
  }
};

enum class Product { kBlas, kOrdered };  // see sgemm.hpp

// scratch.sums += a[rows] b[columns]^T over `depth`.
void multiply_block(const Call& call, Product product, const Factor& a, Range rows, const Factor& b,
                    Range columns, Range depth, Scratch& scratch) {
  const int padded_rows = whole_patches(rows.size);
  for (int begin = depth.begin; begin < depth.end(); begin += kBlockDepth) {
    const Range step{begin, std::min(kBlockDepth, depth.end() - begin)};
    const ProductShape shape{rows.size, columns.size, step.size};
    const Panel left = a.as_panel(call, rows, step, scratch.a.data());
    if (product == Product::kOrdered) {
      const int filled = rows.size * step.size;
      std::fill_n(scratch.a.begin() + filled, padded_rows * step.size - filled, 0.0F);
      b.as_patches(call, columns, step, scratch.b.data());
      ordered_product(shape, left, scratch.b.data(), scratch.sums.data(), kBlockColumns);
    } else {
      const Panel right = b.as_panel(call, columns, step, scratch.b.data());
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
void multiply_rows(const Call& call, const Matrix& x, const Weights& w, const Bias& bias,
                   const Matrix& y) {
  const std::vector<Segment> segments = call.segments(kBlockRows);
  const std::vector<Range> column_blocks = split({0, y.columns}, kBlockColumns);
  const int depth = w.parts[0].columns();
  const auto scratches = scratch_for(call);
  // Only the 16-bit types promise a row the same bits in any batch.
  const Product product = call.dtype == DType::kFloat32 ? Product::kBlas : Product::kOrdered;
  visit_float(call.dtype, [&](auto element) {
    using T = decltype(element);
    call.in_parallel(segments.size() * column_blocks.size(), [&](std::size_t task, int thread) {
      const Segment& segment = segments[task / column_blocks.size()];
      const Range columns = column_blocks[task % column_blocks.size()];
      Scratch& scratch = scratches[thread];
      scratch.clear_sums(segment.rows.size);
      for (int part = 0; part < w.part_count(); ++part) {
        const Factor rows{x.column_slice(part * depth, depth, call.dtype), false};
        const Factor weights{w.parts[part].stored_by<T>(segment.expert), w.parts[part].transposed};
        multiply_block(call, product, rows, segment.rows, weights, columns, {0, depth}, scratch);
      }
      if (bias.values) add_bias<T>(bias, segment, columns, scratch);
      scratch.store_sums(call.dtype, y, segment.rows, columns);
    });
  });
}

}  // namespace

void linear(const Call& call, const Matrix& x, const Weights& w, const Bias& bias,
            const Matrix& y) {
  if (w.side_by_side) {
    multiply_rows(call, x, w, bias, y);
    return;
  }
  const int outputs = w.parts[0].rows();
  for (int part = 0; part < w.part_count(); ++part) {
    const auto of_part = [&](const Matrix& matrix) {
      return matrix.column_slice(part * outputs, outputs, call.dtype);
    };
    multiply_rows(call, x, {{w.parts[part]}}, {of_part(bias.values), bias.scale}, of_part(y));
  }
}

void sum_outer_products(const Call& call, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw) {
  const std::vector<Range> row_blocks = split({0, dy.columns}, kBlockRows);
  const std::vector<Range> column_blocks = split({0, x.columns}, kBlockColumns);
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
      multiply_block(call, Product::kBlas, {dy, true}, rows, {x, true}, columns,
                     call.experts[expert], scratch);
      store_gradient(dw, target, rows, columns, scratch);
    });
  });
}

}  // namespace moefuse::cpu
