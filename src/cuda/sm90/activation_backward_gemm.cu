#include "cuda/activation_epilogues.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation_backward(const Call& call, int* next_work, const Matrix& dy,
                                const Weights& w, const ScaledActivation& activation,
                                const Matrix& z, const ActivationGradients& gradients) {
  visit_activation(call.dtype, activation, [&](auto function) {
    using Function = decltype(function);
    using Epilogue = ActivationBackwardEpilogue<Function, /*kRounds=*/1>;
    multiply_rows<typename Function::Element>(call, next_work, dy, w, ColumnBoxes(w.rows()), {},
                                              Epilogue{function, activation.probs, z, gradients},
                                              {});
  });
}

}  // namespace moefuse::cuda::sm90
