// A thread's share of a patch's lines, as BlockLines deals them out, in MXFP8 or NVFP4. A chunk
// there is a run here.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/block_lines.cuh"
#include "cuda/magnitudes.cuh"
#include "cuda/microcodes.cuh"
#include "cuda/vector.cuh"
#include "layers/microscaling_jobs.hpp"
#include "numerics/microscale.hpp"
#include "numerics/microscaled_layout.hpp"
#include "numerics/philox.hpp"

namespace moefuse::cuda {

// How lines and runs are dealt out, which is the same for every type.
using LinesShape = BlockLines<BFloat16>;
static_assert(LinesShape::kChunkValues == kRunValues);

// Where a warp's 16 lines begin in an expert's matrix.
struct LinesPlace {
  int line;
  int depth;

  [[nodiscard]] __device__ LinesPlace of_run(int i, int chunk) const {
    return {line + LinesShape::line(i), depth + LinesShape::depth(chunk)};
  }

  // Calls body(i, chunk, its place) for this thread's runs that the matrix has.
  template <class Body>
  __device__ __forceinline__ void for_each_run(const MicroscaledMatrix& matrix, Body body) const {
    LinesShape::for_each_chunk([&](int i, int chunk) {
      const LinesPlace run = of_run(i, chunk);
      if (run.line < matrix.lines && run.depth < matrix.depth) body(i, chunk, run);
    });
  }
};

template <class Format>
struct alignas(2 * sizeof(Codes<Format>)) RunCodes {
  Codes<Format> first;
  Codes<Format> second;

  template <class T>
  [[nodiscard]] __device__ __forceinline__ VectorPair expand(std::uint8_t scale) const {
    return {first.template expand<T>(scale), second.template expand<T>(scale)};
  }
};

// In shared memory: how one copy of a patch is scaled and rounded. Half of a thread block fills it,
// while the patch loads.
template <class Format>
struct CopyRule;

template <>
struct CopyRule<Mxfp8> {
  __device__ void fill(const Microscaling& /*job*/, const MicroscaledCopy& /*copy*/, int /*expert*/,
                       int /*thread*/) {}
  static __device__ std::uint32_t scales(float4 amax) {
    return bit_cast<std::uint32_t>(uchar4{Mxfp8::scale(amax.x), Mxfp8::scale(amax.y),
                                          Mxfp8::scale(amax.z), Mxfp8::scale(amax.w)});
  }
  static __device__ float multiplier(std::uint8_t scale) { return Mxfp8::multiplier(scale); }
};

template <>
struct CopyRule<Nvfp4> {
  RunRandomness randomness;
  Nvfp4 format;
  float multipliers[128];  // of every scale, as each takes a division

  __device__ void fill(const Microscaling& job, const MicroscaledCopy& copy, int expert,
                       int thread) {
    const std::uint64_t key = copy.random_stream != 0 ? *job.random_key : 0;
    const Nvfp4 own(copy.stored.amax[expert]);
    multipliers[thread] = own.multiplier(thread);
    if (thread != 0) return;
    randomness = RunRandomness(key, copy.random_stream, expert);
    format = own;
  }

  [[nodiscard]] __device__ std::uint32_t scales(float4 amax) const {
    return pack_fp8({format.unrounded_scale(amax.x), format.unrounded_scale(amax.y),
                     format.unrounded_scale(amax.z), format.unrounded_scale(amax.w)});
  }
  [[nodiscard]] __device__ float multiplier(std::uint8_t scale) const { return multipliers[scale]; }
};

// Lines of type T with their scales. A run is rounded when it is asked for, in the form asked for.
template <class Format, class T>
class ScaledLines {
  static constexpr bool kIsNvfp4 = std::is_same_v<Format, Nvfp4>;

 public:
  __device__ __forceinline__ ScaledLines(const BlockLines<T>& lines, const MicroscaledCopy& copy,
                                         const CopyRule<Format>& rule, LinesPlace place)
      : lines_(lines), copy_(copy), rule_(rule), place_(place) {
    float amax[LinesShape::kLines][LinesShape::kChunks];
    LinesShape::for_each_chunk([&](int i, int chunk) {
      const float own = lines.template chunk_amax<Format::kAmaxKeepsNan>(i, chunk);
      amax[i][chunk] = kIsNvfp4 ? own : with_lane(own, 1);
    });
    if (kIsNvfp4 && copy.square) {
#pragma unroll
      for (int chunk = 0; chunk < LinesShape::kChunks; ++chunk) {
        const float of_two =
            larger_magnitude<Format::kAmaxKeepsNan>(amax[0][chunk], amax[1][chunk]);
        amax[0][chunk] = amax[1][chunk] = with_lane(with_lane(with_lane(of_two, 4), 8), 16);
      }
    }
    scales_ = rule.scales({amax[0][0], amax[0][1], amax[1][0], amax[1][1]});
  }

