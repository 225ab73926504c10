#include "cpu/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <cstddef>

#include "core/error.hpp"
#include "cpu/call.hpp"
#include "cpu/gemms.hpp"
#include "cpu/rowwise.hpp"
#include "cpu/sgemm.hpp"

namespace moefuse::cpu {
namespace {

constexpr int kMaxThreads = 64;  // as many callers at once as OpenBLAS is built for

// The fused steps run as a GEMM and a pass over its result, with the same roundings as on a GPU.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Batch& batch, int threads) : Backend(batch), call_{batch.dtype, threads, {}} {}

  float* take_row_sum_parts(Arena& /*arena*/, int /*columns*/) const override { return nullptr; }

  void begin() override {
    if (batch().counts.experts == 0) call_.experts = {{0, batch().rows}};
    for (int expert = 0, row = 0; expert < batch().counts.experts; ++expert) {
      call_.experts.push_back({row, static_cast<int>(batch().counts[expert])});
      row = call_.live_rows();
    }
  }

  void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    cpu::linear(call_, x, w, bias, y);
    clear_spare_rows(y);
  }

  void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    const Matrix product = z ? z : temporary(w.rows());
    linear(x, w, bias, product);
    activate(activation, product, h);
  }

  void linear_activation_backward(const Matrix& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    const Matrix dh = gradients.h ? gradients.h : temporary(w.rows());
    linear(dy, w, {}, dh);
    cpu::activate_backward(call_, activation, z, dh, gradients);
  }

  void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) override {
    cpu::activate(call_, activation, z, h);
  }

  void activate_backward(const ScaledActivation& activation, const Matrix& z, const Matrix& dh,
                         const Matrix& dz, const RowScalars& dprobs) override {
    cpu::activate_backward(call_, activation, z, dh, {dz, {}, dprobs});
  }

  void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) override {
    cpu::sum_outer_products(call_, dy, x, dw);
  }

  void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) override {
    cpu::sum_rows(call_, dy, scale, out);
  }

  void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) override {
    cpu::dot_rows(call_, dy, bias, out);
  }

  void clear_spare_rows(const Matrix& matrix) override { cpu::clear_spare_rows(call_, matrix); }

 private:
  // Stands in for a product that the caller does not keep. Valid until the next one.
  Matrix temporary(int columns) {
    temporary_.reset(new std::byte[size_of(batch().dtype) * batch().rows * columns]);
    return {temporary_.get(), batch().rows, columns, columns};
  }

  Call call_;
  std::unique_ptr<std::byte[]> temporary_;
};

}  // namespace

const DeviceReport& report() {
  static const DeviceReport kReport{
      "CPU", "blas",
      concatenate("threaded FP32 products on ", blas_name(),
                  ", for bfloat16, float16 and float32; "
                  "16-bit outputs and input gradients use a fixed-order kernel")};
  return kReport;
}

std::unique_ptr<Backend> make_backend(const Batch& batch, int threads) {
  const int wanted = threads > 0 ? threads : omp_get_max_threads();
  return std::make_unique<CpuBackend>(batch, std::min(wanted, kMaxThreads));
}

}  // namespace moefuse::cpu
