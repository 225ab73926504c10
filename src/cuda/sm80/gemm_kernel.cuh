// The GEMM kernel on mma.sync. A thread block takes one tile of the schedule, of either shape: its
// warps multiply, turn their sums into strips where the stages were, and run the epilogue on them.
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
template <class BlockShape, class T, class Mainloops, class Schedule, class Epilogues>
struct Gemm {
  using Shape = BlockShape;
  using Element = T;
  using Strips = typename ::cuda::std::variant_alternative_t<0, Epilogues>::Strips;

  Mainloops mainloop;
  Schedule schedule;
  ColumnBoxes boxes;
  ProductScale scale;
  Bias bias;
  Epilogues epilogue;
};

template <class Shape>
union alignas(128) SharedStorage {
  static constexpr int kSlabs = Shape::kBoxes / kSlabBoxes;
  static constexpr int kStrips = Shape::kLines / kStripLines;

  Stage<Shape> stages[kStages];  // a mainloop may lay out all of Shape::kSharedBytes in its own way
  StripBuffer slabs[kSlabs][kStrips];
};

template <class Gemm>
class TileWorker {
  using T = typename Gemm::Element;
  using Shape = typename Gemm::Shape;
  using Shared = SharedStorage<Shape>;
  using Sums = SumsOf<Shape>;

 public:
  __device__ TileWorker(const Gemm& gemm, const Tile& tile, Shared& shared)
      : gemm_(gemm), tile_(tile), shared_(shared) {}

  __device__ __forceinline__ void run() const {
    Sums sums{};
    ::cuda::std::visit(
        [&](const auto& mainloop) {
          mainloop.multiply(sums, shared_.stages, TileSides<Shape>{tile_, gemm_.boxes});
        },
        gemm_.mainloop);
    finish(sums, typename Gemm::Strips{});
  }

 private:
  static __device__ int own_strip(int strip) { return Shape::line_of_warp() / kStripLines + strip; }

  [[nodiscard]] __device__ int first_line(int strip) const {
    return Shape::first_line(tile_) + strip * kStripLines;
  }

  // Two or four warps make a strip between them.
  __device__ __forceinline__ void finish(Sums& sums, RoundedStrips /*kind*/) const {
    const int box = Shape::box_of_warp();
    const int first_vector =
        (box % kSlabBoxes * kBoxSize + Shape::column_of_warp()) / kVectorElements;
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      scale_product(sums.strips[strip], gemm_.scale, tile_);
      if (gemm_.bias.values) {
        StripBias<T>(gemm_.bias, tile_, first_line(own_strip(strip)))
            .template add_to<Shape::kWarpSide>(sums.strips[strip], gemm_.boxes,
                                               tile_.first_box + box, Shape::column_of_warp());
      }
      StripBuffer& buffer = shared_.slabs[box / kSlabBoxes][own_strip(strip)];
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        Vector& target = buffer.vectors[line][first_vector + vector];
        reinterpret_cast<std::uint32_t*>(&target)[lane_index() % 4] = pack_pair<T>(low, high);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int index = warp_index(); index < Shared::kSlabs * Shared::kStrips;
         index += Shape::kWarps) {
      const int slab = index / Shared::kStrips;
      const int strip = index % Shared::kStrips;
      finish_strip(strip, slab * kSlabBoxes, shared_.slabs[slab][strip]);
    }
  }

  // A warp's strips are its own, and take turns in one buffer.
  __device__ __forceinline__ void finish(const Sums& sums, Fp32Strips /*kind*/) const {
    StripBuffer& buffer = shared_.slabs[0][warp_index()];
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        auto* columns = reinterpret_cast<float2(*)[4]>(buffer.vectors[Fp32Strips::row_of(line)]);
        columns[vector][lane_index() % 4] = {low, high};
      });
      __syncwarp();
      finish_strip(own_strip(strip), Shape::box_of_warp(), buffer);
      __syncwarp();
    }
  }

  template <class Put>
  static __device__ __forceinline__ void for_each_pair(const float* sums, Put put) {
#pragma unroll
    for (int vector = 0; vector < Sums::kVectors; ++vector, sums += 4) {
      put(lane_index() / 4, vector, sums[0], sums[1]);
      put(lane_index() / 4 + 8, vector, sums[2], sums[3]);
    }
  }

  __device__ __forceinline__ void finish_strip(int index, int box,
                                               const StripBuffer& buffer) const {
    const Strip strip(tile_, first_line(index), (tile_.first_box + box) / Gemm::Strips::kBoxes);
    if (strip.live_lines == 0 || box >= gemm_.boxes.live_boxes(tile_)) return;
    ::cuda::std::visit([&](const auto& epilogue) { epilogue.finish(strip, buffer); },
                       gemm_.epilogue);
  }

  const Gemm& gemm_;
  const Tile& tile_;
  Shared& shared_;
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
  TileWorker<Gemm>(gemm, tile, *reinterpret_cast<SharedStorage<typename Gemm::Shape>*>(storage))
      .run();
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
