#include "cuda/sm90/weight_locator.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cstdint>

#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {
namespace {

// Nothing is read, so any address will do.
void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// What TMA makes of the two outer coordinates.
void* reached(const WeightLocator& locator, WeightPlace place) {
  EXPECT_THAT(place.vector, testing::AllOf(testing::Ge(0), testing::Lt(kRegionVectors)));
  EXPECT_THAT(place.region, testing::AllOf(testing::Ge(0), testing::Lt(kRegions)));
  return pointer(reinterpret_cast<std::uintptr_t>(locator.base()) +
                 std::int64_t{place.vector} * kVectorBytes + place.region * kRegionBytes);
}

ExpertMatrices packed_at(std::uintptr_t address, int rows, std::int64_t expert_stride) {
  return {{pointer(address), rows, kBoxSize, kBoxSize}, kMaxExperts, expert_stride};
}

TEST(WeightLocator, ReachesTheLastOfTheLargestPackedWeights) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 39) - kVectorElements;
  const WeightLocator locator(Weights{{packed_at(4096, kBoxSize, kStride)}});
  const WeightPlace place = locator.place(kMaxExperts - 1, 40, 0);
  EXPECT_EQ(place.output, 40);
  EXPECT_EQ(reached(locator, place), pointer(4096 + 2 * kStride * (kMaxExperts - 1)));
}

TEST(WeightLocator, ReachesDiscreteWeightsAcrossTheAddressSpace) {
  const std::array table{pointer((std::uintptr_t{1} << 57) - 16), pointer(32),
                         pointer(kRegionBytes + 16), pointer(kRegionBytes + 32)};
  const WeightLocator locator(Weights{{{{table[1], 8, 8, 8}, 4, 0, false, table.data()}}});
  for (int expert = 0; expert < 4; ++expert) {
    EXPECT_EQ(reached(locator, locator.place(expert, 0, 0)), table.at(expert));
  }
}

TEST(WeightLocator, EachSlabTakesABoxOfGateAndTheSameOfUp) {
  constexpr std::uintptr_t kGate = 1 << 30;
  constexpr std::uintptr_t kUp = 1 << 20;  // lower, and so the base
  for (int width = kVectorElements; width <= 328; width += kVectorElements) {
    const Weights weights{{packed_at(kGate, width, 0), packed_at(kUp, width, 0)}};
    const WeightLocator locator(weights);
    const ColumnBoxes boxes(weights.rows(), {width});
    for (int box = 0; box < boxes.tiles() * kTileBoxes; ++box) {
      const WeightPlace place = locator.place(0, boxes.first_column(box), 0);
      const int first_output = box / kSlabBoxes * kBoxSize;
      if (first_output >= width) {
        EXPECT_GE(place.output, width);  // TMA then fills the box with zeros
        continue;
      }
      EXPECT_EQ(place.output, first_output);
      EXPECT_EQ(reached(locator, place), pointer(box % kSlabBoxes == 0 ? kGate : kUp));
    }

    const WeightLocator transposed(weights.transpose());
    EXPECT_EQ(reached(transposed, transposed.place(0, 2 * width, 0)), pointer(kGate));
    EXPECT_EQ(reached(transposed, transposed.place(0, 0, 1)), pointer(kUp));
  }
}

}  // namespace
}  // namespace moefuse::cuda::sm90
