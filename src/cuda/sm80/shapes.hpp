// How much of a product one thread block takes. Each of its warps has half of its lines, by a box.
// Both shapes sum in the same order, so a row has the same bits in either.
#pragma once

#include "core/portability.hpp"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm80 {

template <int kShapeLines, int kShapeBoxes, int kShapeResident>
struct ShapeOf {
  static constexpr int kLines = kShapeLines;
  static constexpr int kBoxes = kShapeBoxes;
  static constexpr int kResidentBlocks = kShapeResident;  // on one SM, as far as registers go

  static constexpr int kWarps = 2 * kBoxes;
  static constexpr int kWarpLines = kLines / 2;
  static constexpr int kWarpStrips = kWarpLines / kStripLines;
  static constexpr bool kIsNarrow = kLines < kTileLines;

  MOEFUSE_HOST_DEVICE static int first_line(const Tile& tile) {
    return kIsNarrow ? tile.line_begin : 0;
  }
};

// A whole tile, which moves the fewest bytes for each product.
using Wide = ShapeOf<kTileLines, kTileBoxes, 1>;

// With few rows, the time is that of reading the weights. So this multiplies little padding, and
// has many small blocks on each SM, whose loads hide each other's latency.
using Narrow = ShapeOf<kNarrowLines, kSlabBoxes, 4>;

}  // namespace moefuse::cuda::sm80
