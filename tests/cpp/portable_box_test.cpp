#include <gtest/gtest.h>

#include <set>

#include "cuda/sm80/box.hpp"

namespace moefuse::cuda::sm80 {
namespace {

template <Contiguous kContiguous, int kDepth = kStepDepth>
void expect_each_vector_once_and_no_bank_twice(Side side) {
  using Layout = BoxLayout<kContiguous, kDepth>;
  constexpr int kVectors = kBoxSize * kDepth / kVectorElements;
  constexpr int kBoxFragments = kBoxSize / kFragmentSize;
  std::set<int> read;
  for (int piece = 0; piece < kBoxFragments * (kDepth / kFragmentSize) * 4; ++piece) {
    const int fragment = piece / 4 % kBoxFragments;
    const int slice = piece / 4 / kBoxFragments;
    // The MMA's order of a fragment's four 8 x 8 pieces.
    const int output = 2 * fragment + (side == Side::kLeft ? piece % 2 : piece % 4 / 2);
    const int depth = 2 * slice + (side == Side::kLeft ? piece % 4 / 2 : piece % 2);
    std::set<int> banks;
    for (int row = 0; row < 8; ++row) {
      const int index = Layout::fragment_row(side, fragment, slice, piece % 4 * 8 + row);
      EXPECT_EQ(index, Layout::kRowsAreOutputs ? Layout::index(8 * output + row, depth)
                                               : Layout::index(8 * depth + row, output));
      read.insert(index);
      banks.insert(index % 8);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
  EXPECT_EQ(read.size(), std::size_t{kVectors});
  EXPECT_EQ(*read.rbegin(), kVectors - 1);
}

TEST(PortableBox, FragmentsFindWhatLoadersWroteWithoutBankConflicts) {
  for (const Side side : {Side::kLeft, Side::kRight}) {
    expect_each_vector_once_and_no_bank_twice<Contiguous::kDepth>(side);
    expect_each_vector_once_and_no_bank_twice<Contiguous::kOutput>(side);
  }
}

template <Contiguous kContiguous>
void expect_the_swizzle_of_tma() {
  expect_each_vector_once_and_no_bank_twice<kContiguous, kBoxSize>(Side::kLeft);
  expect_each_vector_once_and_no_bank_twice<kContiguous, kBoxSize>(Side::kRight);
  for (int plain = 0; plain < kBoxSize * 8; ++plain) {
    // Bits 7 to 9 of a byte's address flip bits 4 to 6.
    EXPECT_EQ((BoxLayout<kContiguous, kBoxSize>::index(plain / 8, plain % 8)),
              plain ^ (plain >> 3 & 7));
  }
}

TEST(PortableBox, AWholeBoxLiesAsTmaLeavesIt) {
  expect_the_swizzle_of_tma<Contiguous::kDepth>();
  expect_the_swizzle_of_tma<Contiguous::kOutput>();
}

}  // namespace
}  // namespace moefuse::cuda::sm80
