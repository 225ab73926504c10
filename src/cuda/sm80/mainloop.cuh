// The mainloop: a ring of stages that all warps fill and all read. Copies run kStages - 1 steps
// ahead of the MMAs, and fragments one slice ahead, across the step's one barrier.
#pragma once

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "cuda/shared_memory.cuh"
#include "cuda/sm80/box.hpp"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/mma.cuh"
#include "cuda/sm80/shapes.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/microscale.hpp"

namespace moefuse::cuda::sm80 {

constexpr int kStages = 4;

template <class Shape>
struct Stage {
  Vector left[Shape::kLines * kOutputVectors];
  Vector right[Shape::kBoxes * kBoxVectors];
};

template <class Shape>
using SumsOf = WarpSums<Shape::kWarpSide>;

// A thread block's sides, as the outputs at which its lines and boxes begin.
template <class Shape>
struct TileSides {
  const Tile& tile;
  const ColumnBoxes& boxes;

  [[nodiscard]] __device__ int left(int line) const {
    return tile.origin + Shape::first_line(tile) + line;
  }
  [[nodiscard]] __device__ int right(int box) const {
    return boxes.first_column(tile.first_box + box);
  }
  [[nodiscard]] __device__ int right_of_warp() const {
    return right(Shape::box_of_warp()) + Shape::column_of_warp();
  }
};

// T is what the MMAs take. A and B are from operands.cuh.
template <class Shape, class T, class A, class B>
struct Mainloop {
  using Sums = SumsOf<Shape>;

  A a;
  B b;

  __device__ __forceinline__ void multiply(Sums& sums, Stage<Shape>* stages,
                                           const TileSides<Shape>& sides) const {
    multiply(sums, stages, sides, [](int /*part*/, int /*block*/) {});
  }

  // On expanded operands it calls before_block(part, block) before each 128 of the depth, and after
  // the last. No copy is in flight afterwards, and no warp still reads a stage.
  template <class BeforeBlock>
  __device__ __forceinline__ void multiply(Sums& sums, Stage<Shape>* stages,
                                           const TileSides<Shape>& sides,
                                           BeforeBlock before_block) const {
#pragma unroll 1
    for (int part = 0; part < b.depth_parts(); ++part) {
      add_part(sums, stages, sides, part, before_block);
      wait_for_copies();
      __syncthreads();
    }
  }

 private:
  using Left = Share<Shape, Side::kLeft, A::kContiguous>;
  using Right = Share<Shape, Side::kRight, B::kContiguous>;

  template <class BeforeBlock>
  __device__ __forceinline__ void add_part(Sums& sums, Stage<Shape>* stages,
                                           const TileSides<Shape>& sides, int part,
                                           BeforeBlock before_block) const {
    auto left = a.template loader<Left, T>(sides.tile, sides.left(Left::box() * kBoxSize), part);
    auto right = b.template loader<Right, T>(sides.tile, sides.right(Right::box()), part);
    const auto fill = [&](Stage<Shape>& stage) {
      left.load(stage.left);
      right.load(stage.right);
      close_copy_group();
    };
    int current = kStages - 1;
    int free = 0;
    const auto await_next = [&] {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      free = current;
      current = current == kStages - 1 ? 0 : current + 1;
    };
    static_assert(kStepSlices == 2);
    typename Sums::Operand lefts[kStepSlices];
    typename Sums::Operand rights[kStepSlices];
    const auto add = [&](int slice) { sums.template add_product<T>(lefts[slice], rights[slice]); };
    const auto read = [&](int slice) {
      const int left_box = Shape::line_of_warp() * kOutputVectors;
      const int right_box = Shape::box_of_warp() * kBoxVectors;
      const Stage<Shape>& stage = stages[current];
      lefts[slice].template load<Side::kLeft, A::kContiguous>(stage.left + left_box, 0, slice);
      rights[slice].template load<Side::kRight, B::kContiguous>(stage.right + right_box,
                                                                Shape::column_of_warp(), slice);
    };

#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot) fill(stages[slot]);
    const int steps = ceil_div(sides.tile.depth, kStepDepth);
    if constexpr (!decltype(right)::kExpands) {
      await_next();
      read(0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        read(1);
        fill(stages[free]);
        add(0);
        await_next();
        read(0);
        add(1);
      }
    } else {
      // Codes that wait to be expanded take the registers of a second slice. Instead the two warps
      // that share a scheduler work in opposite order: one expands while the other multiplies.
      // Narrow tiles leave that to the other thread blocks.
      const bool fills_first = Shape::kIsNarrow || warp_index() < Shape::kWarps / 2;
#pragma unroll 1
      for (int step = 0;; ++step) {
        constexpr int kBlockSteps = kBlockSize / kStepDepth;
        if (step % kBlockSteps == 0 || step == steps) {
          before_block(part, ceil_div(step, kBlockSteps));
        }
        if (step == steps) break;
        await_next();
        if (fills_first) fill(stages[free]);
        read(0);
        add(0);
        read(1);
        add(1);
        if (!fills_first) fill(stages[free]);
      }
    }
  }
};

// FP8 blocks as MXFP8, which has taken their scales' exponents. If the scales may also have
// mantissas, the sums are kept in units of the current block's, and converted as each block begins.
// That takes no second set of sums, cannot overflow, and changes no bit if the scales are powers of
// two after all.
template <class Shape, class A, class B>
struct BroadcastMainloop {
  using Sums = SumsOf<Shape>;

  Mainloop<Shape, BFloat16, A, B> exponents;
  bool has_mantissas;

  __device__ __forceinline__ void multiply(Sums& sums, Stage<Shape>* stages,
                                           const TileSides<Shape>& sides) const {
    exponents.multiply(sums, stages, sides, [&](int part, int block) {
      if (!has_mantissas) return;
      // Before the first block and after the last, the unit is 1.
      const auto change = [&](const auto& operand, int first_output) {
        const auto unit = [&](int output, int in_block) {
          if (in_block < 0 || in_block >= blocks_in(sides.tile.depth)) return 1.0F;
          return PowerOfTwo::mantissa_of(operand.scale(sides.tile, output, part, in_block));
        };
        const auto of = [&](int output) {
          return __fdividef(unit(output, block - 1), unit(output, block));
        };
        return float2{of(first_output + lane_index()), of(first_output + lane_index() + kWarpSize)};
      };
      sums.scale(change(exponents.a, sides.left(Shape::line_of_warp())),
                 change(exponents.b, sides.right_of_warp()));
    });
  }
};

}  // namespace moefuse::cuda::sm80
