// A warp's square of sums, and the instructions that add to them.
#pragma once

#include <cstdint>

#include "cuda/mma_sync.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm80/box.hpp"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

// One slice of the depth of kOutputs outputs of a box.
template <int kOutputs>
struct Fragments {
  static constexpr int kCount = kOutputs / kFragmentSize;

  std::uint32_t words[kCount][4];

  template <Side kSide, Contiguous kContiguous, int kDepth = kStepDepth>
  __device__ __forceinline__ void load(const Vector* box, int first_output, int slice) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Vector* row = box + BoxLayout<kContiguous, kDepth>::fragment_row(
                                    kSide, first_output / kFragmentSize + i, slice, lane_index());
      kContiguous == Contiguous::kDepth ? load_fragments(row, words[i])
                                        : load_transposed_fragments(row, words[i]);
    }
  }
};

// A strip's are laid out as box_sums.cuh says.
template <int kSide>
struct WarpSums {
  using Operand = Fragments<kSide>;
  static constexpr int kStrips = kSide / kStripLines;
  static constexpr int kVectors = kSide / kVectorElements;

  float strips[kStrips][4 * kVectors];

  // Each row of MMAs runs back the way that the last one came, so that one operand is always
  // reused. `left` may have fewer lines than the square.
  template <class T, class Left>
  __device__ __forceinline__ void add_product(const Left& left, const Operand& right) {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
#pragma unroll
      for (int i = 0; i < Left::kCount; ++i) {
        const int strip = vector % 2 == 0 ? i : Left::kCount - 1 - i;
        const int first_sum = 4 * vector;
        const int first_word = vector % 2 * 2;
        mma_sync<T>(&strips[strip][first_sum], left.words[strip],
                    &right.words[vector / 2][first_word]);
      }
    }
  }

  // Lane l gives the factors of lines, and of columns, l and l + 32.
  __device__ __forceinline__ void scale(float2 of_lines, float2 of_columns) {
    const auto from = [](float2 kept, int first, int in_lanes) {
      return __shfl_sync(kAllLanes, first < kWarpSize ? kept.x : kept.y, first + in_lanes);
    };
    float lines[2 * kStrips];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) lines[i] = from(of_lines, 8 * i, lane_index() / 4);
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const float column = from(of_columns, i / 2 * 8 + i % 2, lane_index() % 4 * 2);
#pragma unroll
      for (int line = 0; line < 2 * kStrips; ++line) {
        strips[line / 2][i / 2 * 4 + line % 2 * 2 + i % 2] *= lines[line] * column;
      }
    }
  }
};

}  // namespace moefuse::cuda::sm80
