// The activation's epilogues under the FP8 recipe, whose results leave as Blocks.
//
// These take WholeTiles. An FP8 tile is done in half the time and its epilogue is twice the work,
// while promotion leaves the finishers too few registers. So each of the eight warps that made the
// tile calls finish(), with its 16 lines in `product` and two slab buffers for them all.
#pragma once

#include "core/blocks.hpp"
#include "cuda/activation_epilogues.cuh"
#include "cuda/block_lines.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "cuda/vector_activation.cuh"

namespace moefuse::cuda {

// Stores z if present, and h as rowwise blocks. With a gate, a tile makes one block of them. A
// row's scale is its own, so a warp needs only its own strips.
template <class Activation>
struct QuantizingActivationEpilogue {
  using Strips = WholeTiles;
  using Walk = ActivationEpilogue<Activation>::Walk;
  using Lines = BlockLines<typename Activation::Element>;

  ActivationEpilogue<Activation> dense;  // without its h
  Blocks h;
  bool power_of_two;

  __device__ void prefetch(const Strip& strip) const { strip.prefetch_scales(dense.probs); }

  template <class Product>
  __device__ __forceinline__ void finish(const Tile& tile, int warp, const Product& product,
                                         SlabBuffer (&buffers)[kTileSlabs]) const {
    constexpr int kBlockSlabs = Activation::kInputs;
    Strip strip(tile, warp * kStripLines, tile.first_box / kSlabBoxes);
    if (strip.live_lines == 0) return;  // a line of a rowwise block only reaches its own output
    const float scales = dense.scales_of(strip);
    StripBuffer& z_strip = buffers[0][warp];
    StripBuffer& h_strip = buffers[1][warp];
#pragma unroll 1
    for (int slab = 0; slab < kTileSlabs && strip.slab / kBlockSlabs < h.width;
         ++slab, ++strip.slab) {
      product.write_slab(slab, z_strip);
      __syncwarp();
      const int vector = slab % kBlockSlabs * (kStripVectors / kBlockSlabs) + Walk::vector();
      const bool has_column = dense.has_column(strip);
      dense.activate(strip, z_strip, scales, [&](int pass, Vector value) {
        h_strip.vectors[Walk::line(pass)][vector] = has_column ? value : Vector{};
      });
      __syncwarp();
      if (slab % kBlockSlabs == kBlockSlabs - 1) {
        Lines::rows_of(h_strip).store(h.at(tile.row_block, strip.slab / kBlockSlabs), warp,
                                      power_of_two);
      }
    }
  }
};

// Stores dz as either kind of blocks and as a matrix, h as columnwise blocks, and dprobs in parts,
// each if present. Padding needs no care: its dh and z are zeros, and so are its results.
template <class Activation>
struct QuantizingBackwardEpilogue {
  using Strips = WholeTiles;
  using Walk = ActivationBackwardEpilogue<Activation>::Walk;
  using Lines = BlockLines<typename Activation::Element>;

  ActivationBackwardEpilogue<Activation> dense;  // without its h
  BlockCopies dz;
  Blocks h;
  GradientBlocks dz_blocks;
  bool power_of_two;

  __device__ __forceinline__ void prefetch(const Strip& strip) const {
    strip.prefetch_scales(dense.probs);
    dense.prefetch(strip);
  }

  template <class Product>
  __device__ __forceinline__ void finish(const Tile& tile, int warp, const Product& product,
                                         SlabBuffer (&buffers)[kTileSlabs]) const {
    Strip strip(tile, warp * kStripLines, tile.first_box / kSlabBoxes);
    const int end_slab =
        smaller(strip.slab + kTileSlabs, blocks_in(dense.z.columns / Activation::kInputs));
    product.write_slab(0, buffers[0][warp]);
    __syncwarp();
    VectorPair z[kRoundPasses];
    load_first_z(strip, z);
    const float scales = strip.scale_of(Walk::kept_line(), dense.probs);
#pragma unroll 1
    for (;;) {
      // The buffers hold dh, then dz, then h, which meanwhile waits in registers.
      Vector h_values[Walk::kPasses] = {};
      differentiate(strip, warp, z, scales, h_values, buffers);

      const int slab = strip.slab++;
      if (strip.slab < end_slab) load_first_z(strip, z);
      sync_warps();
      store_dz(tile.row_block, slab, warp, buffers);
      sync_warps();
      if (h) store_h(h.at(tile.row_block, slab), warp, h_values, buffers[0]);
      if (strip.slab == end_slab) return;
      product.write_slab(1, buffers[0][warp]);
      __syncwarp();
    }
  }

