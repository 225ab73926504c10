// Epilogues that put a product in memory as it is.
//
// An epilogue names the Strips that it takes. For each, one warp calls prefetch() and later
// finish(). One that Hopper runs beside 16-bit MMAs has a kCostInDepth: how long two warps take to
// finish a tile, as the depth of MMAs that last as long.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/views.hpp"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/floats.hpp"
#include "numerics/microscale.hpp"

namespace moefuse::cuda {

// With an expert stride of 0, all experts share one output.
struct StoreEpilogue {
  using Strips = RoundedStrips;
  using Walk = StripWalk<kStripVectors>;

  ExpertMatrices out;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    const int column = strip.slab * kSlabColumns + Walk::vector() * kVectorElements;
    const Walk target(strip, out.stored_by<std::uint16_t>(strip.expert), column,
                      column < out.stored.columns);
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      target.store_for_next_kernel(pass, Walk::read(product, pass, Walk::vector()));
    }
  }
};

// The same for the transpose of a weight gradient: a slab's columns are rows of the output. Eight
// lanes store 128 bytes of one, since shorter pieces would take time from the loader's gather.
struct TransposingStoreEpilogue {
  using Strips = TransposedStrips;
  static constexpr int kCostInDepth = kAlwaysHidden;

  ExpertMatrices out;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  // These are the first of the four strips, and of their buffers.
  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    constexpr int kRowLanes = Strips::kTogether * kStripLines / kVectorElements;
    constexpr int kPassRows = kWarpSize / kRowLanes;
    constexpr int kRoundPasses = 8;
    const int vector = lane_index() % kRowLanes;
    const int in_pass = lane_index() / kRowLanes;
    const StripBuffer& buffer = (&product)[vector / 2];

    const Matrix matrix = out.stored_by<std::uint16_t>(strip.expert);
    const int row = strip.slab * kSlabColumns + in_pass;
    const int column = strip.origin + vector * kVectorElements;
    const int rows = column < matrix.columns ? matrix.rows - row : 0;
    const std::uint64_t pass_bytes = matrix.stride * (kPassRows * sizeof(std::uint16_t));
    Vector* target = vector_at(matrix, row, column);
#pragma unroll
    for (int above = 0; above < kSlabColumns; above += kRoundPasses * kPassRows) {
      Vector values[kRoundPasses];
#pragma unroll
      for (int pass = 0; pass < kRoundPasses; ++pass) {
        values[pass] = (&Strips::vector_of(buffer, above + pass * kPassRows, vector % 2))[in_pass];
      }
#pragma unroll
      for (int pass = 0; pass < kRoundPasses; ++pass) {
        store_once_if(above + pass * kPassRows < rows, target, values[pass]);
        target = bytes_after(target, pass_bytes);
      }
    }
  }
};

// A weight gradient that is added to what is there, or is not of the compute type. Either way its
// sums must arrive unrounded. A lane has four columns.
struct AccumulateEpilogue {
  using Strips = Fp32Strips;
  using Walk = StripWalk<kStripVectors>;
  static constexpr int kCostInDepth = kNeverHidden;

  WeightGradient out;
  ProductScale scale{};  // applied here, where there are registers to spare

  // Prefetching the earlier values is slower, whether just in time or a tile ahead.
  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    const float factor = scale ? scale.of(strip.expert) : 1.0F;
    visit_float(out.dtype, [&](auto element) {
      if constexpr (std::is_same_v<decltype(element), float>) {
        finish_fp32(strip, product, factor);
      } else {
        finish_16_bit<decltype(element)>(strip, product, factor);
      }
    });
  }

 private:
  static constexpr int kLaneColumns = 4;

  // Calls body(pass, this lane's first element) for the passes in which it has any.
  template <class Out, class Body>
  __device__ __forceinline__ void for_each_line(const Strip& strip, Body body) const {
    const int column = strip.slab * Strips::kBoxes * kBoxSize + Walk::vector() * kLaneColumns;
    const Matrix matrix = out.matrices.stored_by<Out>(strip.expert);
    if (column >= matrix.columns) return;
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      const int line = Walk::line(pass);
      if (strip.has_line(line)) body(pass, matrix.at<Out>(strip.origin + line, column));
    }
  }

  static __device__ float4 read(const StripBuffer& product, int pass, float factor) {
    const auto sums =
        bit_cast<float4>(product.vectors[Strips::row_of(Walk::line(pass))][Walk::vector()]);
    return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }

  // L2 does the addition, so that nobody waits for a load. Each element has this one writer, which
  // keeps it deterministic. The instruction takes subnormal values for zero.
  __device__ __forceinline__ void finish_fp32(const Strip& strip, const StripBuffer& product,
                                              float factor) const {
    for_each_line<float>(strip, [&](int pass, float* target) {
      if (out.accumulate) {
        add_in_l2(target, read(product, pass, factor));
      } else {
        store_once_if(true, reinterpret_cast<Vector*>(target),
                      bit_cast<Vector>(read(product, pass, factor)));
      }
    });
  }

  // L2 would round the sums before adding them, and then again.
  template <class Out>
  __device__ __forceinline__ void finish_16_bit(const Strip& strip, const StripBuffer& product,
                                                float factor) const {
    uint2 earlier[Walk::kPasses] = {};
    if (out.accumulate) {
      for_each_line<Out>(strip, [&](int pass, const Out* target) {
        earlier[pass] = __ldcs(reinterpret_cast<const uint2*>(target));
      });
    }
    for_each_line<Out>(strip, [&](int pass, Out* target) {
      const float4 sums = read(product, pass, factor);
      const float2 low = unpack_pair<Out>(earlier[pass].x);
      const float2 high = unpack_pair<Out>(earlier[pass].y);
      store_once(reinterpret_cast<uint2*>(target),
                 uint2{pack_pair<Out>(low.x + sums.x, low.y + sums.y),
                       pack_pair<Out>(high.x + sums.z, high.y + sums.w)});
    });
  }
};

}  // namespace moefuse::cuda
