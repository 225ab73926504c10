// The warps that keep a GEMM supplied: with tiles, and with their operands.
#pragma once

#include "core/integers.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// While one tile is loaded, the next is claimed for both blocks of the cluster. A single loader
// does that between two steps. Two take tiles in turn, so that one claims a tile and works out
// where its operands lie while the other keeps the ring full.
//
// With kTakesTurns as a variable, ptxas would keep little in uniform registers.
template <class Gemm, bool kTakesTurns>
class Loader {
  using Mainloop = Gemm::Mainloop;

 public:
  __device__ Loader(const Gemm& gemm, Gemm::Shared& shared, int index)
      : gemm_(gemm), shared_(shared), rank_(cluster_rank()), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == 0) claim();
    for (Tile tile; (tile = from_lane(shared_.tiles.pop(next_), 0)).exists(); turn_.advance()) {
      if (!kTakesTurns || turn_.full_parity() == index_) {
        load(tile);
      } else {
        stand_by(tile);
      }
    }
  }

 private:
  [[nodiscard]] __device__ int parts() const { return gemm_.mainloop.b.depth_parts(); }
  static __device__ int steps_of_part(const Tile& tile) {
    return ceil_div(tile.depth, Mainloop::kStepDepth);
  }

  // By the whole warp: after a wait in a single lane, ptxas keeps nothing in uniform registers.
  __device__ __forceinline__ void claim() {
    if (rank_ != TileQueue::kWriterRank) return;
    const int work = lane_index() == 0 ? atomicAdd(gemm_.next_work, 1) : 0;
    shared_.tiles.push(next_, gemm_.schedule.pair(from_lane(work, 0)));
  }

  __device__ __forceinline__ void stand_by(const Tile& tile) {
    position_.skip(parts() * steps_of_part(tile));
    shared_.relay.nearly_loaded.wait(turn_.full_parity());
    claim();
  }

  __device__ __forceinline__ void load(const Tile& tile) {
#pragma unroll 1
    for (int part = 0; part < parts(); ++part) {
      const int column = gemm_.boxes.first_column(tile.first_box + lane_index() % kTileBoxes);
      const Places places(gemm_.mainloop.b.place(tile, column, part));
      const int steps = steps_of_part(tile);
      gemm_.mainloop.load(tile, places, part, rank_, [&](int tma_bytes, auto fetch) {
        if constexpr (kTakesTurns) shared_.relay.loaded.wait(turn_.empty_parity());
        // In two legs, as a claim within the loop over steps would lengthen every one of them.
        int step = 0;
#pragma unroll 1
        for (bool claims = part == parts() - 1;; claims = false) {
          const int end = claims ? steps - Mainloop::kClaimAhead : steps;
#pragma unroll 1
          for (; step < end; ++step, position_.advance()) {
            Barrier& full = shared_.ring.start_filling(position_, tma_bytes);
            fetch(shared_.stages[position_.slot()], full, step);
            __syncwarp();
          }
          if (!claims) break;
          have_next_claimed();
        }
      });
    }
    if (kTakesTurns && elect_one()) shared_.relay.loaded.arrive();
    __syncwarp();
  }

  __device__ __forceinline__ void have_next_claimed() {
    if constexpr (kTakesTurns) {
      if (elect_one()) shared_.relay.nearly_loaded.arrive();
    } else {
      claim();
    }
    __syncwarp();
  }

  const Gemm& gemm_;
  Gemm::Shared& shared_;
  int rank_;
  std::uint32_t index_;
  TileQueue::Position next_;
  LoaderRelay::Position turn_;
  Cursor<Mainloop::kStages> position_;
};

}  // namespace moefuse::cuda::sm90