 private:
  // Loads of z run a round ahead of their use. Unrolling the rounds too would spill registers.
  static constexpr int kRoundPasses = 2;

  static __device__ void sync_warps() { sync_first_threads<kSlabStrips * kWarpSize>(); }

  __device__ __forceinline__ VectorPair load_z(const Walk& saved, int pass) const {
    return dense.activation.load_pair([&](int ahead) { return saved.load(pass, ahead); });
  }

  __device__ __forceinline__ void load_first_z(const Strip& strip, VectorPair* z) const {
    const Walk saved = dense.walk_pairs(strip, dense.z);
#pragma unroll
    for (int pass = 0; pass < kRoundPasses; ++pass) z[pass] = load_z(saved, pass);
  }

  __device__ __forceinline__ void differentiate(const Strip& strip, int warp, VectorPair* z,
                                                float scales, Vector* h_values,
                                                SlabBuffer* buffers) const {
    const auto staged_at = [&](int column) {
      return &buffers[column / kSlabColumns][warp]
                  .vectors[Walk::line(0)][column % kSlabColumns / kVectorElements];
    };
    constexpr int kPassVectors =
        Walk::kLinesPerPass * sizeof(StripBuffer::vectors[0]) / kVectorBytes;
    const GateLayout layout = dz_blocks.layout_in_pair();
    const int column = layout.gate_column(Walk::vector() * kVectorElements);
    Vector* first = staged_at(column);
    Vector* second = staged_at(column + layout.run);
    Walk saved = dense.walk_pairs(strip, dense.z);
    Walk dz_target = dense.walk_pairs(strip, dense.out.dz);
    float dprob = 0.0F;
#pragma unroll 1
    for (int round = 0; round < Walk::kPasses; round += kRoundPasses) {
      saved.skip(kRoundPasses);
      // Registers cannot be indexed by the round, so they move up instead.
      constexpr int kEarlierPasses = Walk::kPasses - kRoundPasses;
#pragma unroll
      for (int i = 0; i < kEarlierPasses; ++i) h_values[i] = h_values[kRoundPasses + i];
#pragma unroll
      for (int i = 0; i < kRoundPasses; ++i) {
        const int pass = round + i;
        const Vector dh = Walk::read(buffers[0][warp], pass, Walk::vector());
        __syncwarp();  // dz takes the place of these lines
        const auto result = dense.activation.backward(z[i], Walk::kept_value(scales, pass), dh);
        z[i] = load_z(saved, i);
        h_values[kEarlierPasses + i] = result.h;
        const int staged = pass * kPassVectors;
        first[staged] = result.dz.first;
        if constexpr (Activation::kGated) second[staged] = result.dz.second;
        dense.activation.store_pair(result.dz,
                                    [&](Vector v, int ahead) { dz_target.store(i, v, ahead); });
        dense.keep_dprob(strip, pass, result.dscale, dprob);
      }
      dz_target.skip(kRoundPasses);
    }
    dense.store_dprob(strip, dprob);
  }

  __device__ __forceinline__ void store_dz(int row_block, int slab, int warp,
                                           const SlabBuffer* buffers) const {
#pragma unroll 1
    for (int which = 0; which < Activation::kInputs; ++which) {
      const int column_block = Activation::kGated ? dz_blocks.column_block(slab, which) : slab;
      if (column_block < dz.rowwise.width) {
        Lines::rows_of(buffers[which][warp])
            .store(dz.rowwise.at(row_block, column_block), warp, power_of_two);
      }
      if (column_block < dz.columnwise.width) {
        Lines::columns_of(buffers[which], warp)
            .store(dz.columnwise.at(row_block, column_block), warp, power_of_two);
      }
    }
  }

  __device__ __forceinline__ void store_h(Block& block, int warp, const Vector* values,
                                          SlabBuffer& buffer) const {
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      buffer[warp].vectors[Walk::line(pass)][Walk::vector()] = values[pass];
    }
    sync_warps();
    const Lines columns = Lines::columns_of(buffer, warp);
    sync_warps();
    columns.store(block, warp, power_of_two);
  }
};

}  // namespace moefuse::cuda
