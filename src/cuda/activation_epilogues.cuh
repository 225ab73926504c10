// Epilogues that run the activation, forward and backward. store_epilogues.cuh has their contract.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "cuda/vector_activation.cuh"
#include "layers/backend.hpp"

namespace moefuse::cuda {

// How the GEMM that makes z must lay out its columns for ActivationEpilogue.
inline ColumnBoxes boxes_of_z(int columns, const ScaledActivation& activation) {
  return inputs_of(activation.function) == 2 ? ColumnBoxes(columns, activation.layout)
                                             : ColumnBoxes(columns);
}

// The product is z, its columns arranged by `boxes`. Stores h = probs * f(z), and z if present.
template <class Activation>
struct ActivationEpilogue {
  using Strips = RoundedStrips;
  using Walk = StripWalk<kStripVectors / Activation::kInputs>;
  static constexpr bool kGated = Activation::kGated;

  Activation activation;
  ColumnBoxes boxes;
  RowScalars probs;
  Matrix z;
  Matrix h;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    finish(strip, product, scales_of(strip));
  }

  // The prob of this lane's kept line.
  [[nodiscard]] __device__ float scales_of(const Strip& strip) const {
    return strip.scale_of(Walk::kept_line(), probs);
  }

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product,
                                         float scales) const {
    const Walk h_target(strip, h, column(strip), has_column(strip));
    activate(strip, product, scales,
             [&](int pass, Vector value) { h_target.store_for_next_kernel(pass, value); });
  }

  // This lane's column of h.
  [[nodiscard]] __device__ int column(const Strip& strip) const {
    return in_slab() + (kGated ? boxes.first_activation(strip.slab) : strip.slab * kSlabColumns);
  }
  [[nodiscard]] __device__ bool has_column(const Strip& strip) const {
    return kGated ? in_slab() < boxes.activations(strip.slab) : column(strip) < boxes.columns();
  }

  // Stores z, and calls take_h(pass, this lane's vector).
  template <class TakeH>
  __device__ __forceinline__ void activate(const Strip& strip, const StripBuffer& product,
                                           float scales, TakeH take_h) const {
    const Walk z_target(strip, z, activation.vector_layout().gate_column(column(strip)),
                        has_column(strip));
    const GateLayout in_strip =
        kGated ? boxes.layout_in_slab(activation.vector_layout()) : GateLayout{kSlabColumns};
    const int first = in_strip.gate_column(in_slab()) / kVectorElements;
    const int second = first + in_strip.run / kVectorElements;
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      const VectorPair pair{Walk::read(product, pass, first),
                            kGated ? Walk::read(product, pass, second) : Vector{}};
      activation.store_pair(pair, [&](Vector v, int ahead) { z_target.store(pass, v, ahead); });
      take_h(pass, activation.forward(pair, Walk::kept_value(scales, pass)));
    }
  }

  static __device__ int in_slab() { return Walk::vector() * kVectorElements; }
};

// The product is dh before scaling by probs, which keeps dprobs right where a prob is 0. Each slab
// leaves its share of dprobs in its own row of `dprobs_parts`, [slabs, rows].
//
// Loads of z run a round ahead of their use. A single round waits for memory only once, but the
// portable kernels have no registers for it.
template <class Activation, int kRounds = 4>
struct ActivationBackwardEpilogue {
  using Strips = RoundedStrips;
  using Walk = StripWalk<kStripVectors>;
  static constexpr int kCostInDepth = kNeverHidden;

  Activation activation;
  RowScalars probs;
  Matrix z;
  ActivationGradients out;

  __device__ __forceinline__ void prefetch(const Strip& strip) const {
    const Walk saved = walk_pairs(strip, z);
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      saved.prefetch(pass);
      if constexpr (Activation::kGated) saved.prefetch(pass, activation.vectors_to_second());
    }
  }

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    constexpr int kRoundPasses = Walk::kPasses / kRounds;
    const float scales = strip.scale_of(Walk::kept_line(), probs);
    Walk saved = walk_pairs(strip, z);
    const auto load_z = [&](int pass) {
      return activation.load_pair([&](int ahead) { return saved.load(pass, ahead); });
    };
    VectorPair pairs[kRoundPasses];
#pragma unroll
    for (int i = 0; i < kRoundPasses; ++i) pairs[i] = load_z(i);

    Walk dz_target = walk_pairs(strip, out.dz);
    Walk h_target(strip, out.h, column(strip), has_column(strip));
    float dprob = 0.0F;  // of the kept line
#pragma unroll 1
    for (int first = 0; first < Walk::kPasses; first += kRoundPasses) {
      saved.skip(kRoundPasses);
#pragma unroll
      for (int i = 0; i < kRoundPasses; ++i) {
        const int pass = first + i;
        const auto result = activation.backward(pairs[i], Walk::kept_value(scales, pass),
                                                Walk::read(product, pass, Walk::vector()));
        if constexpr (kRounds > 1) pairs[i] = load_z(i);
        activation.store_pair(result.dz,
                              [&](Vector v, int ahead) { dz_target.store(i, v, ahead); });
        h_target.store(i, result.h);
        keep_dprob(strip, pass, result.dscale, dprob);
      }
      dz_target.skip(kRoundPasses);
      h_target.skip(kRoundPasses);
    }
    store_dprob(strip, dprob);
  }

  // Sums the lanes' shares of a pass's lines, each into the `dprob` of the lane that keeps it.
  __device__ __forceinline__ void keep_dprob(const Strip& strip, int pass, float share,
                                             float& dprob) const {
    const float sum = sum_over_lanes<kStripVectors>(has_column(strip) ? share : 0.0F);
    if (Walk::vector() == pass) dprob = sum;
  }

  __device__ __forceinline__ void store_dprob(const Strip& strip, float dprob) const {
    const int line = Walk::kept_line();
    if (out.dprobs && strip.has_line(line)) {
      out.dprobs_parts[std::int64_t{strip.slab} * z.rows + strip.origin + line] = dprob;
    }
  }

  // This lane's column of h.
  static __device__ int column(const Strip& strip) {
    return strip.slab * kSlabColumns + Walk::vector() * kVectorElements;
  }
  [[nodiscard]] __device__ bool has_column(const Strip& strip) const {
    return Activation::kInputs * column(strip) < z.columns;
  }

  // Through z or dz, by the first vector of each pair.
  [[nodiscard]] __device__ Walk walk_pairs(const Strip& strip, const Matrix& matrix) const {
    return {strip, matrix, activation.vector_layout().gate_column(column(strip)),
            has_column(strip)};
  }
};

}  // namespace moefuse::cuda
