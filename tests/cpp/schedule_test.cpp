#include "cuda/schedule.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/views.hpp"

namespace moefuse::cuda {
namespace {

// What the plan kernel makes of some counts.
class HostPlan {
 public:
  explicit HostPlan(const std::vector<int>& counts) : starts_(1), order_(counts.size()) {
    for (const int count : counts) starts_.push_back(starts_.back() + ExpertStart::after(count));
    std::ranges::iota(order_, 0);
    std::ranges::sort(order_, [&](int a, int b) { return counts[a] > counts[b]; });
  }

  Plan view() { return {starts_.data(), order_.data(), static_cast<int>(order_.size())}; }

 private:
  std::vector<ExpertStart> starts_;
  std::vector<int> order_;
};

// In the order of work, without those beyond the last column. Also checks that the tiles of a pair
// can share a ring of stages.
template <class Schedule>
std::vector<Tile> live_tiles(const Schedule& schedule) {
  std::vector<Tile> tiles;
  for (int work = 0; schedule.pair(work).tiles[0].exists(); ++work) {
    const TilePair pair = schedule.pair(work);
    const auto& [first, second] = pair.tiles;
    EXPECT_EQ(first.expert, second.expert);
    EXPECT_EQ(first.depth, second.depth);
    EXPECT_EQ(first.shares_boxes, first.first_box == second.first_box);
    for (const Tile& tile : pair.tiles) {
      if (tile.first_box < schedule.column_tiles * kTileBoxes) tiles.push_back(tile);
    }
  }
  return tiles;
}

// How often each line of each column of tiles is written.
class Coverage {
 public:
  Coverage(int lines, int column_tiles) : times_(column_tiles, std::vector<int>(lines)) {}

  void add(const Tile& tile) {
    for (int line = tile.line_begin; line < tile.line_end; ++line) {
      ++times_.at(tile.first_box / kTileBoxes).at(tile.origin + line);
    }
  }

  void expect_everything_once() const { EXPECT_THAT(times_, testing::Each(testing::Each(1))); }

