#include "core/blocks.hpp"

#include <gmock/gmock.h>

#include <cstdint>
#include <vector>

#include "cuda/tile.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse {
namespace {

TEST(Block, HasAPlaceForEachValueAndScale) {
  std::vector<int> values(sizeof(Block::values));
  std::vector<int> scales(kBlockSize);
  for (int line = 0; line < kBlockSize; ++line) {
    ++scales.at(Block::scale_index(line));
    for (int depth = 0; depth < kBlockSize; ++depth) ++values.at(Block::value_index(line, depth));
  }
  EXPECT_THAT(values, testing::Each(1));
  EXPECT_THAT(scales, testing::Each(1));
}

TEST(Blocks, MostRowsIsTheLastThatFits) {
  for (const int experts : {1, 2, 7, 300}) {
    for (int row_blocks = 0; row_blocks < 400; ++row_blocks) {
      const auto rows = static_cast<int>(most_rows(row_blocks, experts));
      EXPECT_EQ(most_row_blocks(rows, experts), row_blocks);
      EXPECT_GT(most_row_blocks(rows + 1, experts), row_blocks);
    }
  }
}

TEST(QuantizedLayout, GroupsShareNoScaleAndStayWithinTheBound) {
  constexpr int kColumns = 130;
  const std::vector counts{1, 0, 129, 5, 513, 128, 1};
  for (const bool square : {false, true}) {
    for (const bool columnwise : {false, true}) {
      const QuantizedLayout layout{kColumns, square, columnwise};
      std::vector<int> owners(layout.scale_count(RowTotals::most(777, 7)), -1);
      std::vector<int> values(std::size_t{777} * kColumns);
      RowTotals earlier{};
      for (int expert = 0; expert < 7; ++expert) {
        const QuantizedGroup group = layout.group_after(earlier, counts[expert]);
        for (int line = 0; line < layout.lines(group); ++line) {
          for (int depth = 0; depth < layout.depth(group); ++depth) {
            ++values.at(layout.value_index(group, line, depth));
            int& owner = owners.at(layout.scale_index(group, line, depth));
            ASSERT_THAT(owner, testing::AnyOf(-1, expert));
            owner = expert;
          }
        }
        earlier = earlier + RowTotals::of_group(counts[expert]);
      }
      EXPECT_THAT(values, testing::Each(1));
    }
  }
}

TEST(GradientBlocks, HoldEachGateAndUpColumnWhereZHasIt) {
  constexpr int kExpertSize = 768;
  for (const int run : {8, 32, 64, 128, 384, kExpertSize}) {
    const GateLayout layout{run};
    const cuda::GradientBlocks blocks(layout, /*gated=*/true, /*parts=*/1);
    const GateLayout in_pair = blocks.layout_in_pair();
    for (int column = 0; column < kExpertSize; ++column) {
      const auto in_z = [&](int of_pair) {
        return blocks.column_block(column / kBlockSize, of_pair / kBlockSize) * kBlockSize +
               of_pair % kBlockSize;
      };
      const int gate = in_pair.gate_column(column % kBlockSize);
      EXPECT_EQ(in_z(gate), layout.gate_column(column));
      EXPECT_EQ(in_z(gate + in_pair.run), layout.gate_column(column) + run);
    }
  }
}

}  // namespace
}  // namespace moefuse
