// The warps that drive the tensor cores. Two warpgroups take 64 lines of a tile each.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/row_scalars.hpp"

namespace moefuse::cuda::sm90 {

// How many strips of a tile pass through the channel of multiplier warp `warp`.
template <class Strips>
__device__ __forceinline__ int strips_of_warp(const Tile& tile, const ColumnBoxes& boxes,
                                              int warp) {
  if (!tile.has_any_line(warp * kStripLines, kStripLines)) return 0;
  return ceil_div(boxes.live_boxes(tile), Strips::kBoxes);
}

// Hands one warp's results to its finisher. Beside four stages, shared memory has room for one
// slab. So a tile's last slab waits here, in 32 registers, while the next tile's MMAs run.
template <class T, class Strips>
class StripWriter {
 public:
  __device__ StripWriter(StripBuffer& buffer, StripChannel& channel)
      : buffer_(buffer), channel_(channel) {}

  // Sends all but the last of `slabs` slabs, and holds that. Nothing may be held before.
  template <int kSlab = 0>
  __device__ __forceinline__ void take(const Accumulators& sums, int slabs) {
    hold(&sums.values[kSlab * Strips::kBoxes * Accumulators::kPerBox]);
    if constexpr (kSlab + 1 < kTileBoxes / Strips::kBoxes) {
      if (kSlab + 1 == slabs) return;
      send();
      take<kSlab + 1>(sums, slabs);
    }
  }

  __device__ __forceinline__ void send() {
    if (!holding_) return;
    channel_.empty.wait(position_.empty_parity());
    write();
  }

  __device__ __forceinline__ void send_unless_busy() {
    if (holding_ && in_all_lanes(channel_.empty.test(position_.empty_parity()))) write();
  }

 private:
  static constexpr bool kRounded = std::is_same_v<Strips, RoundedStrips>;
  static constexpr int kWords = Accumulators::kPerBox;

  __device__ __forceinline__ void hold(const float* sums) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kRounded) {
        const int first = 2 * i;
        held_[i] = pack_pair<T>(sums[first], sums[first + 1]);
      } else {
        // Adding zero makes a real copy. ptxas would see through a move, take the accumulator for
        // still in use, and serialise the next tile's MMAs.
        held_[i] = __float_as_uint(sums[i] + 0.0F);
      }
    }
    holding_ = true;
  }

  // Across the warp, four words are two adjacent vectors of all 16 lines.
  __device__ __forceinline__ void write() {
    const int lane = lane_index();
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      if constexpr (kRounded) {
        store_fragments(&buffer_.vectors[lane % kStripLines][word / 2 + lane / kStripLines],
                        &held_[word]);
      } else {
        const auto columns_in = [&](int line) {
          return reinterpret_cast<uint2*>(&buffer_.vectors[Strips::row_of(line)][word / 2]);
        };
        columns_in(lane / 4)[lane % 4] = {held_[word], held_[word + 1]};
        columns_in(lane / 4 + 8)[lane % 4] = {held_[word + 2], held_[word + 3]};
      }
    }
    channel_.full.arrive();
    position_.advance();
    holding_ = false;
  }

  StripBuffer& buffer_;
  StripChannel& channel_;
  StripChannel::Position position_;
  std::uint32_t held_[kWords];
  bool holding_ = false;
};

template <class Gemm>
class Multiplier {
  using T = typename Gemm::Element;
  using Strips = typename Gemm::Strips;

 public:
  __device__ Multiplier(const Gemm& gemm, SharedStorage& shared, int warp)
      : gemm_(gemm),
        shared_(shared),
        warp_(warp),
        writer_(shared.strips[warp], shared.channels[warp]) {}

  __device__ __forceinline__ void run() {
    Accumulators sums{};
    TileQueue::Position next;
    for (Tile tile; (tile = shared_.tiles.pop_as_warp(next)).exists();) compute(sums, tile);
    writer_.send();
  }

 private:
  [[nodiscard]] __device__ int group() const { return warp_ / kGroupWarps; }

  __device__ __forceinline__ void compute(Accumulators& sums, const Tile& tile) {
    const int steps = gemm_.b.depth_parts() * ceil_div(tile.depth, kBoxSize);
    const bool has_lines = tile.has_any_line(group() * kBoxSize, kBoxSize);
    const int boxes = has_lines && steps > 0 ? gemm_.boxes.live_boxes(tile) : 0;

    // Ragged edges get narrower MMAs or none, so padding costs little time.
    if (boxes == 4) {
      multiply<4>(sums, steps);
    } else if (boxes == 3) {
      multiply<3>(sums, steps);
    } else if (boxes == 2) {
      multiply<2>(sums, steps);
    } else if (boxes == 1) {
      multiply<1>(sums, steps);
    } else {
      skip(steps);
      sums = {};  // an empty expert's weight gradient
    }

    // Nothing stays held for a second tile: its finisher would stop reading the tile queue.
    writer_.send();
    const int strips = strips_of_warp<Strips>(tile, gemm_.boxes, warp_);
    if (strips == 0) return;
    if (gemm_.bias.values) add_bias(sums, tile);
    writer_.take(sums, strips);
  }

  // One group of MMAs stays in flight, so each stage is released a step late.
  template <int kBoxes>
  __device__ __forceinline__ void multiply(Accumulators& sums, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared_.stages[position_.slot()];
      shared_.ring.wait_until_full(position_);
      open_mma_group();
#pragma unroll
      for (int slice = 0; slice < kBoxSize / kMmaDepth; ++slice) {
        start_mma<T, kBoxes, Gemm::A::kContiguous, Gemm::B::kContiguous>(
            sums, stage.a[group()], stage.b[0], slice, step > 0 || slice > 0);
      }
      close_mma_group();
      wait_for_mma_groups<1>();
      if (step > 0) shared_.ring.release(position_.previous_slot());
      position_.advance();
      writer_.send_unless_busy();
    }
    wait_for_mma_groups<0>();
    pin(sums);
    shared_.ring.release(position_.previous_slot());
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

  // Here and not in the epilogue, so that the sum is rounded once.
  __device__ __forceinline__ void add_bias(Accumulators& sums, const Tile& tile) const {
    const Strip strip(tile, warp_ * kStripLines, 0);
    const float upper_scale = strip.scale_of(lane_index() / 4, gemm_.bias.scale);
    const float lower_scale = strip.scale_of(lane_index() / 4 + 8, gemm_.bias.scale);
    const T* bias = gemm_.bias.values.template at<T>(tile.expert);
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      const int first_column =
          gemm_.boxes.first_column(tile.first_box + box) + lane_index() % 4 * 2;
#pragma unroll
      for (int vector = 0; vector < kBoxSize / kVectorElements; ++vector) {
        const int column = first_column + vector * kVectorElements;
        const auto* word = reinterpret_cast<const std::uint32_t*>(bias + column);
        const float2 pair = unpack_pair<T>(column < gemm_.boxes.columns() ? __ldg(word) : 0);
        float* values = &sums.values[box * Accumulators::kPerBox + 4 * vector];
        values[0] += upper_scale * pair.x;
        values[1] += upper_scale * pair.y;
        values[2] += lower_scale * pair.x;
        values[3] += lower_scale * pair.y;
      }
    }
  }

  const Gemm& gemm_;
  SharedStorage& shared_;
  int warp_;
  OperandRing::Position position_;
  StripWriter<T, Strips> writer_;
};

}  // namespace moefuse::cuda::sm90
