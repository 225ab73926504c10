// From a work index to a tile. One work item is a pair of tiles of the same expert, for two thread
// blocks that run side by side. A tile's result does not depend on who computes it or when, so
// blocks may claim items from an atomic counter without costing determinism.
#pragma once

#include <cstdint>

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/portability.hpp"
#include "cuda/tile.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse::cuda {

constexpr int kPairSize = 2;
static_assert(kTileLines == kBlockSize && kSlabColumns == kBlockSize, "a slab is a block's size");

// A stack of tiles that share columns, as pairs and a leftover (or sums of them over experts).
struct TileStack {
  int pairs;
  int singles;

  MOEFUSE_HOST_DEVICE static TileStack covering(int lines) {
    const int tiles = ceil_div(lines, kTileLines);
    return {tiles / kPairSize, tiles % kPairSize};
  }

  // Leftovers pair up sideways, so an odd stack wastes no tile.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int work_items(int column_tiles) const {
    return pairs * column_tiles + singles * ceil_div(column_tiles, kPairSize);
  }
};

// Sums over all earlier experts.
struct ExpertStart : RowTotals {
  TileStack tiles;
  int narrow_tiles;

  MOEFUSE_HOST_DEVICE static ExpertStart after(int count) {
    return {RowTotals::of_group(count), TileStack::covering(count), ceil_div(count, kNarrowLines)};
  }

  MOEFUSE_HOST_DEVICE ExpertStart operator+(const ExpertStart& other) const {
    return {RowTotals::operator+(other),
            {tiles.pairs + other.tiles.pairs, tiles.singles + other.tiles.singles},
            narrow_tiles + other.narrow_tiles};
  }
};

// What the counts come to, in device memory. It serves every GEMM of a call.
struct Plan {
  ExpertStart* starts;  // [experts + 1]
  int* longest_first;   // [experts], by falling count
  int experts;

