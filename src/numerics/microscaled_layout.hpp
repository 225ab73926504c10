// Where the values and scales of an MXFP8 or NVFP4 tensor lie. Users store this layout, and
// Blackwell's tensor cores read it: see docs/microscaling.md.
#pragma once

#include <cstdint>

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/portability.hpp"
#include "core/views.hpp"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"
#include "numerics/microscale.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse {

// The unit of the swizzled layout: the scales of four consecutive blocks in each of 128 lines.
struct alignas(kVectorBytes) ScaleAtom {
  static constexpr int kLines = 128;
  static constexpr int kBlocks = 4;
  static constexpr int kBytes = kLines * kBlocks;
  static constexpr int kPieces = 32;

  // Word w of piece p is line p + 32 w.
  struct alignas(kVectorBytes) Piece {
    std::uint32_t words[kLines / kPieces];
  };

  Piece pieces[kPieces];

  MOEFUSE_HOST_DEVICE static constexpr int byte_index(unsigned line, unsigned block) {
    return static_cast<int>(line % kPieces * kVectorBytes + line % kLines / kPieces * kBlocks +
                            block % kBlocks);
  }
};

// One expert's part of a tensor. Blocks run along its lines, which are its rows or its columns.
struct MicroscaledMatrix {
  Microformat format;
  bool across;  // in memory, values and unswizzled scales are [depth, lines] and not the reverse
  bool swizzled;
  int lines;
  int depth;
  std::uint8_t* values;
  std::int64_t stride;  // in bytes
  std::uint8_t* scales;

  [[nodiscard]] MOEFUSE_HOST_DEVICE int blocks() const {
    return ceil_div(depth, block_size(format));
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int atoms_along() const {
    return ceil_div(blocks(), ScaleAtom::kBlocks);
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t atoms() const {
    return std::int64_t{ceil_div(lines, ScaleAtom::kLines)} * atoms_along();
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t scale_index(unsigned line, unsigned block) const {
    if (swizzled) {
      const std::int64_t atom =
          std::int64_t{line / ScaleAtom::kLines} * atoms_along() + block / ScaleAtom::kBlocks;
      return atom * ScaleAtom::kBytes + ScaleAtom::byte_index(line, block);
    }
    if (across) return std::int64_t{block} * round_up(lines, ScaleAtom::kLines) + line;
    return std::int64_t{line} * atoms_along() * ScaleAtom::kBlocks + block;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::uint8_t& scale_at(unsigned line, unsigned at_depth) const {
    return scales[scale_index(line, at_depth / block_size(format))];
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::uint8_t* value_at(unsigned line, unsigned at_depth) const {
    if (across) return values + at_depth * stride + line;
    return values + line * stride + at_depth / values_per_byte(format);
  }

  // Element x scale, without NVFP4's tensor scale.
  [[nodiscard]] MOEFUSE_HOST_DEVICE float expanded(int line, int at_depth) const {
    const std::uint8_t byte = *value_at(line, at_depth);
    const std::uint8_t scale = scale_at(line, at_depth);
    if (format == Microformat::kMxfp8) {
      return static_cast<float>(bit_cast<Float8>(byte)) * static_cast<float>(PowerOfTwo{scale});
    }
    return Float4::value_of(byte >> at_depth % 2 * 4) * static_cast<float>(bit_cast<Float8>(scale));
  }

  // A piece of its scales once they are swizzled. Padding is never read, and comes out as 0.
  [[nodiscard]] MOEFUSE_HOST_DEVICE ScaleAtom::Piece swizzled_piece(std::int64_t atom,
                                                                    int piece) const {
    int line = static_cast<int>(atom / atoms_along()) * ScaleAtom::kLines + piece;
    const int first_block = static_cast<int>(atom % atoms_along()) * ScaleAtom::kBlocks;
    ScaleAtom::Piece result{};
    MOEFUSE_UNROLL
    for (std::uint32_t& word : result.words) {
      MOEFUSE_UNROLL
      for (int i = 0; i < ScaleAtom::kBlocks; ++i) {
        if (line >= lines || first_block + i >= blocks()) continue;
        word |= std::uint32_t{scales[scale_index(line, first_block + i)]} << 8 * i;
      }
      line += ScaleAtom::kPieces;
    }
    return result;
  }
};

// A stack of matrices [rows, columns]. Or it is `grouped`: one matrix whose groups are the batch's
// experts, and both of its arrays hold one group after the other.
struct MicroscaledTensor {
  Microformat format = Microformat::kMxfp8;
  int rows = 0;
  int columns = 0;
  bool grouped = false;
  bool columnwise = false;
  bool across = false;  // columnwise, with values that are not transposed
  bool swizzled = false;
  ExpertMatrices values{};  // these two are bytes, and only their addresses and strides count
  ExpertMatrices scales{};
  float* amax = nullptr;  // NVFP4: each expert's

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(scales); }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t value_bytes(const RowTotals& totals) const {
    return std::int64_t{pads_runs() ? totals.runs * kRunValues : totals.rows} * columns /
           values_per_byte(format);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t scale_bytes(const RowTotals& totals) const {
    const int atom_depth = ScaleAtom::kBlocks * block_size(format);
    const std::int64_t down = pads_runs() ? totals.half_blocks : totals.blocks;
    return down * ceil_div(columns, columnwise ? ScaleAtom::kLines : atom_depth) *
           ScaleAtom::kBytes;
  }

  // With no gap between rows or between matrices.
  void place(void* first_value, void* first_scale, int matrices) {
    const RowTotals totals = RowTotals::of_group(rows);
    values = {{first_value, 0, 0, dense_stride(rows)}, matrices, value_bytes(totals)};
    scales = {{first_scale}, matrices, scale_bytes(totals)};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE MicroscaledMatrix matrix_of_stack(int expert) const {
    return matrix_at(values.stored_by<std::uint8_t>(expert).data, values.stored.stride,
                     scales.stored_by<std::uint8_t>(expert).data, rows);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE MicroscaledMatrix group_after(const RowTotals& earlier,
                                                                  int its_rows) const {
    return matrix_at(values.stored.at<std::uint8_t>(0) + value_bytes(earlier),
                     dense_stride(its_rows),
                     scales.stored.at<std::uint8_t>(0) + scale_bytes(earlier), its_rows);
  }

  // A matrix of it that lies anywhere.
  [[nodiscard]] MOEFUSE_HOST_DEVICE MicroscaledMatrix matrix_at(void* its_values,
                                                                std::int64_t stride,
                                                                void* its_scales,
                                                                int its_rows) const {
    return {format,
            across,
            swizzled,
            columnwise ? columns : its_rows,
            columnwise ? stored_rows(its_rows) : columns,
            static_cast<std::uint8_t*>(its_values),
            stride,
            static_cast<std::uint8_t*>(its_scales)};
  }

 private:
  // The Hadamard transform fills a column's last run, however few rows it had.
  [[nodiscard]] MOEFUSE_HOST_DEVICE bool pads_runs() const {
    return columnwise && format == Microformat::kNvfp4;
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int stored_rows(int its_rows) const {
    return pads_runs() ? round_up(its_rows, kRunValues) : its_rows;
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int dense_stride(int its_rows) const {
    return (columnwise && !across ? stored_rows(its_rows) : columns) / values_per_byte(format);
  }
};

}  // namespace moefuse
