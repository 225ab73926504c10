// The one kernel behind all six GEMMs of a training step: persistent, in clusters of two blocks,
// with three kinds of warp that overlap freely.
//
//   1 loader       claims tiles, and fills a ring of operand stages by TMA
//   8 multipliers  run WGMMA, round the product and move on to the next tile
//   3 finishers    run the epilogue meanwhile, so that the tensor cores never wait for it
//
// A block waits only for the other block of its cluster, so any number of free SMs will do.
//
// What depends on the operands' type is a mainloop: the shape of a stage, how the loader fills it
// (fetch), what the multipliers do with it (multiply), and how shared memory and registers are
// shared out.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/multiplier.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// epilogue(A B^T + bias), for every tile of the schedule.
template <class T, class Loop, class Schedule, class Epilogue>
struct Gemm {
  using Element = T;
  using Mainloop = Loop;
  using Strips = typename Epilogue::Strips;
  using Shared = SharedStorage<Mainloop>;
  static constexpr bool kFinishesWholeTiles = std::is_same_v<Strips, WholeTiles>;

  Mainloop mainloop;
  Schedule schedule;
  ColumnBoxes boxes;
  Bias bias;
  Epilogue epilogue;
  Matrix with_spare_rows;  // if present, the output whose spare rows must become zero
  int* next_work;          // zero at launch
};

constexpr int kBlockThreads = kBlockWarps * kWarpSize;
// For one thread of each warpgroup. setmaxnreg waits forever for more than the launch gave.
constexpr int kLaunchRegisters = 3 * 168;

template <class Gemm>
class Loader {
  using Mainloop = typename Gemm::Mainloop;

 public:
  __device__ Loader(const Gemm& gemm, typename Gemm::Shared& shared)
      : gemm_(gemm), shared_(shared), rank_(cluster_rank()) {}

  __device__ __forceinline__ void run() {
    claim();
    TileQueue::Position next;
    for (Tile tile; (tile = shared_.tiles.pop_alone(next)).exists();) {
#pragma unroll 1
      for (int part = 0; part < gemm_.mainloop.b.depth_parts(); ++part) load(tile, part);
    }
  }

 private:
  // The stages in flight cover either claiming a tile or starting on it, but not both at once. So
  // the next tile is claimed this many steps before the end, which is still late enough for
  // balance.
  static constexpr int kClaimAhead = 2 * Mainloop::kStages;

  __device__ __forceinline__ void claim() {
    if (rank_ != TileQueue::kWriterRank) return;
    shared_.tiles.push(claimed_, gemm_.schedule.pair(atomicAdd(gemm_.next_work, 1)));
  }

  __device__ __forceinline__ void load(const Tile& tile, int part) {
    auto& places = shared_.places;
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      places[box] =
          gemm_.mainloop.b.place(tile, gemm_.boxes.first_column(tile.first_box + box), part);
    }
    const bool is_last_part = part == gemm_.mainloop.b.depth_parts() - 1;
    const int steps = ceil_div(tile.depth, Mainloop::kStepDepth);
    const int claim_step = is_last_part ? larger(0, steps - kClaimAhead) : -1;
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step == claim_step) claim();
      if (step == steps) return;
      Barrier& full = shared_.ring.start_filling(position_, Mainloop::kStageBytes);
      gemm_.mainloop.fetch(shared_.stages[position_.slot()], full, tile, places, part, step, rank_);
      position_.advance();
    }
  }

  const Gemm& gemm_;
  typename Gemm::Shared& shared_;
  int rank_;
  Cursor<Mainloop::kStages> position_;
  TileQueue::Position claimed_;
};

// Finisher f serves multiplier warps f, f + 3 and f + 6.
template <class Gemm>
class Finisher {
  using Strips = typename Gemm::Strips;

 public:
  __device__ Finisher(const Gemm& gemm, typename Gemm::Shared& shared, int index)
      : gemm_(gemm), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    // There is time for this before the first product arrives.
    clear_rows(gemm_.with_spare_rows, gemm_.schedule.plan.live_rows(),
               static_cast<int>(blockIdx.x) * kFinisherWarps + index_,
               static_cast<int>(gridDim.x) * kFinisherWarps);