  [[nodiscard]] MOEFUSE_HOST_DEVICE int first_row(int expert) const { return starts[expert].rows; }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int count(int expert) const {
    return first_row(expert + 1) - first_row(expert);
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int live_rows() const { return first_row(experts); }

  // Whether this matrix of a stack is the weight of an expert without rows.
  [[nodiscard]] MOEFUSE_HOST_DEVICE bool is_idle(int matrix) const {
    return experts > 0 && count(matrix) == 0;
  }

  // The last index in [0, experts] whose start satisfies `reached`, which must hold for a prefix.
  template <class Predicate>
  [[nodiscard]] MOEFUSE_HOST_DEVICE int find_expert(Predicate reached) const {
    int low = 0;
    int high = experts;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (reached(starts[middle])) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Where a pair lies within one expert's output, in tiles.
struct PairPlace {
  int row;
  int column;
  bool stacked;  // the second tile is below the first, not beside it

  // Items sweep down bands of columns, so that those in flight together share operands in L2.
  MOEFUSE_HOST_DEVICE static PairPlace of(int item, TileStack stack, int column_tiles) {
    constexpr int kBandTiles = 8;
    static_assert(kBandTiles % kPairSize == 0, "only the last band may end in half a pair");
    const int band_items = stack.work_items(kBandTiles);
    const int band_column = item / band_items * kBandTiles;
    const int width = smaller(kBandTiles, column_tiles - band_column);
    const int in_band = item % band_items;
    const int leftover = in_band - stack.pairs * width;
    if (leftover >= 0) return {stack.pairs * kPairSize, band_column + leftover * kPairSize, false};
    return {in_band / width * kPairSize, band_column + in_band % width, true};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE int first_line(int rank) const {
    return (stacked ? row + rank : row) * kTileLines;
  }
  [[nodiscard]] MOEFUSE_HOST_DEVICE int first_box(int rank) const {
    return (stacked ? column : column + rank) * kTileBoxes;
  }
};

struct TilePair {
  Tile tiles[kPairSize];

  MOEFUSE_HOST_DEVICE static TilePair none() {
    TilePair pair{};
    for (Tile& tile : pair.tiles) tile.expert = -1;
    return pair;
  }
};

// Output lines are the batch's rows: forward products and input gradients. An expert's last tile
// has its padding on top, where a TMA load can clip it (see sm90/operands.cuh), or else below its
// rows, where Blocks have it.
enum class Padding { kOnTop, kBelow };

template <Padding kPadding, class PlanOrWarpPlan = Plan>
struct RowSchedule {
  PlanOrWarpPlan plan;
  int column_tiles;
  int depth;

  // For any counts. Each expert may leave half a pair empty.
  [[nodiscard]] int most_work_items(int rows) const {
    const std::int64_t tiles = std::int64_t{most_row_blocks(rows, plan.experts)} * column_tiles;
    return static_cast<int>((tiles + smaller(rows, plan.experts)) / kPairSize);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE TilePair pair(int work) const {
    const int expert = plan.find_expert(
        [&](const ExpertStart& start) { return start.tiles.work_items(column_tiles) <= work; });
    if (expert == plan.experts) return TilePair::none();

    const ExpertStart start = plan.starts[expert];
    const int count = plan.count(expert);
    const PairPlace place = PairPlace::of(work - start.tiles.work_items(column_tiles),
                                          TileStack::covering(count), column_tiles);
    const auto tile = [&](int rank) -> Tile {
      const int first_line = place.first_line(rank);
      const int padding = larger(0, first_line + kTileLines - count);
      const int on_top = kPadding == Padding::kOnTop ? padding : 0;
      return {expert,
              start.rows + first_line - on_top,
              on_top,
              kTileLines - padding + on_top,
              place.first_box(rank),
              0,
              depth,
              place.stacked,
              start.blocks + first_line / kTileLines};
    };
    return {{tile(0), tile(1)}};
  }
};

// The same for few rows. A work item is one *narrow* tile: a slab of 32 of a tile's lines. Those
// that read the same weights come close together, and so share them in L2.
template <class PlanOrWarpPlan = Plan>
struct NarrowSchedule {
  PlanOrWarpPlan plan;
  int slabs;
  int depth;

  // For any counts.
  [[nodiscard]] int most_work_items(int rows) const {
    return most_row_blocks(rows, plan.experts, kNarrowLines) * slabs;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE Tile tile(int work) const {
    const int expert = plan.find_expert(
        [&](const ExpertStart& start) { return start.narrow_tiles * slabs <= work; });
    if (expert == plan.experts) return TilePair::none().tiles[0];

    const ExpertStart start = plan.starts[expert];
    const int count = plan.count(expert);
    const int item = work - start.narrow_tiles * slabs;
    const int stacked = ceil_div(count, kNarrowLines);
    const int first_line = item % stacked * kNarrowLines;
    const int in_tile = first_line % kTileLines;
    return {expert,
            start.rows + first_line - in_tile,
            in_tile,
            in_tile + smaller(kNarrowLines, count - first_line),
            item / stacked * kSlabBoxes,
            0,
            depth,
            false,
            start.blocks + first_line / kTileLines};
  }
};

// The batch's rows are summed over: weight gradients. Every expert has the same tiles, and their
// cost follows its count, so the longest go first and the short ones fill the end.
struct WeightSchedule {
  Plan plan;
  int column_tiles;
  int lines;
  bool skips_empty_experts = false;
  bool in_runs = false;  // the operands are RowsInRuns

  [[nodiscard]] int work_items() const {
    return plan.experts * TileStack::covering(lines).work_items(column_tiles);
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE TilePair pair(int work) const {
    const TileStack stack = TileStack::covering(lines);
    const int items = stack.work_items(column_tiles);
    if (work / items >= plan.experts) return TilePair::none();

    const int expert = plan.longest_first[work / items];
    const ExpertStart start = plan.starts[expert];
    const int count = plan.count(expert);
    if (count == 0 && skips_empty_experts) return TilePair::none();  // so are all that follow
    const PairPlace place = PairPlace::of(work % items, stack, column_tiles);
    const int first_row = in_runs ? start.runs * kRunValues : start.rows;
    const int depth = in_runs ? round_up(count, kRunValues) : count;
    const auto tile = [&](int rank) -> Tile {
      const int origin = place.first_line(rank);
      const int line_end = smaller(kTileLines, lines - origin);
      return {expert, origin,        0,           line_end, place.first_box(rank), first_row,
              depth,  place.stacked, start.blocks};
    };
    return {{tile(0), tile(1)}};
  }
};

}  // namespace moefuse::cuda
