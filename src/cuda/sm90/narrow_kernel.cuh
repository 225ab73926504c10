// Hopper's kernel for narrow tiles of 16-bit operands. Its products are those of the portable
// kernel, in the same order, and it has the same epilogues.
//
// With so few rows, all that counts is that weights keep arriving. So it is persistent, and each
// operand has a warp that does nothing but load it, on into the next tile:
//
//   4 multipliers    run mma.sync, and then the epilogue
//   1 weight loader  claims tiles, and brings their weights by TMA
//   1 row loader     copies their live rows, gathered or not
//
// It starts early (see early_launch.cuh). After another such GEMM, the weight loader fills the ring
// while that one's last tiles are still making the rows.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/early_launch.cuh"
#include "cuda/schedule.hpp"
#include "cuda/shared_memory.cuh"
#include "cuda/sm80/box.hpp"
#include "cuda/sm80/row_epilogues.cuh"
#include "cuda/sm80/shapes.cuh"
#include "cuda/sm80/tile_finisher.cuh"
#include "cuda/sm90/channels.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "cuda/warp_plan.cuh"

namespace moefuse::cuda::sm90::narrow {

using sm80::Narrow;

// Memory gives more if the pieces of a row are longer than one box.
constexpr int kStepBoxes = 2;
constexpr int kStages = 4;
constexpr int kThreads = (Narrow::kWarps + 2) * kWarpSize;

template <Contiguous kLayout>
struct Operands {
  Matrix rows;
  ExpertWeights<kLayout> weights;
};

template <class T, Contiguous kLayout>
using Gemm = sm80::Gemm<Narrow, T, Operands<kLayout>, NarrowSchedule<WarpPlan>,
                        typename sm80::RowEpilogues<T>::Any>;

using RowLayout = sm80::BoxLayout<Contiguous::kDepth, kBoxSize>;

// Padding lines hold whatever was there. Each reaches only its own sums.
struct Stage {
  Box weights[kSlabBoxes][kStepBoxes];
  Vector rows[kStepBoxes][kNarrowLines * RowLayout::kRowVectors];
};

// A channel as in channels.cuh, within one thread block.
template <class Item, int kSlots>
class Ring {
 public:
  using Position = Cursor<kSlots>;

  __device__ void init(int writer_arrivals, int reading_warps) {
    for (Barrier& barrier : full_) barrier.init(writer_arrivals);
    for (Barrier& barrier : empty_) barrier.init(reading_warps * kWarpSize);
  }

  // A writer waits for an empty slot, and then arrives on full().
  __device__ Item& wait_until_empty(const Position& at) {
    empty_[at.slot()].wait(at.empty_parity());
    return items_[at.slot()];
  }
  __device__ Barrier& full(const Position& at) { return full_[at.slot()]; }

  // Every lane of a reading warp calls it, and arrives for its own reads.
  template <class Use>
  __device__ __forceinline__ void take(Position& at, Use use) {
    full(at).wait(at.full_parity());
    use(items_[at.slot()]);
    empty_[at.slot()].arrive();
    at.advance();
  }

 private:
  Item items_[kSlots];
  Barrier full_[kSlots];
  Barrier empty_[kSlots];
};

struct SharedStorage {
  Ring<Stage, kStages> stages;
  Ring<Tile, 2> tiles;
  sm80::Slabs<Narrow> slabs;

  __device__ void init() {
    stages.init(1 + kWarpSize, Narrow::kWarps);
    tiles.init(1, Narrow::kWarps + 1);
    Barrier::fence_inits();
  }
};

// One warp's work, in any of the three roles.
template <class T, Contiguous kLayout>
class Worker {
 public:
  __device__ Worker(const Gemm<T, kLayout>& gemm, SharedStorage& shared)
      : gemm_(gemm), shared_(shared) {}

  // A block's first tile needs no claim. Later ones are claimed as late as can be, for balance.
  __device__ __forceinline__ void claim_and_load_weights(int* next_work) {
    for (auto work = static_cast<int>(blockIdx.x);; tile_at_.advance()) {
      const Tile tile = from_lane(gemm_.schedule.tile(work), 0);
      Tile& queued = shared_.tiles.wait_until_empty(tile_at_);
      if (lane_index() == 0) {
        queued = tile;
        shared_.tiles.full(tile_at_).arrive();
      }
      __syncwarp();
      if (!tile.exists()) return;
#pragma unroll 1
      for (int part = 0; part < weights().depth_parts(); ++part) load_weights(tile, part);
      const int claimed = lane_index() == 0 ? atomicAdd(next_work, 1) : 0;
      work = static_cast<int>(gridDim.x) + from_lane(claimed, 0);
    }
  }

  __device__ __forceinline__ void load_rows() {
    for (Tile tile; (tile = next_tile()).exists();) load_rows(tile);
    wait_for_copies();
  }

  __device__ __forceinline__ void multiply() {
    for (Tile tile; (tile = next_tile()).exists();) {
      Sums sums{};
      lines_of(tile) > kStripLines ? add_tile<2>(sums, tile) : add_tile<1>(sums, tile);
      sync_first_threads<Narrow::kWarps * kWarpSize>();  // all have left the previous slabs
      sm80::TileFinisher(gemm_, tile, shared_.slabs).finish(sums);
    }
  }

 private:
  using Sums = sm80::SumsOf<Narrow>;

  [[nodiscard]] __device__ const auto& weights() const { return gemm_.mainloop.weights; }
  static __device__ int lines_of(const Tile& tile) { return tile.line_end - tile.line_begin; }

  __device__ __forceinline__ Tile next_tile() {
    Tile tile;
    shared_.tiles.take(tile_at_, [&](const Tile& queued) { tile = queued; });
    return tile;
  }

