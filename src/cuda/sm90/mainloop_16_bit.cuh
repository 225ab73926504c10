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
  static constexpr int kSlabBuffers = 1;
  static constexpr int kMultiplierRegisters = 192;
  static constexpr bool kLanesReadStages = false;
  static constexpr bool kTakesTensorScales = true;
  static constexpr bool kNeedsTwoLoaders = false;
  // In steps. Any later, and a claim would not be done in time, or a single loader would have to
  // claim a tile and start on it at once. It is still late enough for balance.
  static constexpr int kClaimAhead = 2 * kStages;
  // The first warpgroup ends a tile this many steps ahead, so that each has the tensor cores while
  // the other hands over its product. A gather, or a tile no deeper than the ring, gains nothing.
  static constexpr int kLeadSteps = 2;

  using Place = B::Place;

  A a;
  B b;

  [[nodiscard]] __device__ int loader_arrivals() const {
    return a.is_gathered() ? 1 + kWarpSize : 1;
  }

  template <class Steps>
  __device__ __forceinline__ void load(const Tile& tile, const Places<Place>& places, int part,
                                       int rank, Steps for_each_step) const {
    const auto load_right = [&](Stage& stage, Barrier& full, int step) {
      load_right_boxes(stage.b, b.map, full, tile, rank, [&](int box) {
        return b.locate(tile, places.of_box[box], step * kStepDepth);
      });
    };
    if constexpr (A::kMayGather) {
      if (a.is_gathered()) {
        auto gather = a.gather(tile, part);
        for_each_step(sizeof(Stage::b), [&](Stage& stage, Barrier& full, int step) {
          if (elect_one()) load_right(stage, full, step);
          __syncwarp();
          gather.copy(stage.a, step);
          full.arrive_after_copies();
        });
        return;
      }
    }
    // TMA takes longer over a box of zeros than over one of values.
    const bool is_live[] = {tile.has_half(0), tile.has_half(1)};
    const int bytes = sizeof(Stage::b) + (int{is_live[0]} + int{is_live[1]}) * sizeof(Box);
    for_each_step(bytes, [&](Stage& stage, Barrier& full, int step) {
      if (!elect_one()) return;
      const int depth = part * tile.depth + step * kStepDepth;
#pragma unroll
      for (int box = 0; box < kMultiplierGroups; ++box) {
        if (!is_live[box]) continue;
        load_box(&stage.a[box], a.map, a.locate(tile, box * kBoxSize, depth), full);
      }
      load_right(stage, full, step);
    });
  }

  static __device__ void begin(int /*warp*/) {}

  // One group of MMAs stays in flight, so each stage is released a step late. `steps` is positive,
  // and unless the loop shows that, ptxas serialises the MMAs.
  template <int kBoxes, class Idle, class LookAhead>
  __device__ __forceinline__ void multiply(Accumulators& sums, SharedStorage<Mainloop16Bit>& shared,
                                           Cursor<kStages>& position, int warp, int steps,
                                           bool both_groups, Idle while_mmas_run,
                                           LookAhead look_ahead) const {
    const Turns turns{warp / kGroupWarps};
    const bool has_leader = both_groups && steps > kStages && !a.is_gathered();
    const int waiting_step = has_leader && turns.group == 1 ? steps - kLeadSteps : -1;
    const int passing_step = has_leader && turns.group == 0 ? steps - 1 : -1;
#pragma unroll 1
    for (int step = 0;;) {
      if (step == waiting_step) turns.wait();
      const Stage& stage = shared.stages[position.slot()];
      shared.ring.wait_until_full(position);
      if (a.is_gathered()) fence_before_async_accesses();
      open_mma_group();
#pragma unroll
      for (int slice = 0; slice < kBoxSlices; ++slice) {
        start_mma<T, kBoxes, A::kContiguous, B::kContiguous>(sums, stage.a[turns.group], stage.b[0],
                                                             slice, step > 0 || slice > 0);
      }
      close_mma_group();
      if (step == passing_step) turns.pass();
      wait_for_mma_groups<1>();
      if (step > 0) shared.ring.release(position.previous_slot());
      position.advance();
      if (++step == steps) break;
      while_mmas_run();
    }
    look_ahead();
    wait_for_mma_groups<0>();
    pin(sums);
    shared.ring.release(position.previous_slot());
  }
};

}  // namespace moefuse::cuda::sm90
