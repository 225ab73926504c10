// The mainloop for block-scaled FP8. gemm_kernel.cuh says what a mainloop is.
//
// A step is one block deep. The tensor cores keep only about 14 bits of an FP8 sum, and know
// nothing of scales, so each step's product is made apart and then "promoted": scaled, and added in
// FP32. Beside a tile's sums, the registers have room for the product of one slab. A warpgroup thus
// waits for each of its MMAs, and promotes while the tensor cores work for the other. They must
// take turns for that: MMAs that start together also end together.
//
// Waiting and promoting add up to more than the other group's MMAs take, so every further
// instruction between them is lost time. All else is done while the group's own MMAs run.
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
    B::Staged b;
  };

  static constexpr int kStepDepth = kBlockSize;
  static constexpr int kNarrowestBoxes = kSlabBoxes;
  static constexpr int kStages = 3;  // a fourth would leave the registers a slab to hold
  static constexpr int kSlabBuffers = kTileSlabs;
  static constexpr int kMultiplierRegisters = 224;
  static constexpr bool kLanesReadStages = true;  // for the scales
  static constexpr bool kTakesTensorScales = false;
  // Promotion leaves other warps few cycles, and preparing a tile takes longer than the ring lasts.
  static constexpr bool kNeedsTwoLoaders = true;
  // In steps. An epilogue's inputs are prefetched from then on, and any earlier is slower.
  static constexpr int kClaimAhead = 2 * kStages;

  using Place = B::Place;

  A a;
  B b;

  static __device__ int loader_arrivals() { return B::kLoaderArrivals; }

  template <class Steps>
  __device__ __forceinline__ void load(const Tile& tile, const Places<Place>& places, int part,
                                       int rank, Steps for_each_step) const {
    for_each_step(sizeof(Block) + B::kStageBytes, [&](Stage& stage, Barrier& full, int step) {
      if constexpr (!B::kHasManyScales) b.fetch_scales(stage.b, full, places, step);
      if (!elect_one()) return;
      b.fetch(stage.b, full, tile, places, step, rank);
      load_array(&stage.a, a.left_block(tile, part * blocks_in(tile.depth) + step), full);
    });
  }

  static __device__ void begin(int warp) {
    if (warp >= kGroupWarps) Turns{1}.pass();
  }

  template <int kBoxes, class Idle, class LookAhead>
  static __device__ __forceinline__ void multiply(Accumulators& sums,
                                                  SharedStorage<MainloopFp8>& shared,
                                                  Cursor<kStages>& position, int warp, int steps,
                                                  bool both_groups, Idle /*while_mmas_run*/,
                                                  LookAhead look_ahead) {
    constexpr int kLastBox = kBoxes - kSlabBoxes;
    SlabProduct product(shared, warp, both_groups);
    shared.ring.wait_until_full(position);
    product.start(position.slot(), 0);
    sums = {};
#pragma unroll 1
    for (;;) {
      if constexpr (kLastBox > 0) {
        product.add_to(sums, 0);
        product.start(position.slot(), kLastBox);
      }
      if constexpr (!B::kHasManyScales) fence_before_async_accesses();  // its scales are read
      const std::uint32_t slot = position.slot();
      position.advance();
      if (--steps == 0) {
        look_ahead();
        product.add_last_to(sums, kLastBox, slot);
        product.release_late(slot);
        return;
      }
      // Waiting now holds up this stage's release, but lets many scales be read during promotion.
      if constexpr (B::kHasManyScales) shared.ring.wait_until_full(position);
      const bool is_full = B::kHasManyScales || shared.ring.is_full(position);
      product.add_last_to(sums, kLastBox, slot);
      if (!is_full) shared.ring.wait_until_full(position);
      product.start(position.slot(), 0);
      product.release_late(slot);
    }
  }

 private:
  // A warpgroup's one product in flight, of one step and the slab that begins at `box`. Given two,
  // ptxas overlaps them and spills.
  class SlabProduct {
   public:
    __device__ SlabProduct(SharedStorage<MainloopFp8>& shared, int warp, bool both_groups)
        : shared_(shared), warp_(warp), both_groups_(both_groups) {}

    __device__ __forceinline__ void start(std::uint32_t slot, int box) {
      const Stage& stage = shared_.stages[slot];
      const Turns turns{warp_ / kGroupWarps};
      const bool takes_turn = both_groups_ && box == 0;  // once a step keeps the groups apart
      // MMAs leave shared memory time for a few scales, but would hold up many.
      if constexpr (B::kHasManyScales) read_scales(stage, box);
      if (takes_turn) turns.wait();
      open_mma_group();
      start_fp8_mmas(values_, stage.a.box(turns.group), stage.b.box(box));
      close_mma_group();
      if (takes_turn) turns.pass();
      if constexpr (!B::kHasManyScales) read_scales(stage, box);
    }

    __device__ __forceinline__ void add_to(Accumulators& sums, int box) {
      wait();
      promote(sums, box);
    }

    // For a step's last slab. With few scales, nothing more is read from the stage.
    __device__ __forceinline__ void add_last_to(Accumulators& sums, int box, std::uint32_t slot) {
      wait();
      if constexpr (!B::kHasManyScales) release(slot);
      promote(sums, box);
    }

    // Many scales are read during promotion. Their fence is slow, and so waits for the next MMAs.
    __device__ __forceinline__ void release_late(std::uint32_t slot) {
      if constexpr (B::kHasManyScales) {
        fence_before_async_accesses();
        release(slot);
      }
    }

   private:
    __device__ __forceinline__ void read_scales(const Stage& stage, int box) {
      line_scales_ = stage.a.line_scales(warp_);
      column_scales_ = stage.b.scales_of_slab(box);
    }

    __device__ __forceinline__ void wait() {
      wait_for_mma_groups<0>();
      pin(values_);
    }

    __device__ __forceinline__ void release(std::uint32_t slot) {
      __syncwarp();  // every lane has read its scales
      shared_.ring.release(slot);
    }

    __device__ __forceinline__ void promote(Accumulators& all_sums, int box) const {
      const int offset = box * Accumulators::kPerBox;
      float* sums = &all_sums.values[offset];
#pragma unroll
      for (int first = 0; first < kSlabBoxes * Accumulators::kPerBox; first += 8) {
        const float4 of_columns = column_scales_.of_sixteen(2 * first);
        const float by_column[] = {of_columns.x, of_columns.y, of_columns.z, of_columns.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float scale =
              (i % 4 < 2 ? line_scales_.x : line_scales_.y) * by_column[i / 4 * 2 + i % 2];
          sums[first + i] = fmaf(values_.values[first + i], scale, sums[first + i]);
        }
      }
    }

    SharedStorage<MainloopFp8>& shared_;
    int warp_;
    bool both_groups_;
    BoxSums<kSlabBoxes> values_{};
    float2 line_scales_{};
    B::SlabScales column_scales_{};
  };
};

}  // namespace moefuse::cuda::sm90
