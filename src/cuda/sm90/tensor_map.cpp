#include "cuda/sm90/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <cstdint>

#include "cuda/runtime.hpp"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm90 {
namespace {

struct Dimension {
  int size;
  std::int64_t stride;
};

CUtensorMap encode(void* data, int columns, Dimension middle, Dimension outer) {
  static const auto encode_tiled =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  constexpr cuuint64_t kElementBytes = 2;
  const std::array<cuuint64_t, 3> sizes{static_cast<cuuint64_t>(columns),
                                        static_cast<cuuint64_t>(middle.size),
                                        static_cast<cuuint64_t>(outer.size)};
  const std::array<cuuint64_t, 2> strides{middle.stride * kElementBytes,
                                          outer.stride * kElementBytes};
  const std::array<cuuint32_t, 3> box{kBoxSize, kBoxSize, 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};

  CUtensorMap map;
  check(encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), data, sizes.data(),
                     strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return map;
}

}  // namespace

CUtensorMap map_batch(const Matrix& rows) {
  if (!rows) return {};  // an empty batch has no valid map, and no tile loads from it
  return encode(rows.data, rows.columns, {kTileLines, rows.stride}, {rows.rows, rows.stride});
}

CUtensorMap map_experts(const ExpertMatrices& matrices) {
  const Matrix& stored = matrices.stored;
  return encode(stored.data, stored.columns, {stored.rows, stored.stride},
                {matrices.experts, matrices.expert_stride});
}

}  // namespace moefuse::cuda::sm90
