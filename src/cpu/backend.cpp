#include "cpu/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "cpu/call.hpp"
#include "cpu/gemms.hpp"
#include "cpu/microscale.hpp"
#include "cpu/quantize.hpp"
#include "cpu/routing.hpp"
#include "cpu/rowwise.hpp"
#include "cpu/sgemm.hpp"
#include "cpu/swizzle.hpp"

namespace moefuse::cpu {
namespace {

constexpr int kMaxThreads = 64;  // as many callers at once as OpenBLAS is built for

// The fused steps run as a GEMM and a pass over its result, with the same roundings as on a GPU.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Batch& batch, int threads)
      : Backend(batch), call_{batch.dtype, batch.recipe.power_of_two, threads, {}, {}} {}

  float* take_row_sum_parts(Arena& /*arena*/, int /*columns*/) const override { return nullptr; }

  [[nodiscard]] const char* configuration(const Weights& /*w*/) const override {
    return "blas, which has one configuration for any number of rows";
  }

  void begin() override { read_counts(batch().counts); }

  void begin(const Routing& routing) override {
    read_counts(sort_slots(routing, batch().counts.experts));
  }

  void combine(const Routing& routing, const Matrix& rows, const Matrix& y) override {
    cpu::combine(call_, routing, rows, y);
  }

  void spread(const Routing& routing, const Matrix& x, const Matrix& rows) override {
    cpu::spread(call_, routing, x, rows);
  }

  void address(const ExchangePlan& plan) override { cpu::address(call_, plan); }

  void unsort(const Routing& routing, const float* first, const float* second,
              const SlotValues& out) override {
    cpu::unsort(routing, first, second, out);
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

  void clear_spare_rows(const Matrix& matrix) override {
    if (!batch().is_routed) cpu::clear_spare_rows(call_, matrix);
  }

  void fill(void* data, std::size_t bytes, std::uint8_t value) override {
    std::memset(data, value, bytes);
  }

  void quantize(const Matrix& x, const BlockCopies& copies) override {
    cpu::quantize(call_, x, copies);
  }

  void quantize(const Quantization& job) override { cpu::quantize(call_, job); }

  void dequantize(const Quantization& job) override {
    cpu::dequantize(call_, job);
    if (job.grouped) clear_spare_rows(job.tensor.stored);
  }

  void linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    cpu::linear(call_, x, w, bias, y);
    clear_spare_rows(y);
  }

  void linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const QuantizedActivation& quantized) override {
    const Matrix product = z ? z : temporary(w.rows());
    const Matrix h = temporary(w.rows() / inputs_of(activation.function));
    linear(x, w, bias, product);
    activate(activation, product, h);
    quantize(h, {quantized.rowwise, {}});
  }

  void linear_activation_backward(const Blocks& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const QuantizedActivationGradients& gradients) override {
    const Matrix dh = temporary(w.rows());
    ActivationGradients plain = static_cast<const ActivationGradients&>(gradients);
    if (gradients.dz_blocks && !plain.dz) plain.dz = temporary(z.columns);
    if (gradients.h_columnwise) plain.h = dh;
    linear(dy, w, {}, dh);
    cpu::activate_backward(call_, activation, z, dh, plain);

    if (gradients.h_columnwise) quantize(plain.h, {{}, gradients.h_columnwise});
    quantize_in_parts(*this, plain.dz, gradients.dz_blocks, gradients.dz_parts);
  }

  void sum_outer_products(const Blocks& dy, const Blocks& x, const WeightGradient& dw) override {
    cpu::sum_outer_products(call_, dy, x, dw);
  }

  void broadcast(const std::vector<ScaleBroadcast>& jobs) override { cpu::broadcast(call_, jobs); }

  void broadcast(const GroupedBroadcast& job, std::int64_t bytes) override {
    cpu::broadcast(call_, job, bytes);
  }

  void measure(const Microscaling& job) override { cpu::measure(call_, job); }

  void quantize(const Microscaling& job) override { cpu::quantize(call_, job); }

  void clear_spare(const MicroscaledTensor& tensor) override {
    const RowTotals& live = call_.before.back();
    const RowTotals room = RowTotals::most(batch().rows, batch().counts.experts);
    auto* values = tensor.values.stored.at<std::uint8_t>(0);
    auto* scales = tensor.scales.stored.at<std::uint8_t>(0);
    std::fill(values + tensor.value_bytes(live), values + tensor.value_bytes(room), 0);
    std::fill(scales + tensor.scale_bytes(live), scales + tensor.scale_bytes(room), 0);
  }

  void expand(const Expansion& job) override { cpu::expand(call_, job); }

  void dequantize(const Expansion& job, bool undo_hadamard) override {
    cpu::dequantize(call_, job, undo_hadamard);
    if (job.source.grouped) clear_spare_rows(job.target.stored);
  }

  void swizzle(const MicroscaledTensor& source, ScaleAtom* target, std::int64_t bytes) override {
    cpu::swizzle(call_, source, target, bytes);
  }

  void pack(const WeightPacking& job) override { cpu::pack(call_, job); }

  void sum_outer_products(const RowsInRuns& dy, const RowsInRuns& x,
                          const WeightGradient& dw) override {
    Call in_runs = call_;
    for (std::size_t expert = 0; expert < in_runs.experts.size(); ++expert) {
      in_runs.experts[expert] = {first_expanded_row(call_.before[expert], /*columnwise=*/true),
                                 round_up(call_.experts[expert].size, kRunValues)};
    }
    cpu::sum_outer_products<Matrix>(in_runs, dy, x, dw);
  }

 private:
  template <class EachCount>
  void read_counts(const EachCount& counts) {
    if (batch().counts.experts == 0) call_.experts = {{0, batch().rows}};
    RowTotals totals{};
    for (int expert = 0; expert < batch().counts.experts; ++expert) {
      const auto count = static_cast<int>(counts[expert]);
      call_.experts.push_back({totals.rows, count});
      call_.before.push_back(totals);
      totals = totals + RowTotals::of_group(count);
    }
    call_.before.push_back(totals);
  }

  // Stands in for a result that the caller does not keep.
  Matrix temporary(int columns) {
    std::unique_ptr<std::byte[]> data(
        new std::byte[size_of(batch().dtype) * batch().rows * columns]);
    return {temporaries_.emplace_back(std::move(data)).get(), batch().rows, columns, columns};
  }

  Call call_;
  std::vector<std::unique_ptr<std::byte[]>> temporaries_;
};

}  // namespace

const DeviceReport& report() {
  static const DeviceReport kReport{
      "CPU", "blas",
      concatenate("threaded FP32 products on ", blas_name(),
                  ", for bfloat16, float16 and float32; "
                  "16-bit outputs and input gradients use a fixed-order kernel; FP8, MXFP8 and "
                  "NVFP4 are widened to FP32")};
  return kReport;
}

std::unique_ptr<Backend> make_backend(const Batch& batch, int threads) {
  const int wanted = threads > 0 ? threads : omp_get_max_threads();
  return std::make_unique<CpuBackend>(batch, std::min(wanted, kMaxThreads));
}

}  // namespace moefuse::cpu
