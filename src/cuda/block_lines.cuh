// Quantizes 128 x 128 values that lie in shared memory as eight strips. Eight warps take 16 lines
// each, be they rows or columns. The stand-alone quantizers and the epilogues share this.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/blocks.hpp"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

namespace moefuse::cuda {

// One thread's share of a warp's lines: two chunks of 16 values in each of two lines. Four adjacent
// lanes hold a line between them, and a chunk becomes one vector of E4M3.
template <class T>
class BlockLines {
 public:
  using Staged = StripOf<sizeof(T)>;
  static constexpr int kLines = 2;
  static constexpr int kChunks = 2;
  static constexpr int kChunkValues = kVectorBytes;
  static constexpr int kLineLanes = 4;

  // Among the warp's 16.
  static __device__ int line(int i) { return lane_index() / kLineLanes + 8 * i; }
  static __device__ int depth(int chunk) {
    return (lane_index() % kLineLanes + kLineLanes * chunk) * kChunkValues;
  }

  static __device__ __forceinline__ BlockLines rows_of(const Staged& strip) {
    BlockLines lines;
    for_each_chunk([&](int i, int chunk) {
      const Vector* source = &strip.vectors[line(i)][depth(chunk) / kChunkValues * sizeof(T)];
      lines.chunks_[i][chunk] = *reinterpret_cast<const Chunk*>(source);
    });
    return lines;
  }

  // Columns 16 warp to 16 warp + 15. A chunk is then a column of one strip.
  static __device__ __forceinline__ BlockLines columns_of(const Staged* strips, int warp) {
    BlockLines lines;
    for_each_chunk([&](int i, int chunk) {
      if constexpr (sizeof(T) == 2) {
        // A fragment is rows 2w and 2w + 1 of four strips, which gives each lane its word w.
        const int lane = lane_index();
        const Staged& strip = strips[lane % 8 / 2 + kLineLanes * chunk];
        const int row = lane / 8 * 2 + lane % 2;
        std::uint32_t* words = lines.chunks_[i][chunk].words;
        load_transposed_fragments(&strip.vectors[row][2 * warp + i], words);
        load_transposed_fragments(&strip.vectors[row + 8][2 * warp + i], words + 4);
      } else {
        const Staged& strip = strips[depth(chunk) / kStripLines];
        T values[kChunkValues];
#pragma unroll
        for (int row = 0; row < kChunkValues; ++row) {
          values[row] =
              reinterpret_cast<const T*>(strip.vectors[row])[warp * kStripLines + line(i)];
        }
        lines.chunks_[i][chunk] = bit_cast<Chunk>(values);
      }
    });
    return lines;
  }

  // The largest magnitude in all of line i, NaNs apart.
  [[nodiscard]] __device__ __forceinline__ float amax(int i) const {
    std::uint32_t largest[kChunks] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (const std::uint32_t word : chunks_[i][chunk].words) {
        largest[chunk] = larger_magnitudes(largest[chunk], word);
      }
    }
    std::uint32_t word = larger_magnitudes(largest[0], largest[1]);
    word = larger_magnitudes(word, __shfl_xor_sync(kAllLanes, word, 1));
    word = larger_magnitudes(word, __shfl_xor_sync(kAllLanes, word, 2));
    if constexpr (sizeof(T) == 2) {
      const float2 pair = unpack_pair<T>(word);
      return fmaxf(fabsf(pair.x), fabsf(pair.y));
    } else {
      return __uint_as_float(word);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Vector cast(int i, int chunk, float multiplier) const {
    const Chunk& source = chunks_[i][chunk];
    if constexpr (std::is_same_v<T, Float8>) {
      return bit_cast<Vector>(source);
    } else {
      const auto four = [&](int first) {
        const float2 low = source.pair(first);
        const float2 high = source.pair(first + 1);
        return pack_fp8(
            {low.x * multiplier, low.y * multiplier, high.x * multiplier, high.y * multiplier});
      };
      return {four(0), four(2), four(4), four(6)};
    }
  }

  // As lines 16 warp to 16 warp + 15 of `block`.
  __device__ __forceinline__ void store(Block& block, int warp, bool power_of_two) const {
    // Both before either is used, so that the latencies of their shuffles overlap.
    const float largest[kLines] = {amax(0), amax(1)};
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const int in_block = warp * kStripLines + line(i);
      const BlockScale scale = BlockScale::of<T>(largest[i], power_of_two);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        *reinterpret_cast<Vector*>(&block.values[Block::value_index(in_block, depth(chunk))]) =
            cast(i, chunk, scale.multiplier);
      }
      if (lane_index() % kLineLanes == 0) block.scales[Block::scale_index(in_block)] = scale.stored;
    }
  }

 private:
  struct alignas(kVectorBytes) Chunk {
    std::uint32_t words[kChunkValues * sizeof(T) / 4];

    [[nodiscard]] __device__ float2 pair(int index) const {
      if constexpr (sizeof(T) == 2) {
        return unpack_pair<T>(words[index]);
      } else {
        const int first = 2 * index;
        return {__uint_as_float(words[first]), __uint_as_float(words[first + 1])};
      }
    }
  };

  template <class Body>
  static __device__ __forceinline__ void for_each_chunk(Body body) {
#pragma unroll
    for (int i = 0; i < kLines * kChunks; ++i) body(i / kChunks, i % kChunks);
  }

  // Value by value. A NaN loses to a number, and the signs of 16-bit results mean nothing.
  static __device__ std::uint32_t larger_magnitudes(std::uint32_t a, std::uint32_t b) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (std::is_same_v<T, Float16>) {
      asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      a = __float_as_uint(fmaxf(__uint_as_float(a), fabsf(__uint_as_float(b))));
    }
    return a;
  }

  Chunk chunks_[kLines][kChunks];
};

}  // namespace moefuse::cuda
