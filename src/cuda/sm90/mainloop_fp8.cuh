// The mainloop for block-scaled FP8. gemm_kernel.cuh says what a mainloop is.
//
// A step is one block deep. The tensor cores keep only about 14 bits of an FP8 sum, and know
// nothing of scales, so each step's product is made apart and then "promoted": scaled, and added in
// FP32. Beside a tile's sums, the registers have room for the product of one slab. A warpgroup thus
// waits for each of its MMAs, and promotes while the tensor cores work for the other.
#pragma once

#include <cstdint>

#include "core/blocks.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/fp8_operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {

// A and B are from fp8_operands.cuh.
template <class A, class B>
struct MainloopFp8 {
  struct Stage {
    Box a[kMultiplierGroups];
    Box b[kTileBoxes];
    float a_scales[kBlockSize];
    typename B::Scales b_scales;
  };

  static constexpr int kStepDepth = kBlockSize;
  static constexpr int kNarrowestBoxes = kSlabBoxes;
  static constexpr int kStages = 3;  // a fourth would leave the registers a slab to hold
  static constexpr int kStageBytes = sizeof(Block) + B::kStageBytes;
  static constexpr int kLoaderArrivals = B::kLoaderArrivals;
  static constexpr int kSlabBuffers = kTileSlabs;
  static constexpr int kMultiplierRegisters = 224;

  static constexpr bool kTakesTurns = true;

  using Place = typename B::Place;

  A a;
  B b;

  __device__ __forceinline__ void fetch(Stage& stage, Barrier& full, const Tile& tile,
                                        const Place* places, int part, int step, int rank) const {
    const Block& block = a.left_block(tile, part * blocks_in(tile.depth) + step);
    load_array(stage.a, block.values, full);
    load_array(stage.a_scales, block.scales, full);
    b.fetch(stage.b, stage.b_scales, full, tile, places, step, rank);
  }

  template <int kBoxes, class Idle>
  static __device__ __forceinline__ void multiply(Accumulators& sums,
                                                  SharedStorage<MainloopFp8>& shared,
                                                  Cursor<kStages>& position, int warp, int steps, bool both_groups,
                                                  Idle /*while_mmas_run*/) {
    const int upper_line = Block::scale_index(warp * kStripLines + lane_index() / 4);
    constexpr int kToLowerLine = Block::scale_index(8);
    const Turns turns{warp / kGroupWarps};
    sums = {};
    // One for all MMAs. Given two, ptxas overlaps them and spills.
    BoxSums<kSlabBoxes> product{};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[position.slot()];
      shared.ring.wait_until_full(position);
      const float2 line_scales{stage.a_scales[upper_line],
                               stage.a_scales[upper_line + kToLowerLine]};
#pragma unroll
      for (int box = 0; box < kBoxes; box += kSlabBoxes) {
        const auto column_scales = stage.b_scales.of_slab(box);
        if (both_groups) turns.wait();
        open_mma_group();
        start_fp8_mmas(product, stage.a[warp / kGroupWarps], stage.b[box]);
        close_mma_group();
        if (both_groups) turns.pass();
        wait_for_mma_groups<0>();
        pin(product);
        const bool is_last = box + kSlabBoxes == kBoxes;
        if (is_last && !B::Scales::kReadLate) shared.ring.release(position.slot());
        promote(&sums.values[box * Accumulators::kPerBox], product, line_scales, column_scales);
        if (is_last && B::Scales::kReadLate) {
          __syncwarp();
          shared.ring.release(position.slot());
        }
      }
      position.advance();
    }
  }

 private:
  template <class ColumnScales>
  static __device__ __forceinline__ void promote(float* sums, const BoxSums<kSlabBoxes>& product,
                                                 float2 line_scales, const ColumnScales& scales) {
#pragma unroll
    for (int first = 0; first < kSlabBoxes * Accumulators::kPerBox; first += 8) {
      const float4 of_columns = scales.of_sixteen(2 * first);
      const float by_column[] = {of_columns.x, of_columns.y, of_columns.z, of_columns.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale =
            (i % 4 < 2 ? line_scales.x : line_scales.y) * by_column[i / 4 * 2 + i % 2];
        sums[first + i] = fmaf(product.values[first + i], scale, sums[first + i]);
      }
    }
  }
};

}  // namespace moefuse::cuda::sm90
