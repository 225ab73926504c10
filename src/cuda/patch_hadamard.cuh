// The Hadamard transform of a warp's 16 columns of a staged patch. A strip of them is one run each.
// For 16-bit values it is a product on the tensor cores, in a fifth of the butterflies'
// instructions.
#pragma once

#include <cstdint>

#include "cuda/block_lines.cuh"
#include "cuda/mma_sync.cuh"
#include "cuda/strip.cuh"
#include "cuda/vector.cuh"
#include "numerics/hadamard.hpp"

namespace moefuse::cuda {

template <class T>
class PatchHadamard {
  using Staged = StripOf<sizeof(T)>;

 public:
  // Of this lane's results, NaNs apart.
  static __device__ __forceinline__ float largest_magnitude(Staged* strips) {
    float largest = 0.0F;
    if constexpr (sizeof(T) == 2) {
      multiply(strips, [&](std::uint32_t* /*place*/, float low, float high) {
        largest = fmaxf(largest, fmaxf(fabsf(low), fabsf(high)));
      });
      return static_cast<float>(BFloat16(largest));
    } else {
      const BlockLines<BFloat16> lines = columns(strips);
      return fmaxf(lines.amax(0), lines.amax(1));
    }
  }

  // The whole thread block calls this, and the patch is not the same afterwards.
  static __device__ __forceinline__ BlockLines<BFloat16> columns(Staged* strips) {
    if constexpr (sizeof(T) == 2) {
      __syncthreads();
      multiply(strips, [](std::uint32_t* place, float low, float high) {
        *place = pack_pair<BFloat16>(low, high);
      });
      __syncwarp();
      return BlockLines<BFloat16>::columns_of(strips, warp_index());
    } else {
      const auto lines = BlockLines<T>::columns_of(strips, warp_index());
      return BlockLines<BFloat16>::rounded([&](int i, int chunk, Run& run) {
#pragma unroll
        for (int first = 0; first < kRunValues; first += 2) {
          const float2 pair = lines.pair(i, chunk, first / 2);
          run[first] = pair.x;
          run[first + 1] = pair.y;
        }
        Hadamard::apply(run);
      });
    }
  }

 private:
  // Calls take(where they belong in the patch, two results side by side).
  template <class Take>
  static __device__ __forceinline__ void multiply(Staged* strips, Take take) {
    const int lane = lane_index();
    std::uint32_t matrix[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int output = lane / 4 + word % 2 * 8;
      const int input = lane % 4 * 2 + word / 2 * 8;
      matrix[word] =
          pack_pair<T>(Hadamard::entry(input, output), Hadamard::entry(input + 1, output));
    }
    const int first_vector = 2 * warp_index();
    std::uint32_t values[kSlabStrips][4];
#pragma unroll
    for (int strip = 0; strip < kSlabStrips; ++strip) {
      load_transposed_fragments(
          &strips[strip].vectors[lane % kStripLines][first_vector + lane / kStripLines],
          values[strip]);
    }
    __syncwarp();
#pragma unroll
    for (int piece = 0; piece < 2 * kSlabStrips; ++piece) {
      float sums[4] = {};
      mma_sync<T>(sums, matrix, &values[piece / 2][piece % 2 * 2]);
      const auto place = [&](int row) {
        Vector* vector = &strips[piece / 2].vectors[row][first_vector + piece % 2];
        return reinterpret_cast<std::uint32_t*>(vector) + lane % 4;
      };
      take(place(lane / 4), sums[0], sums[1]);
      take(place(lane / 4 + 8), sums[2], sums[3]);
    }
  }
};

}  // namespace moefuse::cuda
