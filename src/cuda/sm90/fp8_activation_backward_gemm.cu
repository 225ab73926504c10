#include "cuda/dispatch.cuh"
#include "cuda/quantizing_epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation_backward(const Call& call, int* next_work, const Blocks& dy,
                                const Weights& w, const ScaledActivation& activation,
                                const Matrix& z, const QuantizedActivationGradients& gradients) {
  visit_activation(call.dtype, activation, [&](auto function) {
    using Function = decltype(function);
    const QuantizingBackwardEpilogue<Function> epilogue{
        {function, activation.probs, z, gradients},
        gradients.dz_blocks,
        gradients.h_columnwise,
        GradientBlocks(activation.layout, Function::kGated, gradients.dz_parts),
        call.power_of_two};
    multiply_rows<typename Function::Element>(call, next_work, dy, w, ColumnBoxes(w.rows()), {},
                                              epilogue, {});
  });
}

}  // namespace moefuse::cuda::sm90
