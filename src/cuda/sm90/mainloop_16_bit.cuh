// The mainloop for BF16 and FP16. gemm_kernel.cuh says what a mainloop is.
#pragma once

#include <cstdint>

#include "cuda/schedule.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {

// A and B are from operands.cuh.
template <class T, class A, class B>
struct Mainloop16Bit {
  struct Stage {
    Box a[kMultiplierGroups];
    Box b[kTileBoxes];
  };

  static constexpr int kStepDepth = kBoxSize;
  static constexpr int kNarrowestBoxes = 1;
  static constexpr int kStages = 4;
  static constexpr int kStageBytes = sizeof(Stage);
  static constexpr int kLoaderArrivals = 1;
  static constexpr int kSlabBuffers = 1;
  static constexpr int kMultiplierRegisters = 192;

  static constexpr bool kTakesTurns = false;

  using Place = typename B::Place;

  A a;
  B b;

  __device__ __forceinline__ void fetch(Stage& stage, Barrier& full, const Tile& tile,
                                        const Place* places, int part, int step, int rank) const {
    const int depth = step * kStepDepth;
#pragma unroll
    for (int box = 0; box < kMultiplierGroups; ++box) {
      load_box(&stage.a[box], a.map, a.locate(tile, box * kBoxSize, part * tile.depth + depth),
               full);
    }
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      load_right_box(&stage.b[box], b.map, b.locate(tile, places[box], depth), full,
                     tile.shares_boxes, box % kPairSize == rank);
    }
  }

  // One group of MMAs stays in flight, so each stage is released a step late.
  template <int kBoxes, class Idle>
  static __device__ __forceinline__ void multiply(Accumulators& sums,
                                                  SharedStorage<Mainloop16Bit>& shared,
                                                  Cursor<kStages>& position, int warp, int steps, bool /*both_groups*/,
                                                  Idle while_mmas_run) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[position.slot()];
      shared.ring.wait_until_full(position);
      open_mma_group();
#pragma unroll
      for (int slice = 0; slice < kBoxSlices; ++slice) {
        start_mma<T, kBoxes, A::kContiguous, B::kContiguous>(
            sums, stage.a[warp / kGroupWarps], stage.b[0], slice, step > 0 || slice > 0);
      }
      close_mma_group();
      wait_for_mma_groups<1>();
      if (step > 0) shared.ring.release(position.previous_slot());
      position.advance();
      while_mmas_run();
    }
    wait_for_mma_groups<0>();
    pin(sums);
    shared.ring.release(position.previous_slot());
  }
};

}  // namespace moefuse::cuda::sm90
