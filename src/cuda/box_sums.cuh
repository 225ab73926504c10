// What happens to a product in the registers that summed it, so that it is rounded only once. WGMMA
// and mma.sync leave it in the same places: of 16 lines by 8 columns, lane l has columns 2 (l % 4)
// and the next, in line l / 4 and then in line l / 4 + 8.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/microscale.hpp"

namespace moefuse::cuda {

template <int kCount>
__device__ __forceinline__ void scale_product(float (&sums)[kCount], const ProductScale& scale,
                                              const Tile& tile) {
  if (!scale) return;
  const float factor = scale.of(tile.expert);
#pragma unroll
  for (float& sum : sums) sum *= factor;
}

// The bias of 16 lines of a tile.
template <class T>
class StripBias {
 public:
  __device__ __forceinline__ StripBias(const Bias& bias, const Tile& tile, int first_line)
      : values_(bias.values.at<T>(tile.expert)),
        upper_scale_(Strip(tile, first_line, 0).scale_of(lane_index() / 4, bias.scale)),
        lower_scale_(Strip(tile, first_line, 0).scale_of(lane_index() / 4 + 8, bias.scale)) {}

  // `sums` are this lane's in those lines of a box, or of kColumns of it from `in_box` on. Called
  // by a warp as a whole.
  template <int kColumns = kBoxSize>
  __device__ __forceinline__ void add_to(float* sums, const ColumnBoxes& boxes, int box,
                                         int in_box = 0) const {
    // Each lane loads two columns for the warp, which takes one register and not eight.
    const int column = boxes.first_column(box) + in_box + lane_index() * 2;
    const auto own = load_read_only_if<std::uint32_t>(column < boxes.columns(), values_ + column);
#pragma unroll
    for (int vector = 0; vector < kColumns / kVectorElements; ++vector, sums += 4) {
      const float2 pair = unpack_pair<T>(from_lane(own, vector * 4 + lane_index() % 4));
      sums[0] += upper_scale_ * pair.x;
      sums[1] += upper_scale_ * pair.y;
      sums[2] += lower_scale_ * pair.x;
      sums[3] += lower_scale_ * pair.y;
    }
  }

 private:
  const T* values_;
  float upper_scale_;
  float lower_scale_;
};

}  // namespace moefuse::cuda
