// FP8 blocks as MXFP8. The values stay where they are, and each scale's exponent stands for the
// four blocks of 32 that it covers. A columnwise tensor counts as the rowwise one of its transpose.
#pragma once

#include <cstdint>

#include "core/blocks.hpp"
#include "core/portability.hpp"
#include "numerics/microscale.hpp"
#include "numerics/microscaled_layout.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse {

static_assert(ScaleAtom::kLines == kBlockSize &&
                  ScaleAtom::kBlocks * block_size(Microformat::kMxfp8) == kBlockSize,
              "an atom of MXFP8 scales covers a square of FP8");

// scale_of(line) is the FP32 scale of each of the atom's lines.
template <class ScaleOf>
MOEFUSE_HOST_DEVICE ScaleAtom::Piece broadcast_piece(int piece, ScaleOf scale_of) {
  ScaleAtom::Piece result{};
  MOEFUSE_UNROLL
  for (std::uint32_t& word : result.words) {
    word = PowerOfTwo::exponent_of(scale_of(piece)).bits * 0x01010101U;
    piece += ScaleAtom::kPieces;
  }
  return result;
}

// The scales of a stack of FP8 matrices, and the swizzled ones that they become.
struct ScaleBroadcast {
  const float* scales;
  std::int64_t matrix_stride;
  std::int64_t line_stride;  // from one square to the next, if they are square
  std::int64_t block_stride;
  ScaleAtom* target;
  int matrices;
  int lines;
  int blocks;
  bool square;
  bool takes_any_scale;  // as its mantissa is applied elsewhere

  MOEFUSE_HOST_DEVICE static ScaleBroadcast of(const QuantizedLayout& layout,
                                               const QuantizedGroup& first, int matrices,
                                               const float* scales, ScaleAtom* target) {
    const RowTotals totals = RowTotals::of_group(first.rows);
    const int row = layout.scale_row(totals);
    return {scales + first.first_scale,
            layout.scale_count(totals),
            layout.square ? row : 1,
            layout.square ? 1 : row,
            target,
            matrices,
            layout.lines(first),
            blocks_in(layout.depth(first)),
            layout.square,
            false};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t atoms() const {
    return std::int64_t{matrices} * blocks_in(lines) * blocks;
  }

  // Calls refuse(scale) for one that is no power of two. A square fills all of its atom.
  template <class Refuse>
  [[nodiscard]] MOEFUSE_HOST_DEVICE ScaleAtom::Piece piece_of(std::int64_t atom, int piece,
                                                              Refuse refuse) const {
    const std::int64_t row_of_atoms = atom / blocks;
    const auto down = static_cast<int>(row_of_atoms % blocks_in(lines));
    const float* of_block =
        scales + row_of_atoms / blocks_in(lines) * matrix_stride + atom % blocks * block_stride;
    return broadcast_piece(piece, [&](int in_atom) {
      const int line = down * kBlockSize + in_atom;
      if (!square && line >= lines) return 0.0F;
      const float scale = of_block[(square ? down : line) * line_stride];
      if (!takes_any_scale && !PowerOfTwo::holds(scale)) refuse(scale);
      return scale;
    });
  }
};

// The same for a matrix whose groups are the batch's experts.
struct GroupedBroadcast {
  QuantizedLayout layout;
  const float* scales;
  ScaleAtom* target;

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t atoms(const RowTotals& totals) const {
    return std::int64_t{totals.blocks} * blocks_in(layout.columns);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE ScaleBroadcast group_after(const RowTotals& earlier,
                                                               int rows) const {
    return ScaleBroadcast::of(layout, layout.group_after(earlier, rows), 1, scales,
                              target + atoms(earlier));
  }
};

}  // namespace moefuse
