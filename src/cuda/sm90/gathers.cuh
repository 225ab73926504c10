// TMA cannot gather. So the loader warp copies a gathered operand itself, 16 bytes a lane, to where
// TMA would have put it: swizzled, and with zeros for what lies past an edge. Eight lanes take a
// row of a box, and so the warp takes four rows in a pass.
//
// A gather is made for a tile. Its copy() is called by the whole warp, for each step in turn.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// One lane's vectors in consecutive boxes.
class GatherLane {
 public:
  static constexpr int kRowLanes = kBoxSize / kVectorElements;
  static constexpr int kPassRows = kWarpSize / kRowLanes;
  static constexpr int kWarpPasses = kWarpSize / kPassRows;
  static constexpr int kNoToken = -1;

  static __device__ int column() { return lane_index() % kRowLanes * kVectorElements; }

  // Given that lane l has the token of row l, the one of this lane's row in a pass.
  static __device__ __forceinline__ int token_in(int pass, int of_lane) {
    return from_lane(of_lane, pass % kWarpPasses * kPassRows + row());
  }

  // Rows count on through the boxes.
  static __device__ __forceinline__ Vector* target(Box* boxes, int pass) {
    const int in_pattern = pass % 2 * kPassRows + row();
    const int vector = in_pattern * kRowLanes + (lane_index() % kRowLanes ^ in_pattern);
    return reinterpret_cast<Vector*>(boxes) + vector + pass / 2 * 2 * kWarpSize;
  }

 private:
  static __device__ int row() { return lane_index() / kRowLanes; }
};

// The batch's rows are the tile's lines, so each lane's tokens stay the same.
class LineGather {
 public:
  __device__ __forceinline__ LineGather(const Matrix& rows, const Tile& tile, int first_column)
      : rows_(rows), column_(first_column + GatherLane::column()) {
    int of_lane[kTileLines / kWarpSize];
#pragma unroll
    for (int i = 0; i < kTileLines / kWarpSize; ++i) {
      const int line = i * kWarpSize + lane_index();
      of_lane[i] = tile.has_any_line(line, 1) ? __ldg(rows.tokens + tile.origin + line)
                                              : GatherLane::kNoToken;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tokens_[pass] = GatherLane::token_in(pass, of_lane[pass / GatherLane::kWarpPasses]);
    }
  }

  __device__ __forceinline__ void copy(Box* boxes) {
    const auto* first = rows_.at<std::uint16_t>(0, column_);
    const int least_token = column_ < rows_.columns ? 0 : kMaxRows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      start_copy_or_clear(GatherLane::target(boxes, pass),
                          rows_below<std::uint16_t>(first, tokens_[pass], rows_),
                          tokens_[pass] >= least_token);
    }
    column_ += kBoxSize;
  }

 private:
  static constexpr int kPasses = kTileLines / GatherLane::kPassRows;

  const Matrix& rows_;
  int column_;
  int tokens_[kPasses];
};

// The batch's rows are summed over. Each step has tokens of its own, which are read a step ahead.
// A short one has its zeros first, as the other operand has (see operands.cuh).
template <int kBoxes>
class DepthGather {
 public:
  __device__ __forceinline__ DepthGather(const Matrix& rows, const Tile& tile, int first_column)
      : rows_(rows),
        first_(rows.at<std::uint16_t>(0, first_column + GatherLane::column())),
        columns_(rows.columns - first_column - GatherLane::column()),
        end_(rows.tokens + tile.depth_begin + tile.depth),
        remaining_(tile.depth) {
    read_tokens();
  }

  __device__ __forceinline__ void copy(Box* boxes) {
    int tokens[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tokens[pass] = GatherLane::token_in(pass, of_lane_[pass / GatherLane::kWarpPasses]);
    }
    remaining_ -= kBoxSize;
    read_tokens();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* source = rows_below<std::uint16_t>(first_, tokens[pass], rows_);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int column = box * kBoxSize;
        start_copy_or_clear(GatherLane::target(boxes + box, pass), source + column,
                            tokens[pass] >= 0 && column < columns_);
      }
    }
  }

 private:
  static constexpr int kPasses = kBoxSize / GatherLane::kPassRows;

  __device__ __forceinline__ void read_tokens() {
#pragma unroll
    for (int i = 0; i < kBoxSize / kWarpSize; ++i) {
      const int from_end = larger(remaining_, kBoxSize) - i * kWarpSize - lane_index();
      of_lane_[i] = from_end <= remaining_ ? __ldg(end_ - from_end) : GatherLane::kNoToken;
    }
  }

  const Matrix& rows_;
  const std::uint16_t* first_;
  int columns_;  // from this lane's first on
  const int* end_;
  int remaining_;
  int of_lane_[kBoxSize / kWarpSize];
};

}  // namespace moefuse::cuda::sm90
