// From one warp's accumulators to strips in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// One strip in 32 registers of each lane.
template <class T, class Strips>
class HeldStrip {
 public:
  __device__ __forceinline__ void take(const Accumulators& all_sums, int slab) {
    const float* sums = &all_sums.values[slab * Strips::kBoxes * Accumulators::kPerBox];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kRounded) {
        const int first = 2 * i;
        words_[i] = pack_pair<T>(sums[first], sums[first + 1]);
      } else {
        // Adding zero makes a real copy. ptxas would see through a move, take the accumulator for
        // still in use, and serialise the next tile's MMAs.
        words_[i] = __float_as_uint(sums[i] + 0.0F);
      }
    }
  }

  // Across the warp, four words are two adjacent vectors of all 16 lines.
  __device__ __forceinline__ void write(StripBuffer& buffer) const {
    const int lane = lane_index();
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      if constexpr (std::is_same_v<Strips, TransposedStrips>) {
        const int column = (word / 2 + lane / kStripLines) * kVectorElements + lane % 8;
        store_transposed_fragments(
            &Strips::vector_of(buffer, column, lane / 8 % 2),
            {words_[word], words_[word + 1], words_[word + 2], words_[word + 3]});
      } else if constexpr (kRounded) {
        store_fragments(&buffer.vectors[lane % kStripLines][word / 2 + lane / kStripLines],
                        &words_[word]);
      } else {
        const auto columns_in = [&](int line) {
          return reinterpret_cast<uint2*>(&buffer.vectors[Strips::row_of(line)][word / 2]);
        };
        columns_in(lane / 4)[lane % 4] = {words_[word], words_[word + 1]};
        columns_in(lane / 4 + 8)[lane % 4] = {words_[word + 2], words_[word + 3]};
      }
    }
  }

 private:
  static constexpr bool kRounded = !std::is_same_v<Strips, Fp32Strips>;
  static constexpr int kWords = Accumulators::kPerBox;

  std::uint32_t words_[kWords];
};

// Hands one warp's results to its finisher, through each slab buffer in turn. Where shared memory
// has room for only one, a tile's last slab waits here while the next tile's MMAs run.
template <class T, class Strips, class Mainloop>
class StripWriter {
 public:
  __device__ StripWriter(SharedStorage<Mainloop>& shared, int warp)
      : shared_(shared), warp_(warp) {}

  // Nothing may be held before.
  template <int kSlab = 0>
  __device__ __forceinline__ void take(const Accumulators& sums, int slabs) {
    held_.take(sums, kSlab);
    holding_ = true;
    if constexpr (kBuffers > 1) send<kSlab % kBuffers>();
    if constexpr (kSlab + 1 < kTileBoxes / Strips::kBoxes) {
      if (kSlab + 1 == slabs) return;
      send();
      take<kSlab + 1>(sums, slabs);
    }
  }

  template <int kBuffer = 0>
  __device__ __forceinline__ void send() {
    if (!holding_) return;
    shared_.channels[kBuffer][warp_].empty.wait(positions_[kBuffer].empty_parity());
    write<kBuffer>();
  }

  __device__ __forceinline__ void send_unless_busy() {
    const Barrier& empty = shared_.channels[0][warp_].empty;
    if (holding_ && in_all_lanes(empty.test(positions_[0].empty_parity()))) write<0>();
  }

 private:
  static constexpr int kBuffers = Mainloop::kSlabBuffers;

  template <int kBuffer>
  __device__ __forceinline__ void write() {
    held_.write(shared_.slabs[kBuffer][warp_]);
    shared_.channels[kBuffer][warp_].full.arrive();
    positions_[kBuffer].advance();
    holding_ = false;
  }

  SharedStorage<Mainloop>& shared_;
  int warp_;
  StripChannel::Position positions_[kBuffers];
  HeldStrip<T, Strips> held_;
  bool holding_ = false;
};

// One warp's share of a tile, for an epilogue of WholeTiles.
template <class T>
class HeldTile {
 public:
  __device__ __forceinline__ explicit HeldTile(const Accumulators& sums) {
    first_.take(sums, 0);
    last_.take(sums, 1);
  }

  __device__ __forceinline__ void write_slab(int slab, StripBuffer& buffer) const {
    slab == 0 ? first_.write(buffer) : last_.write(buffer);
  }

 private:
  static_assert(kTileSlabs == 2);

  HeldStrip<T, RoundedStrips> first_;
  HeldStrip<T, RoundedStrips> last_;
};

}  // namespace moefuse::cuda::sm90
