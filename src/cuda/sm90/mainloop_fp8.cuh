// The mainloop for block-scaled FP8. gemm_kernel.cuh says what a mainloop is.
//
// A step is one block deep. The tensor cores keep only about 14 bits of an FP8 sum, and know
// nothing of scales, so each step's product is made apart and then "promoted": scaled, and added in
// FP32. Beside a tile's sums, the registers have room for the product of one slab. A warpgroup thus
// waits for each of its MMAs, and promotes while the tensor cores work for the other. They must
// take turns for that: MMAs that start together also end together.
#pragma once

#include <cstdint>
#include <type_traits>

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
    StagedBlock a;
    typename B::Staged b;
  };

  static constexpr int kStepDepth = kBlockSize;
  static constexpr int kNarrowestBoxes = kSlabBoxes;
  static constexpr int kStages = 3;  // a fourth would leave the registers a slab to hold
  static constexpr int kStageBytes = sizeof(Block) + B::kStageBytes;
  static constexpr int kLoaderArrivals = B::kLoaderArrivals;
  static constexpr int kSlabBuffers = kTileSlabs;
  static constexpr int kMultiplierRegisters = 224;
  // Promotion leaves other warps few cycles, and a claim then takes as long as three steps.
  static constexpr bool kHasClaimerWarp = true;
  static constexpr int kClaimAhead = 12;  // steps, in which an epilogue's inputs are prefetched too

  using Place = typename B::Place;

  A a;
  B b;

  __device__ __forceinline__ void fetch(Stage& stage, Barrier& full, const Tile& tile,
                                        const Places<Place>& places, int part, int step,
                                        int rank) const {
    if (elect_one()) {
      load_array(&stage.a, a.left_block(tile, part * blocks_in(tile.depth) + step), full);
    }
    b.fetch(stage.b, full, tile, places, step, rank);
  }

  static __device__ void begin(int warp) {
    if (warp >= kGroupWarps) Turns{1}.pass();
  }

  // `both_groups` is false if the other warpgroup has no lines in this tile.
  template <int kBoxes, class Idle>
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): most branches are constant
  static __device__ __forceinline__ void multiply(Accumulators& sums,
                                                  SharedStorage<MainloopFp8>& shared,
                                                  Cursor<kStages>& position, int warp, int steps,
                                                  bool both_groups, Idle /*while_mmas_run*/) {
    const Turns turns{warp / kGroupWarps};
    // One for all MMAs. Given two, ptxas overlaps them and spills.
    BoxSums<kSlabBoxes> product{};
    bool is_full = false;
    const auto step = [&](auto is_first) {
      const std::uint32_t slot = position.slot();
      const Stage& stage = shared.stages[slot];
      if (!is_full) shared.ring.wait_until_full(position);
      position.advance();
      const auto release = [&] {
        __syncwarp();  // every lane has read its scales
        shared.ring.release(slot);
      };
#pragma unroll
      for (int box = 0; box < kBoxes; box += kSlabBoxes) {
        const auto start_mmas = [&] {
          if (both_groups) turns.wait();
          open_mma_group();
          start_fp8_mmas(product, stage.a.box(turns.group), stage.b.box(box));
          close_mma_group();
          if (both_groups) turns.pass();
        };
        // Shared memory is slow to answer, so it is asked while the MMAs run. Where scales are
        // many, it is asked even earlier, during the previous promotion.
        if constexpr (!B::kHasManyScales) start_mmas();
        const float2 line_scales = stage.a.line_scales(warp);
        const auto column_scales = stage.b.scales_of_slab(box);
        if constexpr (B::kHasManyScales) start_mmas();
        const bool is_last = box + kSlabBoxes == kBoxes;
        if (is_last) is_full = shared.ring.is_full(position);
        wait_for_mma_groups<0>();
        pin(product);

        if (is_last && !B::kHasManyScales) release();
        const int first = box * Accumulators::kPerBox;
        promote<decltype(is_first)::value>(&sums.values[first], product, line_scales,
                                           column_scales);
        if (is_last && B::kHasManyScales) release();
      }
    };
    sums = {};  // for the boxes past kBoxes
    step(std::true_type{});
#pragma unroll 1
    while (--steps > 0) step(std::false_type{});
  }

 private:
  template <bool kIsFirst, class ColumnScales>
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
        sums[first + i] = fmaf(product.values[first + i], scale, kIsFirst ? 0.0F : sums[first + i]);
      }
    }
  }
};

}  // namespace moefuse::cuda::sm90
