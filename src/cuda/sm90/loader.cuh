// The warps that keep a GEMM supplied: with tiles, and with their operands.
#pragma once

#include "core/integers.hpp"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// Takes work for both blocks of a cluster. It is one thread of the tile queue's writing block.
template <class Gemm>
class Claimer {
 public:
  __device__ Claimer(const Gemm& gemm, typename Gemm::Shared& shared)
      : gemm_(gemm), shared_(shared) {}

  [[nodiscard]] static __device__ bool is_this_thread() {
    return cluster_rank() == TileQueue::kWriterRank && lane_index() == 0;
  }

  // Returns whether there was any.
  __device__ __forceinline__ bool claim() {
    const TilePair pair = gemm_.schedule.pair(atomicAdd(gemm_.next_work, 1));
    shared_.tiles.push(position_, pair);
    return pair.tiles[0].exists();
  }

  // As a warp of its own, it claims whenever the loader asks.
  __device__ __forceinline__ void run() {
    for (Cursor<1> request; claim(); request.advance()) {
      shared_.claim_requests.wait(request.full_parity());
    }
  }

 private:
  const Gemm& gemm_;
  typename Gemm::Shared& shared_;
  TileQueue::Position position_;
};

template <class Gemm>
class Loader {
  using Mainloop = typename Gemm::Mainloop;

 public:
  __device__ Loader(const Gemm& gemm, typename Gemm::Shared& shared)
      : gemm_(gemm), shared_(shared), rank_(cluster_rank()), claimer_(gemm, shared) {}

  __device__ __forceinline__ void run() {
    if constexpr (!Mainloop::kHasClaimerWarp) claim();
    TileQueue::Position next;
    for (Tile tile; (tile = from_lane(shared_.tiles.pop(next), 0)).exists();) {
#pragma unroll 1
      for (int part = 0; part < gemm_.mainloop.b.depth_parts(); ++part) load(tile, part);
    }
  }

 private:
  __device__ __forceinline__ void claim() {
    if (Claimer<Gemm>::is_this_thread()) {
      if constexpr (Mainloop::kHasClaimerWarp) {
        shared_.claim_requests.arrive();
      } else {
        claimer_.claim();
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Tile& tile, int part) {
    const int column = gemm_.boxes.first_column(tile.first_box + lane_index() % kTileBoxes);
    const Places places(gemm_.mainloop.b.place(tile, column, part));
    const bool is_last_part = part == gemm_.mainloop.b.depth_parts() - 1;
    const int steps = ceil_div(tile.depth, Mainloop::kStepDepth);
    const int claim_step = is_last_part ? larger(0, steps - Mainloop::kClaimAhead) : -1;
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step == claim_step) claim();
      if (step == steps) return;
      Barrier& full = shared_.ring.start_filling(position_, Mainloop::kStageBytes);
      gemm_.mainloop.fetch(shared_.stages[position_.slot()], full, tile, places, part, step, rank_);
      __syncwarp();
      position_.advance();
    }
  }

  const Gemm& gemm_;
  typename Gemm::Shared& shared_;
  int rank_;
  Claimer<Gemm> claimer_;
  Cursor<Mainloop::kStages> position_;
};

}  // namespace moefuse::cuda::sm90
