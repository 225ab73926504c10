// A batch's matrix in FP8, as the GEMMs of the block recipe read it.
//
// The matrix is cut into squares of 128, anew from each expert's first row, and what a square has
// too few is zeros. So a GEMM meets no ragged edge and no other expert's rows, for any counts. The
// layout is private: it passes from one step to the next, and is never stored.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "core/portability.hpp"
#include "core/views.hpp"

namespace moefuse {

constexpr int kBlockSize = 128;

MOEFUSE_HOST_DEVICE constexpr int blocks_in(int size) { return ceil_div(size, kBlockSize); }

// One square, as 128 lines of E4M3 values with a scale each. A GEMM sums along the lines. They are
// the square's rows in a rowwise copy of the matrix, and its columns in a columnwise one.
struct alignas(kVectorBytes) Block {
  std::uint8_t values[kBlockSize * kBlockSize];
  float scales[kBlockSize];

  // Under the tensor cores' 128-byte swizzle, so that a plain copy brings a block to them.
  MOEFUSE_HOST_DEVICE static constexpr int value_index(int line, int depth) {
    return line * kBlockSize + (depth ^ line % 8 * kVectorBytes);
  }

  // Of 16 output columns, a thread of an MMA has 2q, 2q + 1, 2q + 8 and 2q + 9. Their scales are
  // one vector.
  MOEFUSE_HOST_DEVICE static constexpr int scale_index(int line) {
    return line / 16 * 16 + line % 8 / 2 * 4 + line % 16 / 8 * 2 + line % 2;
  }
};

// [row blocks, width] of them, rowwise or columnwise. An expert's row blocks follow the last one's.
struct Blocks {
  Block* data = nullptr;
  int width = 0;  // 0 if they are absent
  std::int64_t stride = 0;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] MOEFUSE_HOST_DEVICE Block& at(int row_block, int column_block) const {
    return data[row_block * stride + column_block];
  }

  // One of `count` matrices that lie side by side, each beginning with a new block.
  [[nodiscard]] Blocks part(int index, int count) const {
    return {*this ? &at(0, index * (width / count)) : nullptr, width / count, stride};
  }
};

// The two quantized copies of a matrix. Either may be absent.
struct BlockCopies {
  Blocks rowwise;
  Blocks columnwise;

  explicit operator bool() const { return rowwise || columnwise; }

  [[nodiscard]] BlockCopies part(int index, int count) const {
    return {rowwise.part(index, count), columnwise.part(index, count)};
  }
};

// Enough row blocks for any counts: each expert with a row may end in a block of one row.
constexpr int most_row_blocks(int rows, int experts, int block_rows = kBlockSize) {
  return (rows + (block_rows - 1) * smaller(rows, experts)) / block_rows;
}

constexpr int most_row_blocks(const Batch& batch) {
  return most_row_blocks(batch.rows, batch.counts.experts);
}

// The inverse: the most rows for which `row_blocks` are enough.
constexpr std::int64_t most_rows(std::int64_t row_blocks, int experts) {
  if (row_blocks < experts) return row_blocks;
  return (row_blocks + 1) * kBlockSize - 1 - std::int64_t{kBlockSize - 1} * experts;
}

}  // namespace moefuse
