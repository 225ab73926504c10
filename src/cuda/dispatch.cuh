// From run-time values to the types that kernels are instantiated on.
#pragma once

#include <variant>

#include "core/views.hpp"
#include "cuda/vector_activation.cuh"
#include "layers/backend.hpp"
#include "numerics/activations.hpp"
#include "numerics/floats.hpp"

namespace moefuse::cuda {

// Calls `visit` with a value of the compute type.
template <class Visitor>
void visit_element(DType dtype, Visitor visit) {
  dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

// Calls `visit` with the activation's VectorActivation.
template <class Visitor>
void visit_activation(DType dtype, const ScaledActivation& activation, Visitor visit) {
  const GateLayout layout = activation.layout;
  const auto visit_function = [&](auto function) {
    visit_element(dtype, [&](auto element) {
      using T = decltype(element);
      using Function = decltype(function);
      if constexpr (Function::kInputs == 2) {
        if (layout.run == 1) return visit(VectorActivation<T, Function, true>(function, layout));
      }
      visit(VectorActivation<T, Function, false>(function, layout));
    });
  };
  std::visit(visit_function, activation.function);
}

}  // namespace moefuse::cuda
