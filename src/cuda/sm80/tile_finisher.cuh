// From the sums of mma.sync to results. A tile's warps turn their squares into strips, and run on
// them whichever epilogue was chosen at run time.
#pragma once

#include <cstdint>
#include <cuda/std/variant>
#include <type_traits>

#include "core/views.hpp"
#include "cuda/box_sums.cuh"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/strip.cuh"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

template <class... Choices>
using OneOf = ::cuda::std::variant<Choices...>;

// epilogue(scale A B^T + bias), for every tile of the schedule. The epilogues all take the same
// Strips, and scale and bias are only for rounded ones.
template <class BlockShape, class T, class Mainloops, class Schedule, class Epilogues>
struct Gemm {
  using Shape = BlockShape;
  using Element = T;
  using Strips = ::cuda::std::variant_alternative_t<0, Epilogues>::Strips;

  Mainloops mainloop;
  Schedule schedule;
  ColumnBoxes boxes;
  ProductScale scale;
  Bias bias;
  Epilogues epilogue;
};

template <class Shape>
using Slabs = StripBuffer[Shape::kBoxes / kSlabBoxes][Shape::kLines / kStripLines];

// For the first Shape::kWarps of a thread block.
template <class Gemm>
class TileFinisher {
  using T = Gemm::Element;
  using Shape = Gemm::Shape;
  using Sums = SumsOf<Shape>;

 public:
  __device__ TileFinisher(const Gemm& gemm, const Tile& tile, Slabs<Shape>& slabs)
      : gemm_(gemm), tile_(tile), slabs_(slabs) {}

  // No warp may still use the slabs' memory.
  __device__ __forceinline__ void finish(Sums& sums) const {
    finish(sums, typename Gemm::Strips{});
  }

 private:
  static constexpr int kSlabs = std::extent_v<Slabs<Shape>, 0>;
  static constexpr int kStrips = std::extent_v<Slabs<Shape>, 1>;

  static __device__ int own_strip(int strip) { return Shape::line_of_warp() / kStripLines + strip; }

  [[nodiscard]] __device__ int first_line(int strip) const {
    return Shape::first_line(tile_) + strip * kStripLines;
  }

  // Two or four warps make a strip between them.
  __device__ __forceinline__ void finish(Sums& sums, RoundedStrips /*kind*/) const {
    const int box = Shape::box_of_warp();
    const int first_vector =
        (box % kSlabBoxes * kBoxSize + Shape::column_of_warp()) / kVectorElements;
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      scale_product(sums.strips[strip], gemm_.scale, tile_);
      if (gemm_.bias.values) {
        StripBias<T>(gemm_.bias, tile_, first_line(own_strip(strip)))
            .template add_to<Shape::kWarpSide>(sums.strips[strip], gemm_.boxes,
                                               tile_.first_box + box, Shape::column_of_warp());
      }
      StripBuffer& buffer = slabs_[box / kSlabBoxes][own_strip(strip)];
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        Vector& target = buffer.vectors[line][first_vector + vector];
        reinterpret_cast<std::uint32_t*>(&target)[lane_index() % 4] = pack_pair<T>(low, high);
      });
    }
    sync_first_threads<Shape::kWarps * kWarpSize>();
#pragma unroll 1
    for (int index = warp_index(); index < kSlabs * kStrips; index += Shape::kWarps) {
      const int slab = index / kStrips;
      const int strip = index % kStrips;
      finish_strip(strip, slab * kSlabBoxes, slabs_[slab][strip]);
    }
  }

  // A warp's strips are its own, and take turns in one buffer.
  __device__ __forceinline__ void finish(const Sums& sums, Fp32Strips /*kind*/) const {
    StripBuffer& buffer = slabs_[0][warp_index()];
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      for_each_pair(sums.strips[strip], [&](int line, int vector, float low, float high) {
        auto* columns = reinterpret_cast<float2(*)[4]>(buffer.vectors[Fp32Strips::row_of(line)]);
        columns[vector][lane_index() % 4] = {low, high};
      });
      __syncwarp();
      finish_strip(own_strip(strip), Shape::box_of_warp(), buffer);
      __syncwarp();
    }
  }

  template <class Put>
  static __device__ __forceinline__ void for_each_pair(const float* sums, Put put) {
#pragma unroll
    for (int vector = 0; vector < Sums::kVectors; ++vector, sums += 4) {
      put(lane_index() / 4, vector, sums[0], sums[1]);
      put(lane_index() / 4 + 8, vector, sums[2], sums[3]);
    }
  }

  __device__ __forceinline__ void finish_strip(int index, int box,
                                               const StripBuffer& buffer) const {
    const Strip strip(tile_, first_line(index), (tile_.first_box + box) / Gemm::Strips::kBoxes);
    if (strip.live_lines == 0 || box >= gemm_.boxes.live_boxes(tile_)) return;
    ::cuda::std::visit([&](const auto& epilogue) { epilogue.finish(strip, buffer); },
                       gemm_.epilogue);
  }

  const Gemm& gemm_;
  const Tile& tile_;
  Slabs<Shape>& slabs_;
};

}  // namespace moefuse::cuda::sm80