 private:
  std::vector<std::vector<int>> times_;
};

using Schedules = testing::TestWithParam<std::tuple<std::vector<int>, int>>;

TEST_P(Schedules, RowTilesCoverEachRowOnceAndStayWithinTheirExpert) {
  const auto& [counts, column_tiles] = GetParam();
  HostPlan storage(counts);
  const Plan plan = storage.view();
  Coverage coverage(plan.live_rows(), column_tiles);
  for (const Tile& tile : live_tiles(RowSchedule<Padding::kOnTop>{plan, column_tiles, kBoxSize})) {
    coverage.add(tile);
    EXPECT_LT(tile.line_begin, tile.line_end);
    EXPECT_GE(tile.origin + tile.line_begin, plan.first_row(tile.expert));
    EXPECT_LE(tile.origin + kTileLines, plan.first_row(tile.expert + 1));
  }
  coverage.expect_everything_once();
}

TEST_P(Schedules, NarrowTilesCoverEachRowOnceWithinTheirGridAndBlock) {
  const auto& [counts, slabs] = GetParam();
  HostPlan storage(counts);
  const Plan plan = storage.view();
  const NarrowSchedule<> schedule{plan, slabs, kBoxSize};
  Coverage coverage(plan.live_rows(), slabs);
  for (int work = 0; work < schedule.most_work_items(plan.live_rows()); ++work) {
    Tile tile = schedule.tile(work);
    if (!tile.exists()) continue;
    const ExpertStart& start = plan.starts[tile.expert];
    EXPECT_EQ(tile.origin, start.rows + (tile.row_block - start.blocks) * kBlockSize);
    EXPECT_EQ(tile.line_begin % kNarrowLines, 0);
    EXPECT_LT(tile.line_begin, tile.line_end);
    EXPECT_LE(tile.line_end, tile.line_begin + kNarrowLines);
    EXPECT_LE(tile.origin + tile.line_end, plan.first_row(tile.expert + 1));
    tile.first_box *= kTileSlabs;  // Coverage counts whole tiles
    coverage.add(tile);
  }
  coverage.expect_everything_once();
}

TEST_P(Schedules, RowTilesOverBlocksAreOneRowBlockEach) {
  const auto& [counts, column_tiles] = GetParam();
  HostPlan storage(counts);
  const Plan plan = storage.view();
  Coverage coverage(plan.live_rows(), column_tiles);
  for (const Tile& tile : live_tiles(RowSchedule<Padding::kBelow>{plan, column_tiles, kBoxSize})) {
    coverage.add(tile);
    const ExpertStart& start = plan.starts[tile.expert];
    EXPECT_EQ(tile.line_begin, 0);
    EXPECT_EQ(tile.origin, start.rows + (tile.row_block - start.blocks) * kBlockSize);
    EXPECT_LE(tile.origin + tile.line_end, plan.first_row(tile.expert + 1));
    EXPECT_LT(tile.row_block, most_row_blocks(plan.live_rows(), plan.experts));
  }
  coverage.expect_everything_once();
}

TEST_P(Schedules, WeightTilesCoverEveryExpertLongestFirst) {
  const auto& [counts, column_tiles] = GetParam();
  HostPlan storage(counts);
  const Plan plan = storage.view();
  for (const int lines : {8, 128, 136, 384, 704}) {
    std::vector<Coverage> coverages(counts.size(), Coverage(lines, column_tiles));
    int previous_depth = kMaxRows;
    for (const Tile& tile : live_tiles(WeightSchedule{plan, column_tiles, lines})) {
      coverages.at(tile.expert).add(tile);
      EXPECT_EQ(tile.depth_begin, plan.first_row(tile.expert));
      EXPECT_EQ(tile.depth, counts[tile.expert]);
      EXPECT_LE(tile.depth, previous_depth);
      previous_depth = tile.depth;
    }
    for (const Coverage& coverage : coverages) coverage.expect_everything_once();
  }
}

TEST_P(Schedules, AGridSizedWithoutTheCountsHasAllTheirWork) {
  const auto& [counts, column_tiles] = GetParam();
  HostPlan storage(counts);
  const RowSchedule<Padding::kBelow> rows{storage.view(), column_tiles, kBoxSize};
  EXPECT_FALSE(rows.pair(rows.most_work_items(rows.plan.live_rows())).tiles[0].exists());
  const WeightSchedule weights{storage.view(), column_tiles, 384};
  EXPECT_TRUE(weights.pair(weights.work_items() - 1).tiles[0].exists());
  EXPECT_FALSE(weights.pair(weights.work_items()).tiles[0].exists());
}

TEST_P(Schedules, WeightTilesCanSkipJustTheEmptyExperts) {
  const auto& [counts, column_tiles] = GetParam();
  HostPlan storage(counts);
  std::vector<int> tiles(counts.size());
  for (const Tile& tile : live_tiles(WeightSchedule{storage.view(), column_tiles, 8, true})) {
    ++tiles.at(tile.expert);
  }
  for (std::size_t expert = 0; expert < counts.size(); ++expert) {
    EXPECT_EQ(tiles[expert], counts[expert] > 0 ? column_tiles : 0);
  }
}

INSTANTIATE_TEST_SUITE_P(
    CountsAndWidths, Schedules,
    testing::Combine(testing::Values(std::vector{0}, std::vector{1}, std::vector{0, 0, 700, 0},
                                     std::vector{127, 128, 129, 0, 255, 256, 257, 384, 1}),
                     testing::Values(1, 2, 3, 8, 9, 19)));

TEST(RowSchedule, TheLastOfTheMostRowsIsReached) {
  HostPlan storage({kMaxRows - 1, 1});
  const RowSchedule<Padding::kOnTop> schedule{storage.view(), 4, kBoxSize};
  const int items = schedule.plan.starts[2].tiles.work_items(schedule.column_tiles);
  const Tile last = schedule.pair(items - 1).tiles[1];
  EXPECT_EQ(last.origin + last.line_begin, kMaxRows - 1);
  EXPECT_EQ(last.first_box, 3 * kTileBoxes);
  EXPECT_FALSE(schedule.pair(items).tiles[0].exists());
}

}  // namespace
}  // namespace moefuse::cuda
