#include "cuda/sm90/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <initializer_list>

#include "cuda/runtime.hpp"
#include "cuda/sm90/weight_locator.hpp"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {
namespace {

constexpr std::int64_t kElementBytes = 2;
constexpr std::size_t kMostDimensions = 4;

struct Dimension {
  int size;
  std::int64_t stride_bytes;
};

// A box spans the columns and the first of the outer dimensions.
CUtensorMap encode(void* data, int columns, std::initializer_list<Dimension> outer) {
  static const auto encode_tiled =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, kMostDimensions> sizes{static_cast<cuuint64_t>(columns)};
  std::array<cuuint64_t, kMostDimensions - 1> strides{};
  cuuint32_t rank = 1;
  for (const Dimension& dimension : outer) {
    strides[rank - 1] = dimension.stride_bytes;
    sizes[rank++] = dimension.size;
  }
  const std::array<cuuint32_t, kMostDimensions> box{kBoxSize, kBoxSize, 1, 1};
  const std::array<cuuint32_t, kMostDimensions> steps{1, 1, 1, 1};

  CUtensorMap map;
  check(encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes.data(), strides.data(),
                     box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return map;
}

}  // namespace

CUtensorMap map_batch(const Matrix& rows) {
  if (!rows || rows.tokens != nullptr) return {};  // neither has a valid map, or needs one
  const std::int64_t row_bytes = rows.stride * kElementBytes;
  return encode(rows.data, rows.columns, {{kTileLines, row_bytes}, {rows.rows, row_bytes}});
}

CUtensorMap map_experts(void* base, const Matrix& stored) {
  return encode(base, stored.columns,
                {{stored.rows, stored.stride * kElementBytes},
                 {kRegionVectors, kVectorBytes},
                 {kRegions, kRegionBytes}});
}

}  // namespace moefuse::cuda::sm90
