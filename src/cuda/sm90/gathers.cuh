// TMA cannot gather. So the loader warp copies a gathered operand itself, 16 bytes a lane, to where
// TMA would have put it: swizzled, and with zeros for what lies past an edge.
//
// A gather is made for a tile, and the whole warp calls copy() for each step in turn. Beside the
// MMAs that warp gets through about 200 instructions in a step, so every one counts, and
// most of all a multiplication to 64 bits: see bytes_after().
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// The warp takes eight rows in a pass, which is the period of the swizzle, and four lanes share a
// row. With eight to a row, a copy would take whole cache lines, but need twice the addresses.
constexpr int kPassRows = 8;
constexpr int kRowLanes = kWarpSize / kPassRows;

// This lane's. Eight lanes write together, and rows four apart share no bank.
__device__ __forceinline__ int row_in_pass() {
  return lane_index() / 8 + lane_index() / kRowLanes % 2 * 4;
}

// How many of this lane's rows are among the first `rows`.
__device__ __forceinline__ int passes_in(int rows) {
  return ceil_div(rows - row_in_pass(), kPassRows);
}

// One lane's copies of a step: kRows rows, which count on through consecutive boxes, kBoxes wide.
template <int kRows, int kBoxes>
class RowCopies {
 public:
  static constexpr int kPasses = kRows / kPassRows;

  // row_of(this lane's first vector in row 0 of the data, pass) is that vector in the pass's row.
  template <class RowOfPass>
  __device__ __forceinline__ RowCopies(const Matrix& rows, int column, RowOfPass row_of) {
    const auto* first = rows.at<std::uint16_t>(0, column + vector() * kVectorElements);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources_[pass] = row_of(first, pass);
  }

  // Those of a later step, if the rows stay the same.
  [[nodiscard]] __device__ __forceinline__ RowCopies to_the_right(unsigned columns) const {
    const unsigned bytes = columns * sizeof(*sources_[0]);
    RowCopies moved = *this;
#pragma unroll
    for (auto& source : moved.sources_) source = bytes_after(source, bytes);
    return moved;
  }

  // The first `zero_rows`, and all from `columns` on, become zeros and are not read.
  //
  // The branch also has all addresses worked out before it. A copy holds on to the registers of its
  // address for some 50 cycles, and ptxas would otherwise put every address in the same two.
  __device__ __forceinline__ void start(const Box* boxes, int zero_rows, int columns) const {
    if (zero_rows <= 0 && columns >= kBoxes * kBoxSize) {
      start_where(boxes, [](int /*above*/, int /*ahead*/) { return true; });
    } else {
      start_where(boxes, [&](int above, int ahead) {
        return above >= zero_rows - row_in_pass() && (ahead + vector()) * kVectorElements < columns;
      });
    }
  }

 private:
  static constexpr int kRowVectors = kBoxSize / kVectorElements;

  static __device__ int vector() { return lane_index() % kRowLanes; }

  template <class Exists>
  __device__ __forceinline__ void start_where(const Box* boxes, Exists exists) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int above = pass * kPassRows;
#pragma unroll
      for (int ahead = 0; ahead < kBoxes * kRowVectors; ahead += kRowLanes) {
        const int swizzled = (ahead % kRowVectors + vector()) ^ row_in_pass();
        const SharedAddress in_first_pass =
            address_of(boxes) + (row_in_pass() * kRowVectors + swizzled) * kVectorBytes;
        const int first_row = ahead / kRowVectors * kRows + above;
        start_copy_or_clear(in_first_pass + first_row * kRowVectors * kVectorBytes,
                            sources_[pass] + ahead * kVectorElements, exists(above, ahead));
      }
    }
  }

  const std::uint16_t* sources_[kPasses];
};

// The batch's rows are the tile's lines, with its padding on top.
class LineGather {
  using Copies = RowCopies<kTileLines, 1>;

 public:
  __device__ __forceinline__ LineGather(const Matrix& rows, const Tile& tile, int first_column)
      : columns_(rows.columns - first_column),
        padding_(tile.line_begin),
        copies_(rows, first_column, [&](const std::uint16_t* first, int pass) {
          const int above = pass * kPassRows;
          const int* tokens = rows.tokens + (tile.origin + row_in_pass());
          const bool is_live = pass >= passes_in(tile.line_begin);
          return rows_below<std::uint16_t>(first, load_read_only_if<int>(is_live, tokens + above),
                                           rows);
        }) {}

  __device__ __forceinline__ void copy(const Box* boxes, int step) const {
    const int column = step * kBoxSize;
    copies_.to_the_right(column).start(boxes, padding_, columns_ - column);
  }

 private:
  int columns_;
  int padding_;
  Copies copies_;
};

// The batch's rows are summed over, and their columns are the tile's lines. A short step has its
// zeros first, as the other operand has (see operands.cuh).
//
// Tokens are read for several steps at once. Lane l holds row l % kPassRows of each pass of step
// l / kPassRows.
class DepthGather {
  using Copies = RowCopies<kBoxSize, kTileLines / kBoxSize>;
  static constexpr unsigned kHeldSteps = kWarpSize / kPassRows;

 public:
  // If `is_compact`, all rows of the data begin within 4 GiB.
  __device__ __forceinline__ DepthGather(const Matrix& rows, bool is_compact, const Tile& tile)
      : rows_(rows), is_compact_(is_compact), tile_(tile) {
    read_tokens(tile.depth);
  }

  __device__ __forceinline__ void copy(const Box* boxes, int step) {
    const int remaining = tile_.depth - step * kBoxSize;
    const Copies copies = copies_of(step);
    if ((step + 1) % kHeldSteps == 0) read_tokens(remaining - kBoxSize);
    copies.start(boxes, kBoxSize - remaining, tile_.line_end);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Copies copies_of(int step) const {
    const auto lane = static_cast<int>(step % kHeldSteps * kPassRows) + row_in_pass();
    const auto row_bytes = static_cast<unsigned>(rows_.stride * sizeof(std::uint16_t));
    unsigned tokens[Copies::kPasses];
#pragma unroll
    for (int pass = 0; pass < Copies::kPasses; ++pass) {
      tokens[pass] = from_lane(tokens_[pass], lane);
    }
    const auto near = [&](const std::uint16_t* first, int pass) {
      return bytes_after(first, tokens[pass] * row_bytes);
    };
    const auto anywhere = [&](const std::uint16_t* first, int pass) {
      return rows_below<std::uint16_t>(first, tokens[pass], rows_);
    };
    return is_compact_ ? Copies(rows_, tile_.origin, near) : Copies(rows_, tile_.origin, anywhere);
  }

  // From the step that begins this many rows before the end.
  __device__ __forceinline__ void read_tokens(int remaining) {
    remaining -= lane_index() / kPassRows * kBoxSize;
    const int from_end = larger(remaining, kBoxSize) - lane_index() % kPassRows;
    const int* first = rows_.tokens + (tile_.depth_begin + tile_.depth - from_end);
#pragma unroll
    for (int pass = 0; pass < Copies::kPasses; ++pass) {
      const int above = pass * kPassRows;
      tokens_[pass] = load_read_only_if<int>(from_end - remaining <= above, first + above);
    }
  }

  const Matrix& rows_;
  bool is_compact_;
  const Tile& tile_;
  int tokens_[Copies::kPasses];
};

}  // namespace moefuse::cuda::sm90
