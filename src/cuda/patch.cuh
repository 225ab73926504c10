// The values that one thread block of a stand-alone quantizer takes, and their way to shared
// memory.
#pragma once

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/schedule.hpp"
#include "cuda/shared_memory.cuh"
#include "cuda/strip.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_plan.cuh"

namespace moefuse::cuda {

constexpr int kPatchThreads = kSlabStrips * kWarpSize;

// Enough thread blocks on an SM that some are always loading. Ampere needs the registers to convert
// to E4M3 in software.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
template <class T>
constexpr int kResidentPatches = sizeof(T) == 4 ? 1 : 2;
#else
template <class T>
constexpr int kResidentPatches = sizeof(T) == 4 ? 2 : 4;
#endif

template <class T>
constexpr std::size_t kStagedBytes = kSlabStrips * sizeof(StripOf<sizeof(T)>);

template <class T>
__device__ StripOf<sizeof(T)>* staged_strips() {
  extern __shared__ Vector dynamic_shared[];
  return reinterpret_cast<StripOf<sizeof(T)>*>(dynamic_shared);
}

// Of the values of all threads, which are not negative and so compare as integers. Each call in a
// kernel needs a slot of its own.
template <int kSlot = 0>
__device__ float largest_in_thread_block(float value) {
  __shared__ std::uint32_t of_warp[kSlabStrips];
  of_warp[warp_index()] = __reduce_max_sync(kAllLanes, __float_as_uint(value));
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kAllLanes, of_warp[lane_index() % kSlabStrips]));
}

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
  static __device__ Patch of_batch(const Plan& plan, const Matrix& x, uint3 block = blockIdx) {
    Patch patch = numbered(block.x, x.columns);
    patch.expert = WarpPlan{plan}.find_expert(
        [&](const ExpertStart& start) { return above(start) <= patch.down; });
    const ExpertStart& start = plan.starts[patch.expert];
    const int end_row = patch.expert < plan.experts ? plan.first_row(patch.expert + 1) : x.rows;
    patch.first_row = (patch.down - above(start)) * kRows;
    patch.group = x.row_slice(start.rows, end_row - start.rows, sizeof(T));
    return patch;
  }

  template <class T>
  static __device__ Patch of_stack(const ExpertMatrices& stack, uint3 block = blockIdx) {
    Patch patch = numbered(block.x, stack.stored.columns);
    patch.expert = static_cast<int>(block.y);
    patch.first_row = patch.down * kRows;
    patch.group = stack.stored_by<T>(patch.expert);
    return patch;
  }

  [[nodiscard]] __device__ int first_column() const { return across * kColumns; }

  // As a square of eight strips, in which the folds lie side by side. Zeros stand in for whatever
  // lies past the group's edges or its first `rows`. Copies of kWholeVectors take fewer
  // instructions.
  template <class T, bool kGathered, bool kWholeVectors = false>
  __device__ __forceinline__ void stage(StripOf<sizeof(T)>* strips, int rows) const {
    start_staging<T, kGathered, kWholeVectors>(strips, rows);
    finish_staging();
  }

  template <class T, bool kGathered, bool kWholeVectors>
  __device__ __forceinline__ void start_staging(StripOf<sizeof(T)>* strips, int rows) const {
    constexpr int kLineVectors = StripOf<sizeof(T)>::kLineVectors;
    constexpr int kLinesPerPass = kWarpSize / kLineVectors;
    constexpr int kValues = kVectorBytes / sizeof(T);

    const int line = lane_index() / kLineVectors;
    const int vector = lane_index() % kLineVectors;
    const int fold = vector * kValues / kColumns;
    const int row = first_row + fold * kBlockSize + warp_index() * kStripLines + line;
    const int column = first_column() + vector * kValues % kColumns;
    const int bytes = larger(0, smaller(kValues, group.columns - column)) * int{sizeof(T)};
    const T* first = group.at<T>(kGathered ? 0 : row, column);
#pragma unroll
    for (int below = 0; below < kStripLines; below += kLinesPerPass) {
      Vector* target = &strips[warp_index()].vectors[line + below][vector];
      const int in_data =
          // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): a gathered matrix has tokens
          kGathered ? load_read_only_if<int>(row + below < rows, group.tokens + row + below)
                    : below;
      const T* source = rows_below<T>(first, in_data, group);
      if constexpr (kWholeVectors) {
        start_copy_or_clear(target, source, below < (bytes > 0 ? rows - row : 0));
      } else {
        start_copy(target, source, row + below < rows ? bytes : 0);
      }
    }
  }

  static __device__ __forceinline__ void finish_staging() {
    wait_for_copies();
    __syncthreads();
  }

 private:
  static __device__ Patch numbered(unsigned number, int columns) {
    const auto in_row = static_cast<unsigned>(ceil_div(columns, kColumns));
    return {static_cast<int>(number / in_row), static_cast<int>(number % in_row), 0, 0, {}};
  }

  static __device__ int above(const ExpertStart& start) {
    return kFolds == 1 ? start.blocks : start.tiles.pairs + start.tiles.singles;
  }
};

}  // namespace moefuse::cuda
