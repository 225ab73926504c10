// Where a GEMM's operands come from. Each makes a thread's loader for the box that begins at a
// given output: a row of the result on the left, and a column on the right. Weights whose two parts
// lie side by side are summed over one `part` after the other, each to the tile's depth.
//
// Those that come from FP8 blocks also give the FP32 scale of an output in a block of the depth.
#pragma once

#include <cstdint>
#include <limits>

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cuda/microcodes.cuh"
#include "cuda/sm80/gemms.hpp"
#include "cuda/sm80/loaders.cuh"
#include "cuda/tile.hpp"
#include "numerics/microscaled_layout.hpp"

namespace moefuse::cuda::sm80 {

__device__ __forceinline__ Matrix piece_of(const Matrix& whole, int row, int column, int rows,
                                           int columns) {
  return {whole.at<std::uint16_t>(row, column), rows, columns, whole.stride, nullptr, whole.tokens};
}

// The batch's rows are the tile's lines.
struct RowsAsLines {
  static constexpr Contiguous kContiguous = Contiguous::kDepth;
  Matrix rows;

  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int part) const {
    const Matrix own =
        rows.row_slice(output, tile.origin + tile.line_end - output, sizeof(std::uint16_t));
    return LineLoader<Own>(piece_of(own, 0, part * tile.depth, own.rows, tile.depth));
  }
};

// The batch's rows are summed over.
struct RowsAsDepth {
  static constexpr Contiguous kContiguous = Contiguous::kOutput;
  Matrix rows;

  static __device__ int depth_parts() { return 1; }

  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int /*part*/) const {
    return CopyingLoader<Own>(
        piece_of(rows, tile.depth_begin, output, tile.depth, rows.columns - output));
  }
};

struct GatheredAsDepth : RowsAsDepth {
  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int /*part*/) const {
    return GatheringLoader<Own>(rows, tile, output);
  }
};

// Which part of the weights holds an output. No box straddles two (see ColumnBoxes).
class WeightParts {
 public:
  struct Place {
    int part;
    int output;
  };

  explicit WeightParts(const Weights& weights)
      : depth_parts_(weights.side_by_side ? weights.part_count() : 1),
        second_part_output_(weights.part_count() > depth_parts_ ? weights.parts[0].rows()
                                                                : std::numeric_limits<int>::max()) {
  }

  [[nodiscard]] __device__ int depth_parts() const { return depth_parts_; }

  [[nodiscard]] __device__ Place place(int output, int depth_part) const {
    if (output < second_part_output_) return {depth_part, output};
    return {1, output - second_part_output_};
  }

 private:
  int depth_parts_;
  int second_part_output_;
};

template <Contiguous kLayout>
struct ExpertWeights : WeightParts {
  static constexpr Contiguous kContiguous = kLayout;
  Weights weights;

  explicit ExpertWeights(const Weights& source) : WeightParts(source), weights(source) {}

  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int part) const {
    const Place at = place(output, part);
    const Matrix matrix = weights.parts[at.part].template stored_by<std::uint16_t>(tile.expert);
    const int row = Own::kRowsAreOutputs ? at.output : 0;
    const int column = at.output - row;
    return CopyingLoader<Own>(
        piece_of(matrix, row, column, matrix.rows - row, matrix.columns - column));
  }
};

// MXFP8 or NVFP4 with swizzled scales, whose blocks run along the rows that lie in memory.
template <class Format, Contiguous kLayout>
struct MicroscaledWeights : WeightParts {
  static constexpr Contiguous kContiguous = kLayout;
  PackedWeights packed;

  explicit MicroscaledWeights(const PackedWeights& source)
      : WeightParts(source.weights), packed(source) {}

  [[nodiscard]] __device__ const Matrix& shape() const { return packed.weights.parts[0].stored; }

