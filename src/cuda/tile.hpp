// How a GEMM's output is cut up. A tile is 128 lines by 256 columns of one expert's output. Its
// columns are four boxes of 64, the unit in which operands are loaded; two boxes are a slab, and 16
// lines of a slab are a strip, the unit that an epilogue finishes.
#pragma once

#include "core/integers.hpp"
#include "core/portability.hpp"
#include "core/views.hpp"
#include "numerics/activations.hpp"

namespace moefuse::cuda {

constexpr int kBoxSize = 64;
constexpr int kTileLines = 128;
constexpr int kTileBoxes = 4;
constexpr int kSlabBoxes = 2;
constexpr int kTileSlabs = kTileBoxes / kSlabBoxes;
constexpr int kSlabColumns = kSlabBoxes * kBoxSize;
constexpr int kStripLines = 16;
constexpr int kNarrowLines = 2 * kStripLines;  // see NarrowSchedule

// Which of an operand's two dimensions is contiguous in memory.
enum class Contiguous { kDepth, kOutput };

struct alignas(16) Tile {
  int expert;             // negative once the work has run out
  int origin;             // line l is output row origin + l
  int line_begin;         // lines outside [line_begin, line_end) are padding
  int line_end;           //
  int first_box;          // counted along the whole output; see ColumnBoxes
  int depth_begin;        // the product sums over [depth_begin, depth_begin + depth)
  int depth;              //
  bool shares_boxes : 1;  // with the other tile of the pair
  int row_block : 31;     // where the tile's rows of the batch begin, if that is in Blocks

  [[nodiscard]] MOEFUSE_HOST_DEVICE bool exists() const { return expert >= 0; }

  [[nodiscard]] MOEFUSE_HOST_DEVICE bool has_any_line(int begin, int count) const {
    return begin < line_end && line_begin < begin + count;
  }

  // A half is the lines of one box. One without any is neither loaded nor multiplied.
  [[nodiscard]] MOEFUSE_HOST_DEVICE bool has_half(int half) const {
    return has_any_line(half * kBoxSize, kBoxSize);
  }
};

// Which output columns each box holds. A GLU epilogue needs every gate column in the same slab as
// its up column. If runs divide a box, consecutive boxes do that already. Otherwise a slab is a box
// from a gate run and the matching box from the next up run; the last box of a run may overhang it.
// Two halves always go the second way, however narrow, as they may be two tensors.
class ColumnBoxes {
 public:
  explicit ColumnBoxes(int columns) : ColumnBoxes(columns, GateLayout{kBoxSize}) {}

  ColumnBoxes(int columns, GateLayout layout)
      : columns_(columns),
        run_(kBoxSize % layout.run == 0 && 2 * layout.run != columns ? kBoxSize : layout.run),
        boxes_per_run_(ceil_div(run_, kBoxSize)),
        count_(ceil_div(columns, run_) * boxes_per_run_) {}

  [[nodiscard]] MOEFUSE_HOST_DEVICE int columns() const { return columns_; }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int tiles() const { return ceil_div(count_, kTileBoxes); }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int slabs() const { return ceil_div(count_, kSlabBoxes); }

  // How many of the tile's boxes hold output: 0 to kTileBoxes.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int live_boxes(const Tile& tile) const {
    return larger(0, smaller(kTileBoxes, count_ - tile.first_box));
  }

  // At least columns() for a box that holds no output.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int first_column(int box) const {
    const int slab = box / kSlabBoxes;
    return (slab / boxes_per_run_ * kSlabBoxes + box % kSlabBoxes) * run_ + offset_in_run(slab);
  }

  // How many of a box's columns hold output. Zero or less if none does.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int live_columns(int box) const {
    return smaller(within_run(box / kSlabBoxes), columns_ - first_column(box));
  }

  // In a GLU's output: the first column that a slab yields, and how many it yields.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int first_activation(int slab) const {
    return slab / boxes_per_run_ * run_ + offset_in_run(slab);
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int activations(int slab) const {
    return smaller(within_run(slab), columns_ / 2 - first_activation(slab));
  }

  // How gate and up alternate within a slab, given how they do in the output.
  [[nodiscard]] MOEFUSE_HOST_DEVICE GateLayout layout_in_slab(GateLayout layout) const {
    return run_ == kBoxSize ? layout : GateLayout{kBoxSize};
  }

 private:
  [[nodiscard]] MOEFUSE_HOST_DEVICE int offset_in_run(int slab) const {
    return slab % boxes_per_run_ * kBoxSize;
  }

  // How many columns of each of a slab's boxes do not overhang their run.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int within_run(int slab) const {
    return smaller(kBoxSize, run_ - offset_in_run(slab));
  }

  int columns_;
  int run_;
  int boxes_per_run_;
  int count_;
};

// Where one slab of dh leaves its dz: in one block, or with a gate in two. Runs that divide a slab
// stay as they are, and fill two adjacent blocks. Longer ones, and gate and up in separate parts,
// give a block of gate and a block of up.
class GradientBlocks {
 public:
  GradientBlocks(GateLayout layout, bool gated, int parts)
      : in_pair_{gated && parts == 1 && kSlabColumns % layout.run == 0
                     ? larger(layout.run, kVectorElements)
                     : kSlabColumns},
        blocks_{ceil_div(layout.run, kSlabColumns)} {}

  // How vectors of gate and up alternate in the 256 columns of the two blocks.
  [[nodiscard]] MOEFUSE_HOST_DEVICE GateLayout layout_in_pair() const { return in_pair_; }

  // `which` is 0 or 1.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int column_block(int slab, int which) const {
    return blocks_.gate_column(slab) + which * blocks_.run;
  }

 private:
  GateLayout in_pair_;
  GateLayout blocks_;
};

}  // namespace moefuse::cuda
