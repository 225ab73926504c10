// From what is to become of a RowProduct to the epilogue that a kernel picks at run time.
#pragma once

#include <utility>
#include <variant>

#include "cuda/activation_epilogues.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/sm80/gemms.hpp"
#include "cuda/sm80/tile_finisher.cuh"
#include "cuda/store_epilogues.cuh"

namespace moefuse::cuda::sm80 {

inline ColumnBoxes column_boxes(const RowProduct& product) {
  const int columns = product.w.weights.rows();
  const auto* activated = std::get_if<ToActivation>(&product.result);
  return activated != nullptr ? boxes_of_z(columns, activated->activation) : ColumnBoxes(columns);
}

template <class T>
class RowEpilogues {
  // All that visit_activation_of() gives, and a zipped form without a gate, which it never does.
  template <class... Functions>
  static auto one_of(std::variant<Functions...>)
      -> OneOf<StoreEpilogue, ActivationEpilogue<VectorActivation<T, Functions, false>>...,
               ActivationEpilogue<VectorActivation<T, Functions, true>>...,
               ActivationBackwardEpilogue<VectorActivation<T, Functions, false>>...,
               ActivationBackwardEpilogue<VectorActivation<T, Functions, true>>...>;

 public:
  using Any = decltype(one_of(std::declval<ActivationFunction>()));

  static Any of(const RowProduct& product) {
    return std::visit([&](const auto& result) { return to(result, column_boxes(product)); },
                      product.result);
  }

 private:
  static Any to(const ToMatrix& result, const ColumnBoxes& /*boxes*/) {
    return StoreEpilogue{{result.y}};
  }

  static Any to(const ToActivation& result, const ColumnBoxes& boxes) {
    return visit_activation_of<T>(result.activation, [&](auto function) -> Any {
      return ActivationEpilogue<decltype(function)>{function, boxes, result.activation.probs,
                                                    result.z, result.h};
    });
  }

  static Any to(const ToActivationGradients& result, const ColumnBoxes& /*boxes*/) {
    return visit_activation_of<T>(result.activation, [&](auto function) -> Any {
      return ActivationBackwardEpilogue<decltype(function)>{function, result.activation.probs,
                                                            result.z, result.gradients};
    });
  }
};

}  // namespace moefuse::cuda::sm80
