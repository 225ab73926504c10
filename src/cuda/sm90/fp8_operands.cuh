// Where an FP8 GEMM's operands and their scales come from. As in operands.cuh, a right operand
// first turns each of a tile's columns into a `place`. Columns past the output's end still load
// something, as a stage always counts the same bytes. One thread calls fetch().
//
// A right operand's `Staged` is one step of it in shared memory. Its scales_of_slab() has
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

// A block in shared memory, laid out as it is in global memory.
struct alignas(Box) StagedBlock {
  Block block;

  [[nodiscard]] __device__ const Box& box(int index) const {
    return reinterpret_cast<const Box*>(block.values)[index];
  }

  // As a left operand: of this thread's two lines.
  [[nodiscard]] __device__ float2 line_scales(int warp) const {
    const float* upper = &block.scales[Block::scale_index(warp * kStripLines + lane_index() / 4)];
    return {upper[0], upper[Block::scale_index(8)]};
  }
};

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

  // A slab's scales would take 32 registers. So a few are read before its MMAs, and the others into
  // the registers that promotion sets free.
  struct SlabScales {
    static constexpr int kEarly = 3;

    const float4* own;
    float4 early[kEarly];

    [[nodiscard]] __device__ float4 of_sixteen(int column) const {
      return column < 16 * kEarly ? early[column / 16] : own[column / 4];
    }
  };

  struct Staged {
    StagedBlock slabs[kTileSlabs];

    [[nodiscard]] __device__ const Box& box(int first) const {
      return slabs[first / kSlabBoxes].box(0);
    }

    [[nodiscard]] __device__ SlabScales scales_of_slab(int first_box) const {
      const float* scales = slabs[first_box / kSlabBoxes].block.scales;
      const auto* own = reinterpret_cast<const float4*>(scales) + lane_index() % 4;
      return {own, {own[0], own[4], own[8]}};
    }
  };

  static constexpr bool kHasManyScales = true;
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

  __device__ __forceinline__ void fetch(Staged& staged, Barrier& full, const Tile& tile,
                                        const Places<Place>& places, int step, int rank) const {
    const Block* row = &blocks.at(tile.row_block + step, 0);
    const Place first = places.of_box[0];
    const Place second = places.of_box[kSlabBoxes];
    if (tile.shares_boxes) {
      // Lanes read the scales, and each arrives only in its own block. So each block loads its own.
      load_array_for_pair(&staged.slabs[rank], row[rank == 0 ? first : second].values, full);
      load_array(staged.slabs[0].block.scales, row[first].scales, full);
      load_array(staged.slabs[1].block.scales, row[second].scales, full);
    } else {
      load_array(&staged.slabs[0], row[first], full);
      load_array(&staged.slabs[1], row[second], full);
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

  struct SlabScales {
    float2 of_box;

    [[nodiscard]] __device__ float4 of_sixteen(int column) const {
      const float scale = column < kBoxSize ? of_box.x : of_box.y;
      return {scale, scale, scale, scale};
    }
  };

  struct Staged {
    Box boxes[kTileBoxes];
    float scales[kTileBoxes];

    [[nodiscard]] __device__ const Box& box(int first) const { return boxes[first]; }

    [[nodiscard]] __device__ SlabScales scales_of_slab(int first_box) const {
      return {reinterpret_cast<const float2&>(scales[first_box])};
    }
  };

  static constexpr bool kHasManyScales = false;
  static constexpr int kStageBytes = sizeof(Staged::boxes);
  static constexpr int kLoaderArrivals = 1 + kTileBoxes;  // one as each scale lands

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

  __device__ __forceinline__ void fetch(Staged& staged, Barrier& full, const Tile& tile,
                                        const Places<Place>& places, int step, int rank) const {
    load_right_boxes(staged.boxes, values_.map, full, tile, rank, [&](int box) {
      return Values::locate(tile, places.of_box[box].values, step * kBoxSize);
    });
  }

  // Called by the loader warp as a whole.
  __device__ __forceinline__ void fetch_scales(Staged& staged, Barrier& full,
                                               const Places<Place>& places, int step) const {
    if (lane_index() < kTileBoxes) {
      copy_word(&staged.scales[lane_index()],
                places.own.scales + step * first_scales_.column_stride);
      full.arrive_after_copies();
    }
  }

 private:
  using Values = ExpertWeights<Contiguous::kDepth>;

  // To TMA, two values are one 16-bit element, so the maps and boxes of operands.cuh serve.
  static Weights in_pairs(Weights weights) {
    for (ExpertMatrices& part : weights.parts) {
      part.stored.columns /= 2;
      part.stored.stride /= 2;
      part.expert_stride /= 2;
    }
    return weights;
  }

  Values values_;
  WeightScales first_scales_;
  WeightScales second_scales_;
  int last_row_block_;
};

}  // namespace moefuse::cuda::sm90
