// Epilogues that have TMA put a product in memory. store_epilogues.cuh has their contract.
//
// A finisher's own loads and stores would take some 600 cycles of each tile from the MMAs. Each
// line is a copy of its own, so that no tensor map has to know the counts, or where a discrete
// gradient lies.
#pragma once

#include <cstdint>
#include <utility>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/activation_epilogues.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {

// The live lines of kStrips consecutive strips, given the first of them and of their buffers. One
// thread stores them, and must then wait_until_stores_have_read().
template <int kStrips>
struct BulkLines {
  const Strip& strip;
  const StripBuffer& buffers;

  // `count` columns from `first` on, to `column` of the matrix.
  __device__ __forceinline__ void store(int first, int count, const Matrix& matrix,
                                        int column) const {
    const int begin = larger(strip.line_begin, 0);
    const int end = smaller(strip.line_end, kLines);
    const SharedAddress source = address_of(&buffers) + first * kValueBytes;
    auto* target = reinterpret_cast<char*>(matrix.at<std::uint16_t>(strip.origin + begin, column));
    const auto store_next = [&](unsigned offset) {
      start_store_once(target, source + offset, count * kValueBytes);
      target += matrix.stride * kValueBytes;
    };
    if (end - begin == kLines) {
#pragma unroll 1
      for (unsigned above = 0; above < offset_of(kLines); above += offset_of(kStripLines)) {
#pragma unroll
        for (int line = 0; line < kStripLines; ++line) store_next(above + offset_of(line));
      }
    } else {
#pragma unroll 1
      for (int line = begin; line < end; ++line) store_next(offset_of(line));
    }
  }

 private:
  static constexpr int kLines = kStrips * kStripLines;
  static constexpr int kValueBytes = sizeof(std::uint16_t);

  static __device__ unsigned offset_of(unsigned line) {
    return line / kStripLines * sizeof(StripBuffer) +
           line % kStripLines * sizeof(StripBuffer::vectors[0]);
  }
};

// With an expert stride of 0, all experts share one output.
struct BulkStoreEpilogue {
  // A store queues behind the operands' loads, so a finisher waits once for a warpgroup's strips.
  struct Strips : RoundedStrips {
    static constexpr int kTogether = kBoxSize / kStripLines;
  };
  static constexpr int kCostInDepth = kAlwaysHidden;

  ExpertMatrices out;

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    fence_before_async_accesses();
    if (elect_one()) {
      const Matrix matrix = out.stored_by<std::uint16_t>(strip.expert);
      const int column = strip.slab * kSlabColumns;
      BulkLines<Strips::kTogether>{strip, product}.store(
          0, smaller(kSlabColumns, matrix.columns - column), matrix, column);
      wait_until_stores_have_read();
    }
    __syncwarp();
  }
};

// As ActivationEpilogue, but in a deep product TMA stores z while the finisher makes h.
template <class Activation>
class BulkActivationEpilogue {
 public:
  using Strips = RoundedStrips;
  static constexpr int kCostInDepth = 1408;

  BulkActivationEpilogue(const ActivationEpilogue<Activation>& dense, int depth) : dense_(dense) {
    constexpr int kCostWithTma = 2048;  // it spares the MMAs, but a strip takes a third longer
    if (depth >= kCostWithTma) z_ = std::exchange(dense_.z, {});
  }

  __device__ void prefetch(const Strip& /*strip*/) const {}

  __device__ __forceinline__ void finish(const Strip& strip, const StripBuffer& product) const {
    const float scales = dense_.scales_of(strip);
    if (z_) {
      fence_before_async_accesses();
      if (elect_one()) store_z(strip, product);
      __syncwarp();
    }
    dense_.finish(strip, product, scales);
    wait_until_stores_have_read();
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void store_z(const Strip& strip, const StripBuffer& product) const {
#pragma unroll
    for (int in_slab = 0; in_slab < kSlabBoxes; ++in_slab) {
      const int box = strip.slab * kSlabBoxes + in_slab;
      if (const int count = dense_.boxes.live_columns(box); count > 0) {
        BulkLines<1>{strip, product}.store(in_slab * kBoxSize, count, z_,
                                           dense_.boxes.first_column(box));
      }
    }
  }

  ActivationEpilogue<Activation> dense_;
  Matrix z_;  // absent if dense_ has it
};

}  // namespace moefuse::cuda::sm90
