// Where the values and scales of a quantized tensor lie. Users store this layout: see docs/fp8.md.
//
// The tensor is groups of rows, each quantized on its own, and both of its arrays hold one group
// after the other. A group is an expert's rows of a batch, or one matrix of a stack.
#pragma once

#include <cstdint>

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/portability.hpp"
#include "numerics/microscale.hpp"

namespace moefuse {

// A row of an array of scales is a whole number of vectors.
constexpr int kScaleRowMultiple = 4;

// All that the size of some groups depends on. Each is a sum over them.
struct RowTotals {
  int rows;
  int padded_rows;
  int blocks;
  int padded_blocks;
  int runs;         // of 16 rows
  int half_blocks;  // of 64

  MOEFUSE_HOST_DEVICE static RowTotals of_group(int rows) {
    return {rows,
            round_up(rows, kScaleRowMultiple),
            blocks_in(rows),
            round_up(blocks_in(rows), kScaleRowMultiple),
            ceil_div(rows, kRunValues),
            ceil_div(rows, kBlockSize / 2)};
  }

  // At least those of any counts.
  static RowTotals most(int rows, int experts) {
    const int groups = smaller(rows, experts);
    const auto pieces = [&](int size) { return (rows + (size - 1) * groups) / size; };
    const int padding = (kScaleRowMultiple - 1) * groups;
    const int blocks = pieces(kBlockSize);
    return {
        rows, rows + padding, blocks, blocks + padding, pieces(kRunValues), pieces(kBlockSize / 2)};
  }

  MOEFUSE_HOST_DEVICE RowTotals operator+(const RowTotals& other) const {
    return {rows + other.rows,     padded_rows + other.padded_rows,
            blocks + other.blocks, padded_blocks + other.padded_blocks,
            runs + other.runs,     half_blocks + other.half_blocks};
  }
};

struct QuantizedGroup {
  int rows;
  std::int64_t first_value;
  std::int64_t first_scale;
};

struct QuantizedLayout {
  int columns;
  bool square;      // a scale covers 128 x 128 values, not a line of 128
  bool columnwise;  // lines run down the columns, and a group's values are stored transposed

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t scale_count(const RowTotals& totals) const {
    const std::int64_t column_blocks = blocks_in(columns);
    if (square == columnwise) return column_blocks * scale_row(totals);
    return std::int64_t{totals.blocks} * scale_row(totals);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE QuantizedGroup group_after(const RowTotals& earlier,
                                                               int rows) const {
    return {rows, std::int64_t{earlier.rows} * columns, scale_count(earlier)};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE QuantizedGroup group_of_stack(int index, int rows) const {
    return {rows, std::int64_t{index} * rows * columns,
            index * scale_count(RowTotals::of_group(rows))};
  }

  // A line is a row or a column of the group, and depth runs along it.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int lines(const QuantizedGroup& group) const {
    return columnwise ? columns : group.rows;
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int depth(const QuantizedGroup& group) const {
    return columnwise ? group.rows : columns;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t value_index(const QuantizedGroup& group, int line,
                                                             int at_depth) const {
    return group.first_value + std::int64_t{line} * depth(group) + at_depth;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t scale_index(const QuantizedGroup& group, int line,
                                                             int at_depth) const {
    const std::int64_t stride = scale_row(RowTotals::of_group(group.rows));
    return group.first_scale + (square ? line / kBlockSize * stride + at_depth / kBlockSize
                                       : at_depth / kBlockSize * stride + line);
  }

  // The length of a row of scales: they run along the depth if square, and else across the lines.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int scale_row(const RowTotals& totals) const {
    if (square == columnwise) return square ? totals.padded_blocks : totals.padded_rows;
    return round_up(square ? blocks_in(columns) : columns, kScaleRowMultiple);
  }
};

}  // namespace moefuse