  [[nodiscard]] __device__ __forceinline__ RunCodes<Format> codes(int i, int chunk) const {
    return rounded<RunCodes<Format>>(i, chunk, [&](const SignedPair* values, const auto& rounding) {
      return Codes<Format>::of(values, rule_.multiplier(scale(i, chunk)), rounding);
    });
  }

  template <class Out>
  [[nodiscard]] __device__ __forceinline__ VectorPair expanded(int i, int chunk) const {
    if constexpr (kIsNvfp4) {
      return rounded<VectorPair>(i, chunk, [&](const SignedPair* values, const auto& rounding) {
        return Codes<Nvfp4>::expansion_of<Out>(values, scale(i, chunk),
                                               rule_.multiplier(scale(i, chunk)), rounding);
      });
    } else {
      return codes(i, chunk).template expand<Out>(scale(i, chunk));
    }
  }

  // Unless the matrix is `across`. Both this and the next write the padding of the scales too.
  __device__ __forceinline__ void store(const MicroscaledMatrix& matrix) const {
    const LinesPlace first = place_.of_run(0, 0);
    auto* target =
        reinterpret_cast<RunCodes<Format>*>(in_global(matrix.value_at(first.line, first.depth)));
    const auto to_next_line =
        static_cast<unsigned>(matrix.stride / sizeof(*target)) * (kStripLines / LinesShape::kLines);
    place_.for_each_run(matrix, [&](int i, int chunk, LinesPlace /*run*/) {
      target[i * to_next_line + chunk * LinesShape::kLineLanes] = codes(i, chunk);
    });

    // L2 is slow to take single bytes. So the four lanes of a line trade theirs, and each stores
    // those of four consecutive runs. A run past the end has scale 0, as padding should.
    const int lane = lane_index() % LinesShape::kLineLanes;
    std::uint32_t word = scales_;
    word = permute(word, __shfl_xor_sync(kAllLanes, word, 1), lane % 2 == 0 ? 0x6240 : 0x3715);
    word = permute(word, __shfl_xor_sync(kAllLanes, word, 2), lane / 2 == 0 ? 0x5410 : 0x3276);
    const int line = place_.line + LinesShape::line(lane / LinesShape::kChunks);
    const int depth =
        place_.depth + lane % LinesShape::kChunks * LinesShape::kLineLanes * kRunValues;
    if (kIsNvfp4 && depth >= matrix.depth) return;  // an atom that the matrix does not have
    if (line >= matrix.lines) word = 0;
    using Four = std::conditional_t<kIsNvfp4, std::uint32_t, std::uint16_t>;
    *reinterpret_cast<Four*>(in_global(&matrix.scale_at(line, depth))) =
        kIsNvfp4 ? word : permute(word, 0, 0x20);
  }

  __device__ __forceinline__ void store_scales_across(const MicroscaledMatrix& matrix) const {
    LinesShape::for_each_chunk([&](int i, int chunk) {
      const LinesPlace run = place_.of_run(i, chunk);
      if (lane_index() % 2 == 0) matrix.scale_at(run.line, run.depth) = scale(i, chunk);
    });
  }

 private:
  [[nodiscard]] __device__ std::uint8_t scale(int i, int chunk) const {
    return scales_ >> 8 * (i * LinesShape::kChunks + chunk);
  }

  static __device__ __forceinline__ float with_lane(float amax, int distance) {
    return larger_magnitude<Format::kAmaxKeepsNan>(amax,
                                                   __shfl_xor_sync(kAllLanes, amax, distance));
  }

  // What eight(values, rounding) makes of each half of a run.
  template <class Halves, class Eight>
  [[nodiscard]] __device__ __forceinline__ Halves rounded(int i, int chunk, Eight eight) const {
    constexpr int kHalfPairs = kVectorElements / 2;
    SignedPair run[2 * kHalfPairs];
#pragma unroll
    for (int pair = 0; pair < 2 * kHalfPairs; ++pair) {
      run[pair] = {lines_.pair(i, chunk, pair), lines_.signs(i, chunk, pair)};
    }
    if constexpr (kIsNvfp4) {
      if (copy_.random_stream != 0) {
        const LinesPlace at = place_.of_run(i, chunk);
        const Philox bits = rule_.randomness.of_run(at.line, at.depth);
        return {eight(run, Stochastic{{bits.words[0], bits.words[1]}}),
                eight(run + kHalfPairs, Stochastic{{bits.words[2], bits.words[3]}})};
      }
    }
    return {eight(run, Nearest{}), eight(run + kHalfPairs, Nearest{})};
  }

  const BlockLines<T>& lines_;
  const MicroscaledCopy& copy_;
  const CopyRule<Format>& rule_;
  LinesPlace place_;
  std::uint32_t scales_;  // a byte for each run
};

}  // namespace moefuse::cuda
