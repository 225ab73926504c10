// The ways in which a GEMM's warps pass things to each other, all in shared memory:
//
//   TileQueue     a loader of the first block -> the warps of both blocks
//   OperandRing   loader -> multipliers
//   LoaderRelay   one loader -> the other, where there are two
//   StripChannel  one multiplier warp -> the finisher warps
//
// A channel with slots has `full` barriers, on which readers wait, and `empty` ones, on which
// writers do.
#pragma once

#include <cstdint>

#include "cuda/schedule.hpp"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

constexpr int kGroupWarps = 4;
constexpr int kMultiplierGroups = kTileLines / kBoxSize;
constexpr int kMultiplierWarps = kMultiplierGroups * kGroupWarps;
constexpr int kBlockWarps = kMultiplierWarps + kGroupWarps;

// A writer's or reader's place in a ring of slots: how many it has been through.
template <int kSlots>
class Cursor {
 public:
  [[nodiscard]] __device__ std::uint32_t slot() const { return count_ % kSlots; }
  [[nodiscard]] __device__ std::uint32_t previous_slot() const {
    return (count_ + kSlots - 1) % kSlots;
  }
  [[nodiscard]] __device__ std::uint32_t full_parity() const { return count_ / kSlots % 2; }
  // One phase behind, so that a writer's first lap does not wait.
  [[nodiscard]] __device__ std::uint32_t empty_parity() const { return full_parity() ^ 1U; }

  __device__ void advance() {
    ++count_;
    // With a power of two, slot and parity survive the count's overflow.
    if constexpr ((kSlots & (kSlots - 1)) != 0) count_ = count_ == 2 * kSlots ? 0 : count_;
  }

  // As that many calls of advance().
  __device__ void skip(int slots) { count_ = (count_ + slots) % (2 * kSlots); }

  [[nodiscard]] __device__ Cursor next() const {
    Cursor later = *this;
    later.advance();
    return later;
  }

 private:
  std::uint32_t count_ = 0;
};

class TileQueue {
 public:
  // The loader, the multipliers and the finishers may each be on a different tile.
  static constexpr int kSlots = 4;
  static constexpr int kWriterRank = 0;
  using Position = Cursor<kSlots>;

  __device__ void init(int readers_in_block) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full_[slot].init(1);
      empty_[slot].init(kPairSize * readers_in_block);  // used in the writer's block only
    }
  }

  // Called by a warp of the writer's block as a whole.
  __device__ void push(const Position& at, const TilePair& pair) {
    empty_[at.slot()].wait(at.empty_parity());
    if (!elect_one()) return;
#pragma unroll
    for (int rank = 0; rank < kPairSize; ++rank) {
      const auto words = bit_cast<Words>(pair.tiles[rank]);
      auto* target = reinterpret_cast<Words*>(&tiles_[at.slot()]);
      full_[at.slot()].arrive_expecting_in(rank, sizeof(Tile));
      send_to(rank, &target->low, words.low, full_[at.slot()]);
      send_to(rank, &target->high, words.high, full_[at.slot()]);
    }
  }

  // A tile stays valid until it is dropped, and so need not be kept in registers.
  [[nodiscard]] __device__ const Tile& wait_for(const Position& at) const {
    full_[at.slot()].wait(at.full_parity());
    return tiles_[at.slot()];
  }
  [[nodiscard]] __device__ const Tile& awaited(const Position& at) const {
    return tiles_[at.slot()];
  }

  // These two are called by a warp as a whole.
  __device__ void drop(Position& at) {
    __syncwarp();
    if (lane_index() == 0) empty_[at.slot()].arrive_in(kWriterRank);
    at.advance();
  }
  __device__ Tile pop(Position& at) {
    const Tile tile = wait_for(at);
    drop(at);
    return tile;
  }

 private:
  struct Words {
    int4 low;
    int4 high;
  };

  Tile tiles_[kSlots];
  Barrier full_[kSlots];
  Barrier empty_[kSlots];
};

// Guards the stages. A loader may write into both blocks, so a stage is empty only once the
// multipliers of both have left it.
//
// Where lanes read a stage, beside the MMAs, each also arrives for its own reads. racecheck follows
// no other order: to it, __syncwarp() and one lane's arrival are a race.
template <int kStages, bool kLanesRead>
class OperandRing {
 public:
  using Position = Cursor<kStages>;

  __device__ void init(int arrivals_of_loader) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(arrivals_of_loader);
      empty_[stage].init((kPairSize + (kLanesRead ? kWarpSize : 0)) * kMultiplierWarps);
    }
  }

  // Returns the barrier on which a whole stage's bytes must then land, from either block's loader.
  // Called by the loader warp as a whole.
  __device__ Barrier& start_filling(const Position& at, int bytes) {
    empty_[at.slot()].wait(at.empty_parity());
    if (elect_one()) full_[at.slot()].arrive_expecting(bytes);
    return full_[at.slot()];
  }

  __device__ void wait_until_full(const Position& at) const {
    full_[at.slot()].wait(at.full_parity());
  }

  [[nodiscard]] __device__ bool is_full(const Position& at) const {
    return full_[at.slot()].test(at.full_parity());
  }

  // Called by each multiplier warp as a whole.
  __device__ void release(std::uint32_t stage) {
    if constexpr (kLanesRead) empty_[stage].arrive();
    if (lane_index() < kPairSize) empty_[stage].arrive_in(lane_index());
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// Between two loaders that take tiles in turn. Phase t of each belongs to the block's t-th tile.
struct LoaderRelay {
  using Position = Cursor<1>;

  Barrier nearly_loaded;  // time for the other to claim the next tile
  Barrier loaded;         // the ring is the other's

  __device__ void init() {
    nearly_loaded.init(1);
    loaded.init(1);
  }
};

// Guards one StripBuffer. Every lane of a warp arrives, each for its own accesses.
struct StripChannel {
  using Position = Cursor<1>;

  Barrier full;
  Barrier empty;

  __device__ void init(int finishers) {
    full.init(kWarpSize);
    empty.init(finishers * kWarpSize);
  }
};

// Orders the MMAs of the two multiplier warpgroups, on hardware barriers. Each wait() of one ends
// with a pass() of the other.
struct Turns {
  int group;

  __device__ void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + group), "n"(kThreads) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + 1 - group), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kFirstBarrier = 2;  // after that of sync_first_threads()
  static constexpr int kThreads = kMultiplierWarps * kWarpSize;
};

template <class Mainloop>
struct SharedStorage {
  using Ring = OperandRing<Mainloop::kStages, Mainloop::kLanesReadStages>;

  Mainloop::Stage stages[Mainloop::kStages];
  SlabBuffer slabs[Mainloop::kSlabBuffers];
  TileQueue tiles;
  Ring ring;
  StripChannel channels[Mainloop::kSlabBuffers][kMultiplierWarps];
  LoaderRelay relay;

  __device__ void init(int loader_arrivals, int finishers_on_channel) {
    static_assert(sizeof(SharedStorage) <= std::size_t{227} * 1024, "Hopper's limit for one block");
    tiles.init(kBlockWarps);
    relay.init();
    ring.init(loader_arrivals);
    for (auto& of_buffer : channels) {
      for (StripChannel& channel : of_buffer) channel.init(finishers_on_channel);
    }
    Barrier::fence_inits();
  }
};

}  // namespace moefuse::cuda::sm90