  // Through one part, with body(the step's first depth, how many boxes deep it is).
  template <class Body>
  static __device__ __forceinline__ void for_each_step(const Tile& tile, Body body) {
#pragma unroll 1
    for (int depth = 0; depth < tile.depth; depth += kStepBoxes * kBoxSize) {
      body(depth, smaller(kStepBoxes, ceil_div(tile.depth - depth, kBoxSize)));
    }
  }

  template <class Body>
  static __device__ __forceinline__ void for_each_box(int boxes, Body body) {
#pragma unroll
    for (int box = 0; box < kStepBoxes; ++box) {
      if (box == 0 || box < boxes) body(box);
    }
  }

  __device__ __forceinline__ void load_weights(const Tile& tile, int part) {
    const int column = gemm_.boxes.first_column(tile.first_box + lane_index() % kSlabBoxes);
    const WeightPlace own = weights().place(tile, column, part);
    const WeightPlace places[kSlabBoxes] = {from_lane(own, 0), from_lane(own, 1)};
    for_each_step(tile, [&](int depth, int boxes) {
      Stage& stage = shared_.stages.wait_until_empty(stage_at_);
      Barrier& full = shared_.stages.full(stage_at_);
      if (elect_one()) {
        full.arrive_expecting(kSlabBoxes * boxes * int{sizeof(Box)});
#pragma unroll
        for (int side = 0; side < kSlabBoxes; ++side) {
          for_each_box(boxes, [&](int box) {
            load_box_once(&stage.weights[side][box], weights().map,
                          weights().locate(tile, places[side], depth + box * kBoxSize), full);
          });
        }
      }
      __syncwarp();
      stage_at_.advance();
    });
  }

  // Eight lanes share a line.
  __device__ __forceinline__ void load_rows(const Tile& tile) {
    constexpr int kPassLines = kWarpSize / RowLayout::kRowVectors;
    constexpr int kPasses = kNarrowLines / kPassLines;
    const Matrix& rows = gemm_.mainloop.rows;
    const int line = lane_index() / RowLayout::kRowVectors;
    const int vector = lane_index() % RowLayout::kRowVectors;
    const int passes = ceil_div(lines_of(tile) - line, kPassLines);
    const std::uint16_t* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile.origin + tile.line_begin + line + pass * kPassLines;
      sources[pass] = rows.at<std::uint16_t>(pass < passes ? rows.row_in_data(row) : 0);
    }
#pragma unroll 1
    for (int part = 0; part < weights().depth_parts(); ++part) {
      const int first = part * tile.depth;
      for_each_step(tile, [&](int depth, int boxes) {
        Stage& stage = shared_.stages.wait_until_empty(stage_at_);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass >= passes) break;
          const int index = RowLayout::index(line + pass * kPassLines, vector);
          for_each_box(boxes, [&](int box) {
            const int column = depth + box * kBoxSize + vector * kVectorElements;
            start_copy_or_clear(&stage.rows[box][index], sources[pass] + first + column,
                                column < tile.depth);
          });
        }
        shared_.stages.full(stage_at_).arrive_after_copies();
        __syncwarp();
        stage_at_.advance();
      });
    }
  }

  template <int kStrips>
  __device__ __forceinline__ void add_tile(Sums& sums, const Tile& tile) {
#pragma unroll 1
    for (int part = 0; part < weights().depth_parts(); ++part) {
      for_each_step(tile, [&](int /*depth*/, int boxes) {
        shared_.stages.take(stage_at_, [&](const Stage& stage) {
          for_each_box(boxes, [&](int box) { add_box<kStrips>(sums, stage, box); });
          fence_before_async_accesses();
        });
      });
    }
  }

  template <int kStrips>
  static __device__ __forceinline__ void add_box(Sums& sums, const Stage& stage, int box) {
    using sm80::Side;
    const auto* own = reinterpret_cast<const Vector*>(&stage.weights[Narrow::box_of_warp()][box]);
    sm80::Fragments<kStrips * kStripLines> lefts[kBoxSlices];
    Sums::Operand rights[kBoxSlices];
#pragma unroll
    for (int slice = 0; slice < kBoxSlices; ++slice) {
      lefts[slice].template load<Side::kLeft, Contiguous::kDepth, kBoxSize>(stage.rows[box], 0,
                                                                            slice);
      rights[slice].load<Side::kRight, kLayout, kBoxSize>(own, Narrow::column_of_warp(), slice);
    }
#pragma unroll
    for (int slice = 0; slice < kBoxSlices; ++slice) {
      sums.add_product<T>(lefts[slice], rights[slice]);
    }
  }

  const Gemm<T, kLayout>& gemm_;
  SharedStorage& shared_;
  decltype(SharedStorage::tiles)::Position tile_at_;
  decltype(SharedStorage::stages)::Position stage_at_;
};

// The next kernel may start once the plan and the weights are settled, as it can then rely on that.
template <class T, Contiguous kLayout>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Gemm<T, kLayout> gemm, int* next_work, bool are_settled) {
  extern __shared__ Box dynamic_shared[];
  auto& shared = *reinterpret_cast<SharedStorage*>(dynamic_shared);
  const int warp = from_lane(warp_index(), 0);
  if (threadIdx.x == 0) {
    shared.init();
    prefetch_map(gemm.mainloop.weights.map);
  }
  __syncthreads();
  if (!are_settled) wait_for_earlier_kernels();
  let_next_kernel_start();

  Worker<T, kLayout> worker(gemm, shared);
  if (warp == Narrow::kWarps) {
    worker.claim_and_load_weights(next_work);
  } else {
    wait_for_earlier_kernels();
    warp < Narrow::kWarps ? worker.multiply() : worker.load_rows();
  }
}

}  // namespace moefuse::cuda::sm90::narrow
