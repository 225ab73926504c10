// The one kernel behind all six GEMMs of a training step: persistent, in clusters of two blocks,
// with three kinds of warp that overlap freely.
//
//   2 loaders      claim tiles, and fill a ring of operand stages by TMA, or by gathering
//   8 multipliers  run WGMMA, round the product and move on to the next tile
//   2 finishers    run the epilogue meanwhile, so that the tensor cores never wait for it
//
// Where two finishers would not keep up, one of the loaders is a third.
//
// A block waits only for the other block of its cluster, so any number of free SMs will do.
//
// What depends on the operands' type is a mainloop: the shape of a stage, how the loader fills it
// (load), what the multipliers do with it (multiply), and how shared memory and registers are
// shared out. load() prepares for a tile, and then calls for_each_step(the bytes that TMA brings to
// a stage, a function that fills one). multiply() calls look_ahead() once in a tile, while its last
// MMAs run. Its `both_groups` is false if the other warpgroup has no lines in the tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/finisher.cuh"
#include "cuda/sm90/loader.cuh"
#include "cuda/sm90/multiplier.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// epilogue(scale A B^T + bias), for every tile of the schedule.
template <class T, class Loop, class Schedule, class Epilogue>
struct Gemm {
  using Element = T;
  using Mainloop = Loop;
  using Strips = Epilogue::Strips;
  using Shared = SharedStorage<Mainloop>;
  static constexpr bool kFinishesWholeTiles = std::is_same_v<Strips, WholeTiles>;
  static constexpr int kCostInDepth = [] {
    if constexpr (Mainloop::kNeedsTwoLoaders) {
      return kAlwaysHidden;
    } else {
      return Epilogue::kCostInDepth;
    }
  }();

  Mainloop mainloop;
  Schedule schedule;
  ColumnBoxes boxes;
  Bias bias;
  Epilogue epilogue;
  Matrix with_spare_rows;  // if present, the output whose spare rows must become zero
  int* next_work;          // zero at launch
  ProductScale scale{};

  [[nodiscard]] __device__ int loaders() const {
    if constexpr (kCostInDepth == kAlwaysHidden) {
      return 2;
    } else if constexpr (kCostInDepth == kNeverHidden) {
      return 1;
    } else {
      return schedule.depth > kCostInDepth ? 2 : 1;
    }
  }
  [[nodiscard]] __device__ int finishers() const { return kGroupWarps - loaders(); }
};

constexpr int kBlockThreads = kBlockWarps * kWarpSize;
// For one thread of each warpgroup. setmaxnreg waits forever for more than the launch gave.
constexpr int kLaunchRegisters = 3 * 168;

template <class Gemm>
__global__ void __cluster_dims__(kPairSize) __launch_bounds__(kBlockThreads, 1)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  constexpr int kMultiplierRegisters = Gemm::Mainloop::kMultiplierRegisters;
  constexpr int kOtherRegisters = kLaunchRegisters - kMultiplierGroups * kMultiplierRegisters;
  extern __shared__ Box dynamic_shared[];
  auto& shared = *reinterpret_cast<Gemm::Shared*>(dynamic_shared);
  const int warp = from_lane(warp_index(), 0);

  if (threadIdx.x == 0) shared.init(gemm.mainloop.loader_arrivals(), Finisher<Gemm>::kOnChannel);
  sync_cluster();  // the other block's barriers exist before anyone arrives on them

  if (warp < kMultiplierWarps) {
    grow_registers_to<kMultiplierRegisters>();
    Multiplier<Gemm>(gemm, shared, warp).run();
  } else {
    shrink_registers_to<kOtherRegisters>();
    const int index = warp - kMultiplierWarps;
    if (index < gemm.finishers()) {
      Finisher<Gemm>(gemm, shared, index).run();
    } else if (gemm.loaders() == 2) {
      Loader<Gemm, true>(gemm, shared, index - gemm.finishers()).run();
    } else {
      Loader<Gemm, false>(gemm, shared, 0).run();
    }
  }

  __syncwarp();
  sync_cluster();  // this block's barriers outlive the other block's last arrivals
}

}  // namespace moefuse::cuda::sm90
