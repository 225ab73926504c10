// From run-time values to the types that kernels are instantiated on.
#pragma once

#include "core/views.hpp"
#include "cuda/glu.cuh"
#include "numerics/activations.hpp"
#include "numerics/floats.hpp"

namespace moefuse::cuda {

// Calls `visit` with a value of the compute type.
template <class Visitor>
void visit_element(DType dtype, Visitor visit) {
  dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

// Calls `visit` with the activation's VectorGlu.
template <class Visitor>
void visit_vector_glu(DType dtype, const Activation& activation, Visitor visit) {
  visit_element(dtype, [&](auto element) {
    using T = decltype(element);
    visit_glu(activation, [&](auto function) {
      if (activation.layout.run == 1) {
        visit(VectorGlu<T, decltype(function), true>(function, activation.layout));
      } else {
        visit(VectorGlu<T, decltype(function), false>(function, activation.layout));
      }
    });
  });
}

}  // namespace moefuse::cuda
