// Where an FP8 GEMM's operands and their scales come from. As in operands.cuh, a right operand
// first turns each of a tile's columns into a `place`. Columns past the output's end still load
// something, as a stage always counts the same bytes.
//
// A right operand's `Scales` are one step's, in shared memory. Their of_slab() has
// of_sixteen(column): the scales of this thread's four among 16 columns of the slab.
#pragma once

#include <cuda_runtime.h>

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/weight_locator.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {

// The batch's rows are the tile's lines.
struct RowwiseBlocks {
  Blocks blocks;

  [[nodiscard]] __device__ const Block& left_block(const Tile& tile, int step) const {
    return blocks.at(tile.row_block, step);
  }
};

// The batch's rows are summed over. Either operand of a weight gradient.
struct ColumnwiseBlocks {
  using Place = int;  // a column of blocks

  struct Scales {
    // A slab's would take 32 registers. So half are read while its MMAs run, and the others into
    // the registers that promotion sets free.
    static constexpr bool kReadLate = true;
    static constexpr int kEarlyColumns = kSlabColumns / 2;

    struct OfSlab {
      const float4* own;
      float4 early[kEarlyColumns / 16];

      [[nodiscard]] __device__ float4 of_sixteen(int column) const {
        return column < kEarlyColumns ? early[column / 16] : own[column / 4];
      }
    };

    alignas(kVectorBytes) float of_column[kTileSlabs][kBlockSize];

    [[nodiscard]] __device__ OfSlab of_slab(int first_box) const {
      const auto* own =
          reinterpret_cast<const float4*>(of_column[first_box / kSlabBoxes]) + lane_index() % 4;
      return {own, {own[0], own[4], own[8], own[12]}};
    }
  };

  static constexpr int kStageBytes = kTileSlabs * sizeof(Block);
  static constexpr int kLoaderArrivals = 1;

  Blocks blocks;

  [[nodiscard]] __device__ const Block& left_block(const Tile& tile, int step) const {
    return blocks.at(tile.row_block + step, tile.origin / kBlockSize);
  }

  static __device__ int depth_parts() { return 1; }
  [[nodiscard]] __device__ Place place(const Tile& /*tile*/, int column, int /*part*/) const {
    return smaller(column / kBlockSize, blocks.width - 1);
  }

  __device__ __forceinline__ void fetch(Box* boxes, Scales& scales, Barrier& full, const Tile& tile,
                                        const Place* places, int step, int rank) const {
#pragma unroll
    for (int slab = 0; slab < kTileSlabs; ++slab) {
      const int box = slab * kSlabBoxes;
      const Block& block = blocks.at(tile.row_block + step, places[box]);
      if (!tile.shares_boxes) {
        load_array(&boxes[box], block.values, full);
        load_array(scales.of_column[slab], block.scales, full);
      } else if (slab == rank) {
        load_array_for_pair(&boxes[box], block.values, full);
        load_array_for_pair(scales.of_column[slab], block.scales, full);
      }
    }
  }
};

// E4M3 weights whose depth is contiguous. No box may straddle two of their blocks, and the scales
// of two parts have the same column stride.
class ScaledWeights {
 public:
  struct Place {
    WeightPlace values;
    const float* scales;  // of the first step
  };

  struct Scales {
    static constexpr bool kReadLate = false;

    struct OfSlab {
      float2 of_box;

      [[nodiscard]] __device__ float4 of_sixteen(int column) const {
        const float scale = column < kBoxSize ? of_box.x : of_box.y;
        return {scale, scale, scale, scale};
      }
    };

    alignas(kVectorBytes) float of_box[kTileBoxes];

    [[nodiscard]] __device__ OfSlab of_slab(int first_box) const {
      return {reinterpret_cast<const float2&>(of_box[first_box])};
    }
  };

  static constexpr int kStageBytes = kTileBoxes * sizeof(Box);
  static constexpr int kLoaderArrivals = 2;  // one when the scales have landed

  explicit ScaledWeights(const Weights& weights)
      : values_(in_pairs(weights)),
        first_scales_(weights.scales[0]),
        second_scales_(weights.scales[1]),
        last_row_block_(blocks_in(weights.parts[0].rows()) - 1) {}

  [[nodiscard]] __device__ int depth_parts() const { return values_.depth_parts(); }

  [[nodiscard]] __device__ Place place(const Tile& tile, int column, int part) const {
    const WeightPlace values = values_.place(tile, column, part);
    const WeightScales& scales = values.is_second_part ? second_scales_ : first_scales_;
    return {values, scales.row(tile.expert, smaller(values.output / kBlockSize, last_row_block_))};
  }

  __device__ __forceinline__ void fetch(Box* boxes, Scales& scales, Barrier& full, const Tile& tile,
                                        const Place* places, int step, int rank) const {
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      const int4 at = values_.locate(tile, places[box].values, step * kBoxSize);
      load_right_box(&boxes[box], values_.map, at, full, tile.shares_boxes,
                     box % kPairSize == rank);
    }
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      copy_word(&scales.of_box[box], places[box].scales + step * first_scales_.column_stride);
    }
    full.arrive_after_words();
  }

 private:
  // To TMA, two values are one 16-bit element, so the maps and boxes of operands.cuh serve.
  static Weights in_pairs(Weights weights) {
    for (ExpertMatrices& part : weights.parts) {
      part.stored.columns /= 2;
      part.stored.stride /= 2;
      part.expert_stride /= 2;
    }
    return weights;
  }

  ExpertWeights<Contiguous::kDepth> values_;
  WeightScales first_scales_;
  WeightScales second_scales_;
  int last_row_block_;
};

}  // namespace moefuse::cuda::sm90
