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
  CpuBackend(const Batch& batch, int threads) : batch_(batch), call_{batch.dtype, threads, {}} {}

  float* take_row_sum_parts(Arena& /*arena*/, int /*columns*/) const override { return nullptr; }

  void begin() override {
    for (int expert = 0, row = 0; expert < batch_.counts.experts; ++expert) {
      call_.experts.push_back({row, static_cast<int>(batch_.counts[expert])});
      row = call_.live_rows();
    }
  }

  void linear(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
              const Matrix& y) override {
    cpu::linear(call_, x, w, bias, y);
  }

  void linear_activation(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    const Matrix product = z ? z : temporary(w.rows());
    linear(x, w, bias, product);
    activate(activation, product, h);
  }

  void linear_activation_backward(const Matrix& dy, const ExpertMatrices& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    const Matrix dh = gradients.h ? gradients.h : temporary(w.rows());
    linear(dy, w, {}, dh);
    activate_backward(call_, activation, z, dh, gradients);
  }

  void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) override {
    cpu::activate(call_, activation, z, h);
  }

  void sum_outer_products(const Matrix& left, const Matrix& right,
                          const ExpertMatrices& out) override {
    cpu::sum_outer_products(call_, left, right, out);
  }

  void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) override {
    cpu::sum_rows(call_, dy, scale, out);
  }

  void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) override {
    cpu::dot_rows(call_, dy, bias, out);
  }

 private:
  // Stands in for a product that the caller does not keep. Valid until the next one.
  Matrix temporary(int columns) {
    temporary_.reset(new std::byte[size_of(batch_.dtype) * batch_.rows * columns]);
    return {temporary_.get(), batch_.rows, columns, columns};
  }

  Batch batch_;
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