    if constexpr (Gemm::kFinishesWholeTiles) {
      prefetch_tiles();
    } else {
      finish_tiles();
    }
  }

 private:
  __device__ __forceinline__ void finish_tiles() {
    TileQueue::Position next;
    for (Tile tile; (tile = shared_.tiles.pop_as_warp(next)).exists();) {
#pragma unroll 1
      for (int slab = 0; slab < kTileBoxes / Strips::kBoxes; ++slab) {
        prefetch(tile, slab);
        for_each_strip(tile, slab, [&](int warp, const Strip& strip) {
          finish(slab % Gemm::Mainloop::kSlabBuffers, warp, strip);
        });
      }
    }
  }

  // All that is left to do if the multipliers run the epilogue. A tile is close to its end when the
  // next one is claimed, so what is fetched then is still in L2 when it is needed.
  __device__ __forceinline__ void prefetch_tiles() {
    TileQueue::Position next;
    for (Tile tile = shared_.tiles.pop_as_warp(next); tile.exists();) {
      const Tile following = shared_.tiles.pop_as_warp(next);
#pragma unroll 1
      for (int slab = 0; slab < kTileSlabs; ++slab) prefetch(tile, slab);
      tile = following;
    }
  }

  __device__ __forceinline__ void prefetch(const Tile& tile, int slab) const {
    for_each_strip(tile, slab, [&](int, const Strip& strip) { gemm_.epilogue.prefetch(strip); });
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_strip(const Tile& tile, int slab, Visitor visit) const {
#pragma unroll 1
    for (int warp = index_; warp < kMultiplierWarps; warp += kFinisherWarps) {
      if (slab < strips_of_warp<Strips>(tile, gemm_.boxes, warp)) {
        visit(warp, Strip(tile, warp * kStripLines, tile.first_box / Strips::kBoxes + slab));
      }
    }
  }

  __device__ __forceinline__ void finish(int buffer, int warp, const Strip& strip) {
    StripChannel& channel = shared_.channels[buffer][warp];
    const int bit = buffer * kMultiplierWarps + warp;
    channel.full.wait(parities_ >> bit & 1U);
    gemm_.epilogue.finish(strip, shared_.slabs[buffer][warp]);
    channel.empty.arrive();
    parities_ ^= 1U << bit;
  }

  const Gemm& gemm_;
  typename Gemm::Shared& shared_;
  int index_;
  std::uint32_t parities_ = 0;  // a bit for each channel: the phase that is awaited next
};

template <class Gemm>
__global__ void __cluster_dims__(kPairSize) __launch_bounds__(kBlockThreads, 1)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  constexpr int kMultiplierRegisters = Gemm::Mainloop::kMultiplierRegisters;
  constexpr int kOtherRegisters = kLaunchRegisters - kMultiplierGroups * kMultiplierRegisters;
  extern __shared__ Box dynamic_shared[];
  auto& shared = *reinterpret_cast<typename Gemm::Shared*>(dynamic_shared);
  // The shuffle shows the compiler that the index is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);

  if (threadIdx.x == 0) shared.init();
  sync_cluster();  // the other block's barriers exist before anyone arrives on them

  if (warp < kMultiplierWarps) {
    grow_registers_to<kMultiplierRegisters>();
    Multiplier<Gemm>(gemm, shared, warp).run();
  } else {
    shrink_registers_to<kOtherRegisters>();
    if (warp < kMultiplierWarps + kFinisherWarps) {
      Finisher<Gemm>(gemm, shared, warp - kMultiplierWarps).run();
    } else if (elect_one()) {
      Loader<Gemm>(gemm, shared).run();
    }
  }

  __syncwarp();
  sync_cluster();  // this block's barriers outlive the other block's last arrivals
}

}  // namespace moefuse::cuda::sm90
