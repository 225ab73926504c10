// The steps of layers/backend.hpp that are no GEMM. They are bound by memory and suit any GPU.
#pragma once

#include "core/views.hpp"
#include "cuda/call.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda {

void activate(const Call& call, const ScaledActivation& activation, const Matrix& z,
              const Matrix& h);

void activate_backward(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& dh, const Matrix& dz, const RowScalars& dprobs);

void clear_spare_rows(const Call& call, const Matrix& matrix);

void sum_rows(const Call& call, const Matrix& dy, const RowScalars& scale, const Matrix& out);

void dot_rows(const Call& call, const Matrix& dy, const Matrix& bias, const RowScalars& out);

// out[r] = the sum of column r of `parts`, [part_count, rows]. Spare rows become zero.
void add_parts(const Call& call, const float* parts, int part_count, int rows,
               const RowScalars& out);

}  // namespace moefuse::cuda
