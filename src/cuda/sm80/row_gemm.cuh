// The kernel whose lines are the batch's rows: forward products and input gradients.
#pragma once

#include <type_traits>
#include <variant>

#include "cuda/sm80/decoding_mainloop.cuh"
#include "cuda/sm80/gemm_kernel.cuh"
#include "cuda/sm80/gemms.hpp"
#include "cuda/sm80/operands.cuh"
#include "cuda/sm80/row_epilogues.cuh"

namespace moefuse::cuda::sm80 {

template <class Shape, class T>
class RowGemm {
  template <class B>
  using On = Mainloop<Shape, T, RowsAsLines, B>;
  template <class Format, Contiguous kLayout>
  using OnCodes =
      std::conditional_t<Shape::kIsNarrow && kLayout == Contiguous::kDepth,
                         DecodingMainloop<T, Format>, On<MicroscaledWeights<Format, kLayout>>>;
  using OnBlocks = BroadcastMainloop<Shape, BlocksAsLines<false>, BroadcastWeights>;
  using Mainloops =
      OneOf<On<ExpertWeights<Contiguous::kDepth>>, On<ExpertWeights<Contiguous::kOutput>>,
            OnCodes<Mxfp8, Contiguous::kDepth>, OnCodes<Mxfp8, Contiguous::kOutput>,
            OnCodes<Nvfp4, Contiguous::kDepth>, OnCodes<Nvfp4, Contiguous::kOutput>, OnBlocks>;

  using Schedule =
      std::conditional_t<Shape::kIsNarrow, NarrowSchedule<>, RowSchedule<Padding::kBelow>>;

 public:
  static void run(const Call& call, const RowProduct& product) {
    const Weights& w = product.w.weights;
    const ColumnBoxes boxes = column_boxes(product);
    const auto* x = std::get_if<Matrix>(&product.x);
    const Gemm<Shape, T, Mainloops, Schedule, typename RowEpilogues<T>::Any> gemm{
        std::visit([&](const auto& rows) { return mainloop(call, rows, product.w); }, product.x),
        {call.plan, Shape::kIsNarrow ? boxes.slabs() : boxes.tiles(), w.parts[0].columns()},
        boxes,
        {x != nullptr ? x->amax : nullptr, w.parts[0].stored.amax},
        product.bias,
        RowEpilogues<T>::of(product)};
    launch_gemm(call.queue, gemm, gemm.schedule.most_work_items(call.rows));
  }

 private:
  static Mainloops mainloop(const Call& /*call*/, const Matrix& x, const PackedWeights& w) {
    return w.weights.parts[0].transposed ? mainloop<Contiguous::kOutput>(x, w)
                                         : mainloop<Contiguous::kDepth>(x, w);
  }

  template <Contiguous kLayout>
  static Mainloops mainloop(const Matrix& x, const PackedWeights& w) {
    const auto on_codes = [&](auto format) -> Mainloops {
      using Format = decltype(format);
      return OnCodes<Format, kLayout>{{x}, MicroscaledWeights<Format, kLayout>(w)};
    };
    if (!w.weights.microscales[0]) {
      return On<ExpertWeights<kLayout>>{{x}, ExpertWeights<kLayout>(w.weights)};
    }
    return w.format == Microformat::kMxfp8 ? on_codes(Mxfp8{0.0F}) : on_codes(Nvfp4{0.0F});
  }

  static Mainloops mainloop(const Call& call, const BroadcastBlocks& x, const PackedWeights& w) {
    const bool has_mantissas = !call.power_of_two || !w.weights.scales[0].are_powers_of_two;
    return OnBlocks{{{x}, BroadcastWeights(w)}, has_mantissas};
  }
};

template <class Shape, class T>
void multiply_rows(const Call& call, const RowProduct& product) {
  RowGemm<Shape, T>::run(call, product);
}

}  // namespace moefuse::cuda::sm80
