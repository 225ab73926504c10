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
  static constexpr bool kLooksAhead = false;  // a held strip takes the registers for it
  static constexpr bool kTakesTensorScales = true;
  static constexpr int kLoaders = 1;
  // The stages in flight cover either claiming a tile or starting on it, but not both at once. So
  // the next tile is claimed this many steps before the end, which is still late enough for
  // balance.
  static constexpr int kClaimAhead = 2 * kStages;

  using Place = typename B::Place;

  A a;
  B b;

  __device__ __forceinline__ void fetch(Stage& stage, Barrier& full, const Tile& tile,
                                        const Places<Place>& places, int part, int step,
                                        int rank) const {
    if (!elect_one()) return;
    const int depth = step * kStepDepth;
#pragma unroll
    for (int box = 0; box < kMultiplierGroups; ++box) {
      load_box(&stage.a[box], a.map, a.locate(tile, box * kBoxSize, part * tile.depth + depth),
               full);
    }
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      load_right_box(&stage.b[box], b.map, b.locate(tile, places.of_box[box], depth), full,
                     tile.shares_boxes, box % kPairSize == rank);
    }
  }

  static __device__ void begin(int /*warp*/) {}

  // One group of MMAs stays in flight, so each stage is released a step late.
  template <int kBoxes, class Idle, class LookAhead>
  static __device__ __forceinline__ void multiply(Accumulators& sums,
                                                  SharedStorage<Mainloop16Bit>& shared,
                                                  Cursor<kStages>& position, int warp, int steps,
                                                  bool /*both_groups*/, Idle while_mmas_run,
                                                  LookAhead /*look_ahead*/) {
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
