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
//
// Three cannot split eight warps evenly. So where they set the pace, they take every third strip,
// and move on by one with each tile. All of them then pass through every channel, as a barrier
// tells only whether its phase is odd or even.
template <class Gemm>
class Finisher {
  using Strips = Gemm::Strips;
  static constexpr bool kRotates = Gemm::kCostInDepth == kNeverHidden;

 public:
  static constexpr int kOnChannel = kRotates ? 3 : 1;

  __device__ Finisher(const Gemm& gemm, Gemm::Shared& shared, int index)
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
  // Bit `slab * kMultiplierWarps + warp` stands for a strip of a tile. They arrive in that order.
  using StripSet = std::uint32_t;
  static_assert(kTileBoxes / Strips::kBoxes * kMultiplierWarps <= kWarpSize);

  static __device__ unsigned first_of(StripSet set) { return __ffs(static_cast<int>(set)) - 1; }
  static __device__ StripSet without_first(StripSet set) { return set & (set - 1); }

  static __device__ Strip strip_at(const Tile& tile, unsigned bit) {
    return {tile, static_cast<int>(bit % kMultiplierWarps * kStripLines),
            tile.first_box / Strips::kBoxes + static_cast<int>(bit / kMultiplierWarps)};
  }

  // Those whose channels this finisher passes through.
  [[nodiscard]] __device__ StripSet strips_of(const Tile& tile) const {
    const int warp = lane_index() % kMultiplierWarps;
    const bool exists =
        lane_index() / kMultiplierWarps < strips_of_warp<Strips>(tile, gemm_.boxes, warp);
    const bool is_served =
        kRotates || warp % (gemm_.finishers() * Strips::kTogether) == index_ * Strips::kTogether;
    return __ballot_sync(kAllLanes, static_cast<int>(exists && is_served));
  }

  // An epilogue's inputs are prefetched one strip ahead.
  __device__ __forceinline__ void finish_tiles() {
    constexpr StripSet kEveryThird = 0x49249249;
    for (TileQueue::Position at; shared_.tiles.wait_for(at).exists(); shared_.tiles.drop(at)) {
      const Tile& tile = shared_.tiles.awaited(at);  // an epilogue may leave no registers for it
      StripSet left = strips_of(tile);
      StripSet own = left;
      if constexpr (kRotates) {
        own &= kEveryThird << index_;
        index_ = (index_ == 0 ? kOnChannel : index_) - 1;
      }
      prefetch_first(tile, own);
#pragma unroll 1
      for (; left != 0; left = without_first(left)) {
        const unsigned bit = first_of(left);
        pass_through(bit, [&](const StripBuffer& product) {
          if (kRotates && (own >> bit & 1U) == 0) return;
          own = without_first(own);
          prefetch_first(tile, own);
          gemm_.epilogue.finish(strip_at(tile, bit), product);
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
      for (StripSet own = strips_of(tile); own != 0; own = without_first(own)) {
        prefetch_first(tile, own);
      }
      tile = following;
    }
  }

  __device__ __forceinline__ void prefetch_first(const Tile& tile, StripSet strips) const {
    if (strips != 0) gemm_.epilogue.prefetch(strip_at(tile, first_of(strips)));
  }

  template <class Use>
  __device__ __forceinline__ void pass_through(unsigned bit, Use use) {
    const unsigned channel = bit % (Gemm::Mainloop::kSlabBuffers * kMultiplierWarps);
    const unsigned buffer = channel / kMultiplierWarps;
    const unsigned warp = channel % kMultiplierWarps;
    StripChannel* channels = &shared_.channels[buffer][warp];
#pragma unroll
    for (int i = 0; i < Strips::kTogether; ++i) channels[i].full.wait(parities_ >> channel & 1U);
    use(shared_.slabs[buffer][warp]);
#pragma unroll
    for (int i = 0; i < Strips::kTogether; ++i) channels[i].empty.arrive();
    parities_ ^= 1U << channel;
  }

  const Gemm& gemm_;
  Gemm::Shared& shared_;
  int index_;
  std::uint32_t parities_ = 0;  // a bit for each channel: the phase that is awaited next
};

}  // namespace moefuse::cuda::sm90
