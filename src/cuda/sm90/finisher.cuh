// The warps that run a GEMM's epilogue.
#pragma once

#include <cstdint>

#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/multiplier.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// Of n finishers, the f-th serves multiplier warps f, f + n and so on, or such runs of warps
// where the epilogue takes several strips together.
template <class Gemm>
class Finisher {
  using Strips = typename Gemm::Strips;

 public:
  __device__ Finisher(const Gemm& gemm, typename Gemm::Shared& shared, int index)
      : gemm_(gemm), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    // There is time for this before the first product arrives.
    clear_rows(gemm_.with_spare_rows, gemm_.schedule.plan.live_rows(),
               static_cast<int>(blockIdx.x) * gemm_.finishers() + index_,
               static_cast<int>(gridDim.x) * gemm_.finishers());

    if constexpr (Gemm::kFinishesWholeTiles) {
      prefetch_tiles();
    } else {
      finish_tiles();
    }
  }

 private:
  __device__ __forceinline__ void finish_tiles() {
    for (TileQueue::Position at; shared_.tiles.wait_for(at).exists(); shared_.tiles.drop(at)) {
      const Tile& tile = shared_.tiles.awaited(at);  // an epilogue may leave no registers for it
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
    for (Tile tile = shared_.tiles.pop(next); tile.exists();) {
      const Tile following = shared_.tiles.pop(next);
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
    for (int warp = index_ * Strips::kTogether; warp < kMultiplierWarps;
         warp += gemm_.finishers() * Strips::kTogether) {
      if (slab < strips_of_warp<Strips>(tile, gemm_.boxes, warp)) {
        visit(warp, Strip(tile, warp * kStripLines, tile.first_box / Strips::kBoxes + slab));
      }
    }
  }

  __device__ __forceinline__ void finish(int buffer, int warp, const Strip& strip) {
    StripChannel* channels = &shared_.channels[buffer][warp];
    const int bit = buffer * kMultiplierWarps + warp;
#pragma unroll
    for (int i = 0; i < Strips::kTogether; ++i) channels[i].full.wait(parities_ >> bit & 1U);
    gemm_.epilogue.finish(strip, shared_.slabs[buffer][warp]);
#pragma unroll
    for (int i = 0; i < Strips::kTogether; ++i) channels[i].empty.arrive();
    parities_ ^= 1U << bit;
  }

  const Gemm& gemm_;
  typename Gemm::Shared& shared_;
  int index_;
  std::uint32_t parities_ = 0;  // a bit for each channel: the phase that is awaited next
};

}  // namespace moefuse::cuda::sm90
