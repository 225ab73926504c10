// The GEMM kernel of every GPU but Hopper. A thread block takes one tile of the schedule: its warps
// multiply, turn their sums into strips where the stages were, and run the epilogue on them.
//
// Nothing but shared memory joins a mainloop to an epilogue, so a kernel holds several of each and
// picks at run time. The code for five architectures then grows with their sum, not their product.
#pragma once

#include <cstdint>
#include <cuda/std/variant>
#include <type_traits>

#include "core/views.hpp"
#include "cuda/box_sums.cuh"
#include "cuda/runtime.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/mma.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

template <class... Choices>
using OneOf = ::cuda::std::variant<Choices...>;

// epilogue(scale A B^T + bias), for every tile of the schedule. The epilogues all take the same
// Strips, and scale and bias are only for rounded ones.
template <class T, class Mainloops, class Schedule, class Epilogues>
struct Gemm {
  using Element = T;
  using Strips = typename ::cuda::std::variant_alternative_t<0, Epilogues>::Strips;

  Mainloops mainloop;
  Schedule schedule;
  ColumnBoxes boxes;
  ProductScale scale;
  Bias bias;
  Epilogues epilogue;
};

union alignas(128) SharedStorage {
  Stage stages[kStages];
  SlabBuffer slabs[kTileSlabs];
};

template <class Gemm>
class TileWorker {
  using T = typename Gemm::Element;

 public:
  __device__ TileWorker(const Gemm& gemm, const Tile& tile, SharedStorage& shared)
      : gemm_(gemm), tile_(tile), shared_(shared) {}

  __device__ __forceinline__ void run() const {
    WarpSums sums{};
    ::cuda::std::visit(
        [&](const auto& mainloop) {
          mainloop.multiply(sums, shared_.stages, {tile_, gemm_.boxes});
        },
        gemm_.mainloop);
    finish(sums, typename Gemm::Strips{});
  }

 private:
  static __device__ int own_strip(int strip) {
    return left_box_of_warp() * WarpSums::kStrips + strip;
  }

  // Two warps make a strip between them.
  __device__ __forceinline__ void finish(WarpSums& sums, RoundedStrips /*kind*/) const {
    const int box = right_box_of_warp();
#pragma unroll
    for (int strip = 0; strip < WarpSums::kStrips; ++strip) {
      scale_product(sums.strips[strip], gemm_.scale, tile_);
      if (gemm_.bias.values) {
        StripBias<T>(gemm_.bias, tile_, own_strip(strip) * kStripLines)
            .add_to(sums.strips[strip], gemm_.boxes, tile_.first_box + box);
      }
      StripBuffer& buffer = shared_.slabs[box / kSlabBoxes][own_strip(strip)];
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        Vector& target = buffer.vectors[line][box % kSlabBoxes * WarpSums::kVectors + vector];
        reinterpret_cast<std::uint32_t*>(&target)[lane_index() % 4] = pack_pair<T>(low, high);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int index = warp_index(); index < kTileSlabs * kSlabStrips; index += kWarps) {
      const int slab = index / kSlabStrips;
      const int strip = index % kSlabStrips;
      finish_strip(strip, slab * kSlabBoxes, shared_.slabs[slab][strip]);
    }
  }

  // A warp's strips are its own, and take turns in one buffer.
  __device__ __forceinline__ void finish(const WarpSums& sums, Fp32Strips /*kind*/) const {
    StripBuffer& buffer = shared_.slabs[0][warp_index()];
#pragma unroll
    for (int strip = 0; strip < WarpSums::kStrips; ++strip) {
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        auto* columns = reinterpret_cast<float2(*)[4]>(buffer.vectors[Fp32Strips::row_of(line)]);
        columns[vector][lane_index() % 4] = {low, high};
      });
      __syncwarp();
      finish_strip(own_strip(strip), right_box_of_warp(), buffer);
      __syncwarp();
    }
  }

  template <class Put>
  static __device__ __forceinline__ void for_each_pair(const float* sums, Put put) {
#pragma unroll
    for (int vector = 0; vector < WarpSums::kVectors; ++vector, sums += 4) {
      put(lane_index() / 4, vector, sums[0], sums[1]);
      put(lane_index() / 4 + 8, vector, sums[2], sums[3]);
    }
  }

  __device__ __forceinline__ void finish_strip(int index, int box,
                                               const StripBuffer& buffer) const {
    const Strip strip(tile_, index * kStripLines, (tile_.first_box + box) / Gemm::Strips::kBoxes);
    if (strip.live_lines == 0 || box >= gemm_.boxes.live_boxes(tile_)) return;
    ::cuda::std::visit([&](const auto& epilogue) { epilogue.finish(strip, buffer); },
                       gemm_.epilogue);
  }

  const Gemm& gemm_;
  const Tile& tile_;
  SharedStorage& shared_;
};

template <class Gemm>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ SharedStorage storage[];
  __shared__ Tile tile;  // the mainloops have no registers for it
  if (threadIdx.x == 0) {
    const TilePair pair = gemm.schedule.pair(static_cast<int>(blockIdx.x / kPairSize));
    tile = blockIdx.x % kPairSize == 0 ? pair.tiles[0] : pair.tiles[1];
  }
  __syncthreads();
  if (!tile.exists() || gemm.boxes.live_boxes(tile) == 0) return;
  TileWorker<Gemm>(gemm, tile, storage[0]).run();
}

// The grid has a block for every tile that any counts could make. Those without one end at once.
template <class Gemm>
void launch_gemm(const Queue& queue, const Gemm& gemm, int most_work_items) {
  allow_shared_bytes(gemm_kernel<Gemm>, sizeof(SharedStorage));
  const dim3 blocks(kPairSize * static_cast<unsigned>(most_work_items));
  launch(gemm_kernel<Gemm>, {blocks, kWarps * kWarpSize, sizeof(SharedStorage)}, queue, gemm);
}

}  // namespace moefuse::cuda::sm80
