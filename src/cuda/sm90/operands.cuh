// Where a GEMM's operands come from. An operand is a tensor map, and the coordinates in it of the
// box that starts at a given output index (line or column) and depth. A right operand first turns
// each of a tile's columns into a `place`, which keeps that work out of the loop over depth.
//
// No load may see another expert's rows, or a spare one: a weight gradient sums over rows, and
// 0 * NaN is NaN. So the map of a batch reaches a row by two coordinates of the same stride, as
// base + offset. TMA checks each on its own, and fills with zeros where the offset is negative. A
// piece with n rows too few starts at offset -n: zeros first, then its rows, ending on its last
// one. One immutable map thus clips at any row, for any counts.
//
// A left operand that is_gathered() has no map, and gives a gather() instead.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/gathers.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/tensor_map.hpp"
#include "cuda/sm90/weight_locator.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// The places of a tile's boxes. The loader's lanes work out one each, and then share them.
template <class Place>
struct Places {
  Place own;  // of box lane % kTileBoxes
  Place of_box[kTileBoxes];

  __device__ __forceinline__ explicit Places(const Place& of_lane) : own(of_lane) {
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) of_box[box] = from_lane(own, box);
  }
};

// If the pair shares its columns, each block loads every other box, for both. at(box) gives a box's
// coordinates. A branch for each box would take the loader half a step.
template <class At>
__device__ __forceinline__ void load_right_boxes(Box* boxes, const CUtensorMap& map, Barrier& full,
                                                 const Tile& tile, int rank, At at) {
  if (tile.shares_boxes) {
#pragma unroll
    for (int box = 0; box < kTileBoxes; box += kPairSize) {
      load_box_for_pair(&boxes[box + rank], map, rank == 0 ? at(box) : at(box + 1), full);
    }
  } else {
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) load_box(&boxes[box], map, at(box), full);
  }
}

// The batch's rows are the tile's lines. Whether they are gathered is left to run time, which
// halves the number of kernels.
struct RowsAsLines {
  static constexpr Contiguous kContiguous = Contiguous::kDepth;
  CUtensorMap map;
  Matrix rows;

  explicit RowsAsLines(const Matrix& source) : map(map_batch(source)), rows(source) {}

  static constexpr bool kMayGather = true;
  [[nodiscard]] __device__ bool is_gathered() const { return rows.tokens != nullptr; }
  [[nodiscard]] __device__ LineGather gather(const Tile& tile, int part) const {
    return {rows, tile, part * tile.depth};
  }

  static __device__ int3 locate(const Tile& tile, int line, int depth) {
    return {depth, line - tile.line_begin, tile.origin + tile.line_begin};
  }
};

// The batch's rows are summed over. Both operands put a short step's zeros in the same place.
struct RowsAsDepth {
  using Place = int;
  static constexpr Contiguous kContiguous = Contiguous::kOutput;
  CUtensorMap map;

  explicit RowsAsDepth(const Matrix& rows) : map(map_batch(rows)) {}

  static __device__ int depth_parts() { return 1; }
  static __device__ int place(const Tile& /*tile*/, int column, int /*part*/) { return column; }

  static __device__ int3 locate(const Tile& tile, int column, int depth) {
    return {column, smaller(0, tile.depth - depth - kBoxSize), tile.depth_begin + depth};
  }
};

// The same as the left operand, whose lines are counted from the tile's origin.
struct RowsAsDepthOfLines : RowsAsDepth {
  using RowsAsDepth::RowsAsDepth;

  static constexpr bool kMayGather = false;
  static __device__ bool is_gathered() { return false; }

  static __device__ int3 locate(const Tile& tile, int line, int depth) {
    return RowsAsDepth::locate(tile, tile.origin + line, depth);
  }
};

// And gathered, from data of that many tokens.
struct GatheredAsDepthOfLines : RowsAsDepthOfLines {
  Matrix rows;
  bool is_compact;

  GatheredAsDepthOfLines(const Matrix& source, int tokens)
      : RowsAsDepthOfLines(source),
        rows(source),
        is_compact(tokens * source.stride * sizeof(std::uint16_t) <= std::uint64_t{1} << 32) {}

  static constexpr bool kMayGather = true;
  static __device__ bool is_gathered() { return true; }
  [[nodiscard]] __device__ DepthGather gather(const Tile& tile, int /*part*/) const {
    return {rows, is_compact, tile};
  }
};

// Two parts side by side are summed over one after the other, each to the tile's depth. Where the
// first ends within a step, TMA's zeros cancel what the left operand holds beyond it.
template <Contiguous kLayout>
struct ExpertWeights {
  using Place = WeightPlace;
  static constexpr Contiguous kContiguous = kLayout;
  CUtensorMap map{};
  WeightLocator locator;
  int parts_side_by_side;

  explicit ExpertWeights(const Weights& weights)
      : locator(weights), parts_side_by_side(weights.side_by_side ? weights.part_count() : 1) {
    map = map_experts(locator.base(), weights.parts[0].stored);
  }

  [[nodiscard]] __device__ int depth_parts() const { return parts_side_by_side; }
  [[nodiscard]] __device__ WeightPlace place(const Tile& tile, int column, int part) const {
    return locator.place(tile.expert, column, part);
  }

  static __device__ int4 locate(const Tile& /*tile*/, WeightPlace at, int depth) {
    return kContiguous == Contiguous::kDepth ? int4{depth, at.output, at.vector, at.region}
                                             : int4{at.output, depth, at.vector, at.region};
  }
};

}  // namespace moefuse::cuda::sm90
