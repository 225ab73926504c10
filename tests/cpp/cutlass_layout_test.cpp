// Our swizzled scales against the layout by which CUTLASS's SM100 kernels read theirs.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <utility>

#include "numerics/microscaled_layout.hpp"

namespace moefuse {
namespace {

template <Microformat kFormat>
void expect_layout_of_cutlass(int lines, int depth) {
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<block_size(kFormat)>;
  constexpr int kMatrices = 2;
  const auto shape = cute::make_shape(lines, lines, depth, kMatrices);
  const auto left = Config::tile_atom_to_shape_SFA(shape);
  const auto right = Config::tile_atom_to_shape_SFB(shape);

  const MicroscaledTensor tensor{kFormat, lines, depth, false, false, false, /*swizzled=*/true};
  const MicroscaledMatrix matrix = tensor.matrix_at(nullptr, 0, nullptr, lines);
  const std::int64_t bytes = tensor.scale_bytes(RowTotals::of_group(lines));
  ASSERT_EQ(kMatrices * bytes, cute::cosize(left));
  for (int line = 0; line < lines; ++line) {
    for (int k = 0; k < depth; ++k) {
      const std::int64_t in_second = bytes + matrix.scale_index(line, k / block_size(kFormat));
      ASSERT_EQ(in_second, left(line, k, 1));
      ASSERT_EQ(in_second, right(line, k, 1));
    }
  }
}

TEST(CutlassLayout, EveryScaleIsWhereItsKernelsReadIt) {
  for (const auto& [lines, depth] : {std::pair{128, 128}, {160, 96}, {1, 32}, {416, 2880}}) {
    expect_layout_of_cutlass<Microformat::kMxfp8>(lines, depth);
    expect_layout_of_cutlass<Microformat::kNvfp4>(lines, depth);
  }
}

}  // namespace
}  // namespace moefuse
