// How much of a product one thread block takes, and each of its warps. Both shapes sum in the same
// order, which is also WGMMA's, so a row has the same bits in any of them.
#pragma once

#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

// A warp takes a square of the given side.
template <int kBlockLines, int kBlockBoxes, int kSide, int kResident>
struct ShapeOf {
  static constexpr int kLines = kBlockLines;
  static constexpr int kBoxes = kBlockBoxes;
  static constexpr int kWarpSide = kSide;
  static constexpr int kResidentBlocks = kResident;  // on one SM, as far as registers go

  static constexpr int kWarpsDown = kLines / kWarpSide;
  static constexpr int kWarpsInBox = kBoxSize / kWarpSide;
  static constexpr int kWarps = kWarpsDown * kWarpsInBox * kBoxes;
  static constexpr bool kIsNarrow = kLines < kTileLines;

  static __device__ int first_line(const Tile& tile) { return kIsNarrow ? tile.line_begin : 0; }

  // Where this warp's square begins: within the block's lines, and within one of its boxes.
  static __device__ int line_of_warp() { return warp_index() % kWarpsDown * kWarpSide; }
  static __device__ int box_of_warp() { return warp_index() / kWarpsDown / kWarpsInBox; }
  static __device__ int column_of_warp() {
    return warp_index() / kWarpsDown % kWarpsInBox * kWarpSide;
  }
};

// A whole tile, which moves the fewest bytes for each product.
struct Wide : ShapeOf<kTileLines, kTileBoxes, kBoxSize, 1> {
  static constexpr int kSharedBytes = 96 * 1024;  // the smaller GPUs give a thread block 99 KiB
};

// With few rows, the time is that of reading the weights. So this multiplies little padding, and
// has many small blocks on each SM, whose loads hide each other's latency.
struct Narrow : ShapeOf<kNarrowLines, kSlabBoxes, kNarrowLines, 4> {
  static constexpr int kSharedBytes = 42 * 1024;
};

}  // namespace moefuse::cuda::sm80
