#include "cuda/tile.hpp"

#include <gmock/gmock.h>

#include <vector>

#include "core/views.hpp"

namespace moefuse::cuda {
namespace {

// The output column that lies at `position` in a slab.
int column_at(const ColumnBoxes& boxes, int slab, int position) {
  return boxes.first_column(slab * kSlabBoxes + position / kBoxSize) + position % kBoxSize;
}

TEST(ColumnBoxes, PlainColumnsAreConsecutive) {
  for (int columns = kVectorElements; columns <= 1100; columns += kVectorElements) {
    const ColumnBoxes boxes(columns);
    int live = 0;
    for (Tile tile{}; tile.first_box < (boxes.tiles() + 1) * kTileBoxes;
         tile.first_box += kTileBoxes) {
      live += boxes.live_boxes(tile);
    }
    ASSERT_EQ(live, ceil_div(columns, kBoxSize));
    for (int box = 0; box < live + kTileBoxes; ++box) {
      ASSERT_EQ(boxes.first_column(box), box * kBoxSize);
    }
  }
}

void expect_every_gate_beside_its_up(int width, GateLayout layout) {
  const ColumnBoxes boxes(2 * width, layout);
  const GateLayout in_slab = boxes.layout_in_slab(layout);
  std::vector<int> times_yielded(width);
  for (int slab = 0; slab < boxes.tiles() * kTileBoxes / kSlabBoxes; ++slab) {
    for (int i = 0; i < boxes.activations(slab); ++i) {
      const int activation = boxes.first_activation(slab) + i;
      const int gate = layout.gate_column(activation);
      ++times_yielded.at(activation);
      ASSERT_EQ(column_at(boxes, slab, in_slab.gate_column(i)), gate);
      ASSERT_EQ(column_at(boxes, slab, in_slab.gate_column(i) + in_slab.run), gate + layout.run);
    }
  }
  EXPECT_THAT(times_yielded, testing::Each(1));
}

void expect_every_column_live_once(const ColumnBoxes& boxes) {
  std::vector<int> times_live(boxes.columns());
  for (int box = 0; box < boxes.tiles() * kTileBoxes; ++box) {
    for (int i = 0; i < boxes.live_columns(box); ++i) ++times_live.at(boxes.first_column(box) + i);
  }
  EXPECT_THAT(times_live, testing::Each(1));
}

TEST(ColumnBoxes, ASlabHoldsBothInputsOfItsActivations) {
  for (int width = kVectorElements; width <= 720; width += kVectorElements) {
    expect_every_column_live_once(ColumnBoxes(width));
    for (int run = 1; run <= width; ++run) {
      if (run != 1 && (run % kVectorElements != 0 || width % run != 0)) continue;
      SCOPED_TRACE(testing::Message() << "F " << width << ", runs of " << run);
      expect_every_gate_beside_its_up(width, {run});
      expect_every_column_live_once(ColumnBoxes(2 * width, {run}));
    }
  }
}

}  // namespace
}  // namespace moefuse::cuda
