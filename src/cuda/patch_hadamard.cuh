// The Hadamard transform of a warp's 16 columns of a staged patch. A strip of them is one run each.
// For 16-bit values it is a product on the tensor cores, in a fifth of the butterflies'
// instructions.
#pragma once

#include <cstdint>

#include "cuda/block_lines.cuh"
#include "cuda/mma_sync.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/strip.cuh"
#include "cuda/vector.cuh"
#include "numerics/hadamard.hpp"

namespace moefuse::cuda {

// The transform as an MMA's left operand: which halves of each lane's four words are negative.
struct HadamardSigns {
  alignas(kVectorBytes) std::uint32_t words[kWarpSize][4] = {};

  constexpr HadamardSigns() {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int value = 0; value < 8; ++value) {
        const int output = lane / 4 + value / 2 % 2 * 8;
        const int input = lane % 4 * 2 + value / 4 * 8 + value % 2;
        if (Hadamard::entry(input, output) < 0) words[lane][value / 2] |= 0x8000U << value % 2 * 16;
      }
    }
  }
};

static __device__ constexpr HadamardSigns kHadamardSigns;

template <class T>
class PatchHadamard {
  using Staged = StripOf<sizeof(T)>;

 public:
  // Of this lane's results, NaNs apart.
  static __device__ __forceinline__ float largest_magnitude(Staged* strips) {
    float largest = 0.0F;
    if constexpr (sizeof(T) == 2) {
      multiply(strips, [&](int /*strip*/, const Floats& sums) {
#pragma unroll
        for (const float sum : sums.values) largest = fmaxf(largest, fabsf(sum));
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
      multiply(strips,
               [&](int strip, const Floats& sums) { write(strips[strip], pack<BFloat16>(sums)); });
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
  // This lane's row of the four fragments that are the warp's part of a strip.
  static __device__ Vector* fragment_row(Staged& strip) {
    return &strip
                .vectors[lane_index() % kStripLines][2 * warp_index() + lane_index() / kStripLines];
  }

  static __device__ __forceinline__ void write(Staged& strip, Vector fragments) {
    const std::uint32_t words[4] = {fragments.x, fragments.y, fragments.z, fragments.w};
#if __CUDA_ARCH__ >= 900
    store_fragments(fragment_row(strip), words);
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vector* row = &strip.vectors[lane_index() / 4 + i % 2 * 8][2 * warp_index() + i / 2];
      reinterpret_cast<std::uint32_t*>(row)[lane_index() % 4] = words[i];
    }
#endif
  }

  // Calls take(strip, this lane's part of its four fragments of results).
  template <class Take>
  static __device__ __forceinline__ void multiply(Staged* strips, Take take) {
    const Vector signs = __ldg(reinterpret_cast<const Vector*>(kHadamardSigns.words[lane_index()]));
    const std::uint32_t size = pack_pair<T>(Hadamard::entry(0, 0), Hadamard::entry(0, 0));
    const std::uint32_t matrix[4] = {signs.x | size, signs.y | size, signs.z | size,
                                     signs.w | size};
    std::uint32_t values[kSlabStrips][4];
#pragma unroll
    for (int strip = 0; strip < kSlabStrips; ++strip) {
      load_transposed_fragments(fragment_row(strips[strip]), values[strip]);
    }
    __syncwarp();
#pragma unroll
    for (int strip = 0; strip < kSlabStrips; ++strip) {
      Floats sums{};
      mma_sync<T>(sums.values, matrix, values[strip]);
      mma_sync<T>(sums.values + 4, matrix, values[strip] + 2);
      take(strip, sums);
    }
  }
};

}  // namespace moefuse::cuda
