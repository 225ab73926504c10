// The GEMM kernel on mma.sync. A thread block takes one tile of the schedule, of either shape: its
// warps multiply, turn their sums into strips where the stages were, and run the epilogue on them.
//
// Nothing but shared memory joins a mainloop to an epilogue, so a kernel holds several of each and
// picks at run time. The code for five architectures then grows with their sum, not their product.
#pragma once

#include <cstddef>
#include <cuda/std/variant>

#include "cuda/runtime.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/tile_finisher.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

template <class Shape>
union alignas(128) SharedStorage {
  Stage<Shape> stages[kStages];  // a mainloop may lay out all of Shape::kSharedBytes in its own way
  Slabs<Shape> slabs;
};

// A work item is a narrow tile, or a pair of whole ones.
template <class Gemm>
constexpr int kItemBlocks = Gemm::Shape::kIsNarrow ? 1 : kPairSize;

template <class Gemm>
__global__ void __launch_bounds__(Gemm::Shape::kWarps* kWarpSize, Gemm::Shape::kResidentBlocks)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ SharedStorage<Wide> storage[];  // for its alignment
  __shared__ Tile tile;                             // the mainloops have no registers for it
  if (threadIdx.x == 0) {
    const auto work = static_cast<int>(blockIdx.x / kItemBlocks<Gemm>);
    if constexpr (Gemm::Shape::kIsNarrow) {
      tile = gemm.schedule.tile(work);
    } else {
      const TilePair pair = gemm.schedule.pair(work);
      tile = blockIdx.x % kPairSize == 0 ? pair.tiles[0] : pair.tiles[1];
    }
  }
  __syncthreads();
  if (!tile.exists() || gemm.boxes.live_boxes(tile) == 0) return;

  using Shape = Gemm::Shape;
  auto& shared = *reinterpret_cast<SharedStorage<Shape>*>(storage);
  SumsOf<Shape> sums{};
  ::cuda::std::visit(
      [&](const auto& mainloop) {
        mainloop.multiply(sums, shared.stages, TileSides<Shape>{tile, gemm.boxes});
      },
      gemm.mainloop);
  TileFinisher<Gemm>(gemm, tile, shared.slabs).finish(sums);
}

// The grid has a block for every tile that any counts could make. Those without one end at once.
template <class Gemm>
void launch_gemm(const Queue& queue, const Gemm& gemm, int most_work_items) {
  constexpr std::size_t kSharedBytes = Gemm::Shape::kSharedBytes;
  static_assert(sizeof(SharedStorage<typename Gemm::Shape>) <= kSharedBytes);
  if constexpr (!Gemm::Shape::kIsNarrow) allow_shared_bytes(gemm_kernel<Gemm>, kSharedBytes);
  const dim3 blocks(kItemBlocks<Gemm> * static_cast<unsigned>(most_work_items));
  launch(gemm_kernel<Gemm>, {blocks, Gemm::Shape::kWarps * kWarpSize, kSharedBytes}, queue, gemm);
}

}  // namespace moefuse::cuda::sm80
