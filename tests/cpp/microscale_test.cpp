#include "numerics/microscale.hpp"

#include <gmock/gmock.h>

#include "numerics/philox.hpp"

namespace moefuse {
namespace {

// From the known answers that come with Random123.
TEST(Philox, GivesThePublishedBits) {
  EXPECT_THAT(Philox::of(0, {}).words,
              testing::ElementsAre(0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U));
  EXPECT_THAT(
      Philox::of(0x299f31d0a4093822U, {{0x243f6a88U, 0x85a308d3U, 0x13198a2eU, 0x03707344U}}).words,
      testing::ElementsAre(0xd16cfe09U, 0x94fdccebU, 0x5001e420U, 0x24126ea1U));
}

TEST(Philox, ARunGetsAllTenRoundsOfItsOwnCounter) {
  EXPECT_THAT(RunRandomness(0x500000007U, 3, 2).of_run(9, 32).words,
              testing::ElementsAreArray(Philox::of(0, {{7, 32 + 3, 5 + 2, 9}}).words));
}

TEST(Float4, TheMeanOverAllRandomBytesIsTheValue) {
  constexpr int kDraws = 1 << 16;
  for (int step = 0; step <= 7 * 4096; step += 37) {
    const float magnitude = static_cast<float>(step) / 4096;
    double sum = 0.0;
    for (std::uint32_t random = 0; random < kDraws; ++random) {
      sum += Float4::value_of(
          Float4::round_stochastically(magnitude, 1.0F, random / 256, random % 256));
    }
    EXPECT_EQ(sum / kDraws, std::min(magnitude, Float4::kLargest));
  }
}

TEST(Float4, ATieGoesToTheEvenCodeAndItsNeighboursToTheNearest) {
  for (std::uint32_t below = 0; below < 7; ++below) {
    const float value = Float4::value_of(below + 1);
    const float tie = (Float4::value_of(below) + value) / 2;
    EXPECT_EQ(Float4::round_to_nearest(tie, 1.0F), below + below % 2);
    EXPECT_EQ(Float4::round_to_nearest(std::nextafter(tie, 0.0F), 1.0F), below);
    EXPECT_EQ(Float4::round_to_nearest(std::nextafter(tie, 9.0F), 1.0F), below + 1);
    for (const float towards : {0.0F, value, 9.0F}) {
      EXPECT_EQ(Float4::round_to_nearest(std::nextafter(value, towards), 1.0F), below + 1);
    }
  }
  for (const float large : {7.0F, 1e30F, 1e35F, FLT_MAX}) {
    EXPECT_EQ(Float4::round_to_nearest(large, 2.0F), 7U);
  }
}

TEST(PowerOfTwo, ItsTwoPartsMakeUpAnyScale) {
  for (const float scale :
       {1.0F, 0.3F, -7.0F, FLT_MAX, FLT_MIN, 0x1p-127F, 0x1.8p-127F, 0x1p-140F}) {
    EXPECT_EQ(static_cast<float>(PowerOfTwo::exponent_of(scale)) * PowerOfTwo::mantissa_of(scale),
              scale);
  }
  EXPECT_GT(PowerOfTwo::mantissa_of(0.0F), 0.0F);
}

}  // namespace
}  // namespace moefuse
