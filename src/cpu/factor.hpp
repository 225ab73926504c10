// A factor of a product, logically [outputs, depth], and the ways in which it becomes FP32.
#pragma once

#include <variant>

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cpu/call.hpp"
#include "cpu/sgemm.hpp"

namespace moefuse::cpu {

// A factor is read in pieces of at most this many outputs by this much depth.
constexpr int kMostPieceSize = 384;

// Each source has lines, of which read() widens a part.

struct PlainLines {
  Matrix stored;
  DType dtype;

  void read(int line, Range along, float* target) const;
};

// The rows of one expert's E4M3 weights.
struct WeightLines {
  Matrix stored;
  WeightScales scales;
  int expert;

  void read(int line, Range along, float* target) const;
};

// One expert's blocks: its rows, numbered as in the batch, or else the columns over those rows.
struct BlockLines {
  Blocks blocks;
  bool columnwise;
  int first_row;
  int first_row_block;

  void read(int line, Range along, float* target) const;
};

struct Factor {
  std::variant<PlainLines, WeightLines, BlockLines> lines;
  bool transposed;  // its lines run along the outputs, not the depth

  // FP32 is read in place, unless it is gathered.
  Panel as_panel(Range outputs, Range depth, float* buffer) const;

  // Into the layout that ordered_product() reads, a half-filled last patch completed with zeros.
  void as_patches(Range outputs, Range depth, float* buffer) const;

 private:
  void read(int line, Range along, float* target) const {
    std::visit([&](const auto& source) { source.read(line, along, target); }, lines);
  }
};

}  // namespace moefuse::cpu
