// Quantizes 128 x 128 values that lie in shared memory as eight strips. Eight warps take 16 lines
// each, be they rows or columns. The stand-alone quantizers and the epilogues share this.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/blocks.hpp"
#include "cuda/magnitudes.cuh"
#include "cuda/shared_memory.cuh"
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

  template <class Body>
  static __device__ __forceinline__ void for_each_chunk(Body body) {
#pragma unroll
    for (int i = 0; i < kLines * kChunks; ++i) body(i / kChunks, i % kChunks);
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
        std::uint32_t* words = lines.chunks_[i][chunk].words;
        load_transposed_fragments(fragment_row(strips, warp, i, chunk, 0), words);
        load_transposed_fragments(fragment_row(strips, warp, i, chunk, 1), words + 4);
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

  // These two are the ways back, for a 16-bit type. chunk_of(i, chunk) is a VectorPair.

  template <class ChunkOf>
  static __device__ __forceinline__ void write_rows(Staged& strip, ChunkOf chunk_of) {
    for_each_chunk([&](int i, int chunk) {
      reinterpret_cast<VectorPair*>(strip.vectors[line(i)])[depth(chunk) / kChunkValues] =
          chunk_of(i, chunk);
    });
  }

  template <class ChunkOf>
  static __device__ __forceinline__ void write_columns(Staged* strips, int warp, ChunkOf chunk_of) {
    for_each_chunk([&](int i, int chunk) {
      const VectorPair pair = chunk_of(i, chunk);
#if __CUDA_ARCH__ >= 900
      store_transposed_fragments(fragment_row(strips, warp, i, chunk, 0), pair.first);
      store_transposed_fragments(fragment_row(strips, warp, i, chunk, 1), pair.second);
#else
      const auto values = bit_cast<Chunk>(pair);
      Staged& strip = strips[depth(chunk) / kStripLines];
#pragma unroll
      for (int row = 0; row < kChunkValues; ++row) {
        reinterpret_cast<std::uint16_t*>(strip.vectors[row])[warp * kStripLines + line(i)] =
            values.words[row / 2] >> row % 2 * 16;
      }
#endif
    });
  }

  // Of a 16-bit type, from fill(i, chunk, values).
  template <class Fill>
  static __device__ __forceinline__ BlockLines rounded(Fill fill) {
    BlockLines lines;
    for_each_chunk([&](int i, int chunk) {
      float values[kChunkValues];
      fill(i, chunk, values);
#pragma unroll
      for (int first = 0; first < kChunkValues; first += 2) {
        lines.chunks_[i][chunk].words[first / 2] = pack_pair<T>(values[first], values[first + 1]);
      }
    });
    return lines;
  }

  [[nodiscard]] __device__ __forceinline__ float2 pair(int i, int chunk, int index) const {
    return chunks_[i][chunk].pair(index);
  }

  // A word with that pair's signs in bits 15 and 31.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t signs(int i, int chunk, int index) const {
    const std::uint32_t* words = chunks_[i][chunk].words + index * sizeof(T) / 2;
    return sizeof(T) == 2 ? words[0] : __byte_perm(words[0], words[1], 0x7632);
  }

  // The largest magnitude in all of line i, NaNs apart.
  [[nodiscard]] __device__ __forceinline__ float amax(int i) const {
    std::uint32_t word = larger_magnitudes<T>(largest_word(i, 0), largest_word(i, 1));
    word = larger_magnitudes<T>(word, __shfl_xor_sync(kAllLanes, word, 1));
    word = larger_magnitudes<T>(word, __shfl_xor_sync(kAllLanes, word, 2));
    return larger_in_word<T>(word);
  }

  template <bool kKeepsNan>
  [[nodiscard]] __device__ __forceinline__ float chunk_amax(int i, int chunk) const {
    return larger_in_word<T, kKeepsNan>(largest_word<kKeepsNan>(i, chunk));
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

  // A fragment is rows 2w and 2w + 1 of four strips, which gives each lane word w of a column.
  template <class Strip>
  static __device__ auto* fragment_row(Strip* strips, int warp, int i, int chunk, int half) {
    const int lane = lane_index();
    return &strips[lane % 8 / 2 + kLineLanes * chunk]
                .vectors[8 * half + lane / 8 * 2 + lane % 2][2 * warp + i];
  }

  template <bool kKeepsNan = false>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t largest_word(int i, int chunk) const {
    std::uint32_t largest = 0;
#pragma unroll
    for (const std::uint32_t word : chunks_[i][chunk].words) {
      largest = larger_magnitudes<T, kKeepsNan>(largest, word);
    }
    return largest;
  }

  Chunk chunks_[kLines][kChunks];
};

}  // namespace moefuse::cuda
