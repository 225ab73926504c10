// The values that one thread block of a stand-alone quantizer takes, and their way to shared
// memory.
#pragma once

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/strip.cuh"
#include "cuda/vector.cuh"

namespace moefuse::cuda {

__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// 128 x 128 values of a group of rows, or with two folds 256 x 64. Patches next to each other in a
// row of the tensor run together.
template <int kFolds>
struct Patch {
  static_assert(kFolds == 1 || kFolds == 2, "the plan counts blocks, and pairs of them");
  static constexpr int kRows = kBlockSize * kFolds;
  static constexpr int kColumns = kBlockSize / kFolds;

  int down;       // among the patches of the whole matrix
  int across;     //
  int expert;     // the number of experts, among the spare rows
  int first_row;  // within its group
  Matrix group;   // the rows of the tensor that make up its group

  // Enough for any counts.
  static unsigned most_in_batch(const Matrix& x, int groups) {
    const int blocks = most_row_blocks(x.rows, groups);
    return smaller(blocks, (blocks + (kFolds - 1) * groups) / kFolds) *
           ceil_div(x.columns, kColumns);
  }
  static dim3 all_in_stack(const ExpertMatrices& stack) {
    const Matrix& matrix = stack.stored;
    const int in_matrix = ceil_div(matrix.rows, kRows) * ceil_div(matrix.columns, kColumns);
    return {static_cast<unsigned>(in_matrix), static_cast<unsigned>(stack.experts)};
  }

  template <class T>
  static __device__ Patch of_batch(const Plan& plan, const Matrix& x) {
    Patch patch = numbered(x.columns);
    patch.expert =
        plan.find_expert([&](const ExpertStart& start) { return above(start) <= patch.down; });
    const ExpertStart& start = plan.starts[patch.expert];
    const int end_row = patch.expert < plan.experts ? plan.first_row(patch.expert + 1) : x.rows;
    patch.first_row = (patch.down - above(start)) * kRows;
    patch.group = {x.at<T>(start.rows), end_row - start.rows, x.columns, x.stride};
    return patch;
  }

  template <class T>
  static __device__ Patch of_stack(const ExpertMatrices& stack) {
    Patch patch = numbered(stack.stored.columns);
    patch.expert = static_cast<int>(blockIdx.y);
    patch.first_row = patch.down * kRows;
    patch.group = stack.stored_by<T>(patch.expert);
    return patch;
  }

  [[nodiscard]] __device__ int first_column() const { return across * kColumns; }

  // As a square of eight strips, in which the folds lie side by side. Zeros stand in for whatever
  // lies past the group's edges or its first `rows`.
  template <class T>
  __device__ __forceinline__ void stage(StripOf<sizeof(T)>* strips, int rows) const {
    constexpr int kLineVectors = StripOf<sizeof(T)>::kLineVectors;
    constexpr int kLinesPerPass = kWarpSize / kLineVectors;
    constexpr int kValues = kVectorBytes / sizeof(T);

    const int line = lane_index() / kLineVectors;
    const int vector = lane_index() % kLineVectors;
    const int fold = vector * kValues / kColumns;
    const int row = first_row + fold * kBlockSize + warp_index() * kStripLines + line;
    const int column = first_column() + vector * kValues % kColumns;
    const int bytes = larger(0, smaller(kValues, group.columns - column)) * int{sizeof(T)};
    const T* source = group.at<T>(row, column);
#pragma unroll
    for (int below = 0; below < kStripLines; below += kLinesPerPass) {
      start_copy(&strips[warp_index()].vectors[line + below][vector], source,
                 row + below < rows ? bytes : 0);
      source += kLinesPerPass * group.stride;
    }
    wait_for_copies();
    __syncthreads();
  }

 private:
  static __device__ Patch numbered(int columns) {
    const auto in_row = static_cast<unsigned>(ceil_div(columns, kColumns));
    return {static_cast<int>(blockIdx.x / in_row), static_cast<int>(blockIdx.x % in_row), 0, 0, {}};
  }

  static __device__ int above(const ExpertStart& start) {
    return kFolds == 1 ? start.blocks : start.tiles.pairs + start.tiles.singles;
  }
};

}  // namespace moefuse::cuda
