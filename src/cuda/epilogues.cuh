// What becomes of a product. For each strip, one warp calls prefetch() and later finish().
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/glu.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "layers/backend.hpp"

namespace moefuse::cuda {

// Stores the product as it is. With an expert stride of 0, all experts share one output.
struct StoreEpilogue {
  using Walk = StripWalk<kStripVectors>;

  ExpertMatrices out;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    const int column = strip.slab * kSlabColumns + Walk::vector() * kVectorElements;
    const Walk target(strip, out.stored_by<std::uint16_t>(strip.expert), column,
                      column < out.stored.columns);
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      target.store(pass, Walk::read(product, pass, Walk::vector()));
    }
  }
};

// The product is z, its columns arranged by `boxes`. Stores h = probs * f(z), and z if present.
template <class Glu>
struct GluEpilogue {
  using Walk = StripWalk<kStripVectors / 2>;

  Glu glu;
  ColumnBoxes boxes;
  RowScalars probs;
  Matrix z;
  Matrix h;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    const float scales = strip.scale_of(Walk::kept_line(), probs);
    const int in_slab = Walk::vector() * kVectorElements;
    const int column = boxes.first_activation(strip.slab) + in_slab;
    const bool has_column = in_slab < boxes.activations(strip.slab);
    const Walk h_target(strip, h, column, has_column);
    const Walk z_target(strip, z, glu.vector_layout().gate_column(column), has_column);

    const GateLayout in_strip = boxes.layout_in_slab(glu.vector_layout());
    const int first = in_strip.gate_column(in_slab) / kVectorElements;
    const int second = first + in_strip.run / kVectorElements;
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      const VectorPair pair{Walk::read(product, pass, first), Walk::read(product, pass, second)};
      z_target.store(pass, pair.first);
      z_target.store(pass, pair.second, glu.vectors_to_second());
      h_target.store(pass, glu.forward(pair, Walk::kept_value(scales, pass)));
    }
  }
};

// The product is dh before scaling by probs, which keeps dprobs right where a prob is 0. Each slab
// leaves its share of dprobs in its own row of `dprobs_parts`, [slabs, rows].
template <class Glu>
struct GluBackwardEpilogue {
  using Walk = StripWalk<kStripVectors>;

  Glu glu;
  RowScalars probs;
  Matrix z;
  ActivationGradients out;

  __device__ __forceinline__ void prefetch(const Strip& strip) const {
    const Walk saved = walk_pairs(strip, z);
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      saved.prefetch(pass);
      saved.prefetch(pass, glu.vectors_to_second());
    }
  }

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    // Loads of z run a round ahead of their use. Unrolling the rounds too would spill registers.
    constexpr int kRoundPasses = 2;
    Walk saved = walk_pairs(strip, z);
    const auto load_z = [&](int pass) {
      return VectorPair{saved.load(pass), saved.load(pass, glu.vectors_to_second())};
    };
    VectorPair pairs[kRoundPasses];
#pragma unroll
    for (int i = 0; i < kRoundPasses; ++i) pairs[i] = load_z(i);

    const float scales = strip.scale_of(Walk::kept_line(), probs);
    Walk dz_target = walk_pairs(strip, out.dz);
    Walk h_target(strip, out.h, column(strip), has_column(strip));
    float dprob = 0.0F;  // of the kept line
#pragma unroll 1
    for (int first = 0; first < Walk::kPasses; first += kRoundPasses) {
      saved.skip(kRoundPasses);
#pragma unroll
      for (int i = 0; i < kRoundPasses; ++i) {
        const int pass = first + i;
        const auto result = glu.backward(pairs[i], Walk::kept_value(scales, pass),
                                         Walk::read(product, pass, Walk::vector()));
        pairs[i] = load_z(i);
        dz_target.store(i, result.dz.first);
        dz_target.store(i, result.dz.second, glu.vectors_to_second());
        h_target.store(i, result.h);
        const float sum = sum_over_lanes<kStripVectors>(has_column(strip) ? result.dscale : 0.0F);
        if (Walk::vector() == pass) dprob = sum;
      }
      dz_target.skip(kRoundPasses);
      h_target.skip(kRoundPasses);
    }

    const int line = Walk::kept_line();
    if (out.dprobs && strip.has_line(line)) {
      out.dprobs_parts[std::int64_t{strip.slab} * z.rows + strip.origin + line] = dprob;
    }
  }

 private:
  // This lane's column of h.
  static __device__ int column(const Strip& strip) {
    return strip.slab * kSlabColumns + Walk::vector() * kVectorElements;
  }
  [[nodiscard]] __device__ bool has_column(const Strip& strip) const {
    return 2 * column(strip) < z.columns;
  }

  // Through z or dz, by the first vector of each pair.
  [[nodiscard]] __device__ Walk walk_pairs(const Strip& strip, const Matrix& matrix) const {
    return {strip, matrix, glu.vector_layout().gate_column(column(strip)), has_column(strip)};
  }
};

// Zeroes `matrix` from `first_row` on. Every one of `warps` warps calls it, with its own index.
__device__ __forceinline__ void clear_rows(const Matrix& matrix, int first_row, int warp,
                                           int warps) {
  for (int row = first_row + warp; row < matrix.rows; row += warps) {
    for (int column = lane_index() * kVectorElements; column < matrix.columns;
         column += kWarpSize * kVectorElements) {
      *vector_at(matrix, row, column) = Vector{};
    }
  }
}

}  // namespace moefuse::cuda
