#include <gtest/gtest.h>

#include <set>

#include "cuda/sm80/box.hpp"

namespace moefuse::cuda::sm80 {
namespace {

template <Contiguous kContiguous>
void expect_each_vector_once_and_no_bank_twice(Side side) {
  using Layout = BoxLayout<kContiguous>;
  constexpr int kBoxFragments = kBoxSize / kFragmentSize;
  std::set<int> read;
  for (int piece = 0; piece < kBoxFragments * kStepSlices * 4; ++piece) {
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
  EXPECT_EQ(read.size(), std::size_t{kBoxVectors});
  EXPECT_EQ(*read.rbegin(), kBoxVectors - 1);
}

TEST(PortableBox, FragmentsFindWhatLoadersWroteWithoutBankConflicts) {
  for (const Side side : {Side::kLeft, Side::kRight}) {
    expect_each_vector_once_and_no_bank_twice<Contiguous::kDepth>(side);
    expect_each_vector_once_and_no_bank_twice<Contiguous::kOutput>(side);
  }
}

}  // namespace
}  // namespace moefuse::cuda::sm80
