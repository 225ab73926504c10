// Where a GEMM's operands come from. An operand is a tensor map, and the coordinates in it of the
// box that starts at a given output index (line or column) and depth.
//
// No load may see another expert's rows, or a spare one: a weight gradient sums over rows, and
// 0 * NaN is NaN. So the map of a batch reaches a row by two coordinates of the same stride, as
// base + offset. TMA checks each on its own, and fills with zeros where the offset is negative. A
// piece with n rows too few starts at offset -n: zeros first, then its rows, ending on its last
// one. One immutable map thus clips at any row, for any counts.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/sm90/tensor_map.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {

// The batch's rows are the tile's lines.
struct RowsAsLines {
  static constexpr Contiguous kContiguous = Contiguous::kDepth;
  CUtensorMap map;

  explicit RowsAsLines(const Matrix& rows) : map(map_batch(rows)) {}

  static __device__ int3 locate(const Tile& tile, int line, int depth) {
    return {depth, line - tile.line_begin, tile.origin + tile.line_begin};
  }
};

// The batch's rows are summed over. Both operands put a short step's zeros in the same place.
struct RowsAsDepth {
  static constexpr Contiguous kContiguous = Contiguous::kOutput;
  CUtensorMap map;

  explicit RowsAsDepth(const Matrix& rows) : map(map_batch(rows)) {}

  static __device__ int3 locate(const Tile& tile, int column, int depth) {
    return {column, smaller(0, tile.depth - depth - kBoxSize), tile.depth_begin + depth};
  }
};

// The same as the left operand, whose lines are counted from the tile's origin.
struct RowsAsDepthOfLines : RowsAsDepth {
  using RowsAsDepth::RowsAsDepth;

  static __device__ int3 locate(const Tile& tile, int line, int depth) {
    return RowsAsDepth::locate(tile, tile.origin + line, depth);
  }
};

template <Contiguous kLayout>
struct PackedWeights {
  static constexpr Contiguous kContiguous = kLayout;
  CUtensorMap map;

  explicit PackedWeights(const ExpertMatrices& weights) : map(map_experts(weights)) {}

  static __device__ int3 locate(const Tile& tile, int column, int depth) {
    return kContiguous == Contiguous::kDepth ? int3{depth, column, tile.expert}
                                             : int3{column, depth, tile.expert};
  }
};

}  // namespace moefuse::cuda::sm90
