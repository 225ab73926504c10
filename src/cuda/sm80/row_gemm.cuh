// The kernel whose lines are the batch's rows: forward products and input gradients.
#pragma once

#include <type_traits>
#include <utility>
#include <variant>

#include "cuda/activation_epilogues.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/sm80/decoding_mainloop.cuh"
#include "cuda/sm80/gemm_kernel.cuh"
#include "cuda/sm80/gemms.hpp"
#include "cuda/sm80/operands.cuh"
#include "cuda/store_epilogues.cuh"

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

  // All that visit_activation_of() gives, and a zipped form without a gate, which it never does.
  template <class... Functions>
  static auto epilogues_for(std::variant<Functions...>)
      -> OneOf<StoreEpilogue, ActivationEpilogue<VectorActivation<T, Functions, false>>...,
               ActivationEpilogue<VectorActivation<T, Functions, true>>...,
               ActivationBackwardEpilogue<VectorActivation<T, Functions, false>>...,
               ActivationBackwardEpilogue<VectorActivation<T, Functions, true>>...>;
  using Epilogues = decltype(epilogues_for(std::declval<ActivationFunction>()));

  using Schedule =
      std::conditional_t<Shape::kIsNarrow, NarrowSchedule, RowSchedule<Padding::kBelow>>;

 public:
  static void run(const Call& call, const RowProduct& product) {
    const Weights& w = product.w.weights;
    const auto* gated = std::get_if<ToActivation>(&product.result);
    const ColumnBoxes boxes = gated != nullptr && inputs_of(gated->activation.function) == 2
                                  ? ColumnBoxes(w.rows(), gated->activation.layout)
                                  : ColumnBoxes(w.rows());
    const auto* x = std::get_if<Matrix>(&product.x);
    const Gemm<Shape, T, Mainloops, Schedule, Epilogues> gemm{
        std::visit([&](const auto& rows) { return mainloop(call, rows, product.w); }, product.x),
        {call.plan, Shape::kIsNarrow ? boxes.slabs() : boxes.tiles(), w.parts[0].columns()},
        boxes,
        {x != nullptr ? x->amax : nullptr, w.parts[0].stored.amax},
        product.bias,
        std::visit([&](const auto& result) { return epilogue(result, boxes); }, product.result)};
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

  static Epilogues epilogue(const ToMatrix& result, const ColumnBoxes& /*boxes*/) {
    return StoreEpilogue{{result.y}};
  }

  static Epilogues epilogue(const ToActivation& result, const ColumnBoxes& boxes) {
    return visit_activation_of<T>(result.activation, [&](auto function) -> Epilogues {
      return ActivationEpilogue<decltype(function)>{function, boxes, result.activation.probs,
                                                    result.z, result.h};
    });
  }

  static Epilogues epilogue(const ToActivationGradients& result, const ColumnBoxes& /*boxes*/) {
    return visit_activation_of<T>(result.activation, [&](auto function) -> Epilogues {
      return ActivationBackwardEpilogue<decltype(function)>{function, result.activation.probs,
                                                            result.z, result.gradients};
    });
  }
};

template <class Shape, class T>
void multiply_rows(const Call& call, const RowProduct& product) {
  RowGemm<Shape, T>::run(call, product);
}

}  // namespace moefuse::cuda::sm80
