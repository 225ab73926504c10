// The warps that drive the tensor cores. Two warpgroups take 64 lines of a tile each.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/box_sums.cuh"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/strip_writers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// How many strips of a tile pass through the channel of multiplier warp `warp`.
template <class Strips>
__device__ __forceinline__ int strips_of_warp(const Tile& tile, const ColumnBoxes& boxes,
                                              int warp) {
  constexpr int kLines = Strips::kTogether * kStripLines;
  if (!tile.has_any_line(warp / Strips::kTogether * kLines, kLines)) return 0;
  return ceil_div(boxes.live_boxes(tile), Strips::kBoxes);
}

template <class Gemm>
class Multiplier {
  using T = Gemm::Element;
  using Strips = Gemm::Strips;
  using Mainloop = Gemm::Mainloop;

 public:
  __device__ Multiplier(const Gemm& gemm, SharedStorage<Mainloop>& shared, int warp)
      : gemm_(gemm), shared_(shared), warp_(warp), writer_(shared, warp) {}

  // The tensor cores idle between two tiles, and shared memory is slow to answer. So all that can
  // be is done while the first one's last MMAs run.
  __device__ __forceinline__ void run() {
    Accumulators sums{};
    Mainloop::begin(warp_);
    TileQueue::Position at;
    for (Share next = share_of(shared_.tiles.wait_for(at)); next.exists; shared_.tiles.drop(at)) {
      int strips = 0;
      multiply(sums, next, [&] {
        const Tile tile = shared_.tiles.awaited(at);
        next = share_of(shared_.tiles.wait_for(at.next()));
        strips = strips_of_warp<Strips>(tile, gemm_.boxes, warp_);
        // Nothing stays held for a second tile: its finisher would stop reading the tile queue.
        writer_.send();
      });
      finish(sums, shared_.tiles.awaited(at), strips);
    }
    writer_.send();
  }

 private:
  // This warpgroup's work on a tile. It waits out an epilogue in one register.
  struct Share {
    int steps : 26;
    int boxes : 4;
    bool both_groups : 1;  // the other has lines too
    bool exists : 1;
  };
  static_assert(kMaxRows / Mainloop::kStepDepth < 1 << 25, "steps has room for any depth");

  [[nodiscard]] __device__ __forceinline__ Share share_of(Tile tile) const {
    const int steps = gemm_.mainloop.b.depth_parts() * ceil_div(tile.depth, Mainloop::kStepDepth);
    const int boxes =
        tile.has_half(warp_ / kGroupWarps) && steps > 0 ? gemm_.boxes.live_boxes(tile) : 0;
    return {steps, boxes, tile.has_half(0) && tile.has_half(1), tile.exists()};
  }

  __device__ __forceinline__ void finish(Accumulators& sums, Tile tile, int strips) {
    if constexpr (Gemm::kFinishesWholeTiles) {
      if (gemm_.boxes.live_boxes(tile) == 0) return;
      if (gemm_.bias.values) add_bias(sums, tile);
      gemm_.epilogue.finish(tile, warp_, HeldTile<T>(sums), shared_.slabs);
    } else {
      if (strips == 0) return;
      if constexpr (Mainloop::kTakesTensorScales && std::is_base_of_v<RoundedStrips, Strips>) {
        scale_product(sums.values, gemm_.scale, tile);
      }
      if (gemm_.bias.values) add_bias(sums, tile);
      writer_.take(sums, strips);
    }
  }

  // Ragged edges get narrower MMAs or none, so padding costs little time.
  template <int kBoxes = kTileBoxes, class LookAhead>
  __device__ __forceinline__ void multiply(Accumulators& sums, Share share, LookAhead look_ahead) {
    constexpr int kNarrower = kBoxes - Mainloop::kNarrowestBoxes;
    if constexpr (kBoxes == 0) {
      skip(share.steps);
      sums = {};  // an empty expert's weight gradient
      look_ahead();
    } else if (share.boxes > kNarrower) {
      gemm_.mainloop.template multiply<kBoxes>(
          sums, shared_, position_, warp_, share.steps, share.both_groups,
          [&] { writer_.send_unless_busy(); }, look_ahead);
    } else {
      multiply<kNarrower>(sums, share, look_ahead);
    }
  }

  // The ring turns in step for both blocks, whether or not this warpgroup has a use for the stages.
  __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      shared_.ring.wait_until_full(position_);
      __syncwarp();
      shared_.ring.release(position_.slot());
      position_.advance();
      writer_.send_unless_busy();
    }
  }

  __device__ __forceinline__ void add_bias(Accumulators& sums, const Tile& tile) const {
    const StripBias<T> bias(gemm_.bias, tile, warp_ * kStripLines);
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      const int first_sum = box * Accumulators::kPerBox;
      bias.add_to(&sums.values[first_sum], gemm_.boxes, tile.first_box + box);
    }
  }

  const Gemm& gemm_;
  SharedStorage<Mainloop>& shared_;
  int warp_;
  Cursor<Mainloop::kStages> position_;
  StripWriter<T, Strips, Mainloop> writer_;
};

}  // namespace moefuse::cuda::sm90
