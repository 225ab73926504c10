#include "cuda/dispatch.cuh"
#include "cuda/epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation_backward(const Call& call, int* next_work, const Matrix& dy,
                                const ExpertMatrices& w, const ScaledActivation& activation,
                                const Matrix& z, const ActivationGradients& gradients) {
  visit_vector_glu(call.dtype, activation.function, [&](auto glu) {
    using Glu = decltype(glu);
    multiply_rows<typename Glu::Element>(
        call, next_work, dy, w, ColumnBoxes(w.rows()), {},
        GluBackwardEpilogue<Glu>{glu, activation.probs, z, gradients}, {});
  });
}

}  // namespace moefuse::cuda::sm90