  [[nodiscard]] __device__ MicroscaledMatrix matrix_at(void* values, void* scales) const {
    return {Format::kFormat,   /*across=*/false,
            /*swizzled=*/true, shape().rows,
            shape().columns,   static_cast<std::uint8_t*>(values),
            shape().stride,    static_cast<std::uint8_t*>(scales)};
  }

  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int part) const {
    const Place at = place(output, part);
    void* values = packed.tables[at.part].values[tile.expert];
    void* scales = packed.tables[at.part].scales[tile.expert];
    return expanding<Own, T>([this, values, scales, first = at.output](int row, int column) {
      const MicroscaledMatrix matrix = matrix_at(values, scales);
      (Own::kRowsAreOutputs ? row : column) += first;
      return ScaledCodes<Format>::load_if(row < matrix.lines && column < matrix.depth,
                                          matrix.value_at(row, column),
                                          &matrix.scale_at(row, column));
    });
  }
};

// FP8 weights, whose scales were broadcast.
struct BroadcastWeights : MicroscaledWeights<Mxfp8, Contiguous::kDepth> {
  using MicroscaledWeights::MicroscaledWeights;

  [[nodiscard]] __device__ float scale(const Tile& tile, int output, int part, int block) const {
    const Place at = place(output, part);
    if (at.output >= shape().rows) return 1.0F;
    const WeightScales& own = packed.weights.scales[at.part];
    return own.row(tile.expert, at.output / kBlockSize)[block * own.column_stride];
  }
};

// The batch's blocks, whose scales were broadcast. A columnwise block is a rowwise one of the
// transpose, so both have their depth contiguous.
template <bool kColumnwise>
struct BlocksAsLines : BroadcastBlocks {
  static constexpr Contiguous kContiguous = Contiguous::kDepth;

  static __device__ int depth_parts() { return 1; }

  template <class Own, class T>
  [[nodiscard]] __device__ auto loader(const Tile& tile, int output, int part) const {
    const Place first = place(tile, output, part);
    const Block* block = &blocks.at(first.row_block, first.column_block);
    const ScaleAtom* atom =
        atoms + std::int64_t{first.row_block} * blocks.width + first.column_block;
    const int depth = first.column_block < blocks.width ? tile.depth : 0;
    return expanding<Own, T>(
        [this, block, atom, depth, line = first.line](unsigned row, unsigned column) {
          const std::int64_t ahead = column / kBlockSize;
          const std::uint8_t* values = block[kColumnwise ? ahead * blocks.stride : ahead].values;
          const auto* scales = reinterpret_cast<const std::uint8_t*>(
              atom + (kColumnwise ? ahead * blocks.width : ahead));
          // A box begins at a multiple of 32 lines, so its offset adds to that of a row within it.
          const int in_block = static_cast<int>(column % kBlockSize);
          return ScaledCodes<Mxfp8>::load_if(
              static_cast<int>(column) < depth,
              values + Block::value_index(line, 0) +
                  Block::value_index(static_cast<int>(row), in_block),
              scales + ScaleAtom::byte_index(line, 0) +
                  ScaleAtom::byte_index(row, in_block / block_size(Microformat::kMxfp8)));
        });
  }

  [[nodiscard]] __device__ float scale(const Tile& tile, int output, int part, int block) const {
    const Place at = place(tile, output, part).ahead(block);
    if (at.column_block >= blocks.width) return 1.0F;
    return blocks.at(at.row_block, at.column_block).scales[Block::scale_index(at.line)];
  }

 private:
  struct Place {
    int row_block;
    int column_block;
    int line;

    [[nodiscard]] __device__ Place ahead(int blocks) const {
      if (kColumnwise) return {row_block + blocks, column_block, line};
      return {row_block, column_block + blocks, line};
    }
  };

  static __device__ Place place(const Tile& tile, int output, int part) {
    if (kColumnwise) return {tile.row_block, output / kBlockSize, output % kBlockSize};
    return {tile.row_block, part * blocks_in(tile.depth),
            (output - tile.origin) & (kBlockSize - 1)};
  }
};

}  // namespace moefuse::cuda::sm80
