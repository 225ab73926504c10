// From run-time values to the types that kernels are instantiated on.
#pragma once

#include <type_traits>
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

// The same for a quantizer's input, which may be FP32.
template <class Visitor>
void visit_any_element(DType dtype, Visitor visit) {
  dtype == DType::kFloat32 ? visit(float{}) : visit_element(dtype, visit);
}

// Calls `visit` with a constant that says whether a matrix of T is gathered. Only a layer's are.
template <class T, class Visitor>
void visit_gathered(const Matrix& matrix, Visitor visit) {
  matrix.tokens != nullptr ? visit(std::bool_constant<sizeof(T) == 2>{}) : visit(std::false_type{});
}

// Calls `visit` with the activation's VectorActivation.
template <class T, class Visitor>
auto visit_activation_of(const ScaledActivation& activation, Visitor visit) {
  const GateLayout layout = activation.layout;
  const auto visit_function = [&](auto function) {
    using Function = decltype(function);
    if constexpr (Function::kInputs == 2) {
      if (layout.run == 1) return visit(VectorActivation<T, Function, true>(function, layout));
    }
    return visit(VectorActivation<T, Function, false>(function, layout));
  };
  return std::visit(visit_function, activation.function);
}

template <class Visitor>
void visit_activation(DType dtype, const ScaledActivation& activation, Visitor visit) {
  visit_element(dtype,
                [&](auto element) { visit_activation_of<decltype(element)>(activation, visit); });
}

}  // namespace moefuse::cuda
