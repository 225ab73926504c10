#include "cuda/dispatch.cuh"
#include "cuda/epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation(const Call& call, int* next_work, const Matrix& x, const ExpertMatrices& w,
                       const Bias& bias, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& h) {
  const ColumnBoxes boxes(w.rows(), activation.function.layout);
  visit_vector_glu(call.dtype, activation.function, [&](auto glu) {
    using Glu = decltype(glu);
    multiply_rows<typename Glu::Element>(call, next_work, x, w, boxes, bias,
                                         GluEpilogue<Glu>{glu, boxes, activation.probs, z, h}, z);
  });
}

}  // namespace moefuse::cuda::sm90
