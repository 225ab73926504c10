#include "cuda/backend.hpp"

#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "core/error.hpp"
#include "core/integers.hpp"
#include "cuda/address_table.hpp"
#include "cuda/call.hpp"
#include "cuda/kernel_choice.hpp"
#include "cuda/plan.hpp"
#include "cuda/quantize.hpp"
#include "cuda/rowwise.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/weight_locator.hpp"

namespace moefuse::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Batch& batch, Arena& arena, cudaStream_t stream)
      : Backend(batch), call_{{batch.device, stream}, batch.dtype, batch.recipe.power_of_two, {}} {
    const int experts = batch.counts.experts;
    for (void**& table : tables_) table = arena.take<void*>(larger(experts, batch.stacked));
    if (experts == 0) return;
    call_.plan = {arena.take<ExpertStart>(experts + 1), arena.take<int>(experts), experts};
    work_counters_ = arena.take<int>(kWorkCounters);
  }

  float* take_row_sum_parts(Arena& arena, int columns) const override {
    return arena.take<float>(static_cast<std::size_t>(slabs(columns)) * batch().rows);
  }

  void begin() override {
    scope_.emplace(batch().device);
    if (call_.plan.experts > 0) make_plan(call_.queue, batch(), call_.plan, work_counters_);
  }

  void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    sm90::linear(call_, next_counter(), x, on_device(w), bias, y);
  }

  void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    sm90::linear_activation(call_, next_counter(), x, on_device(w), bias, activation, z, h);
  }

  void linear_activation_backward(const Matrix& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    sm90::linear_activation_backward(call_, next_counter(), dy, on_device(w), activation, z,
                                     gradients);
    finish_dprobs(gradients, w.rows());
  }

  void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) override {
    cuda::activate(call_, activation, z, h);
  }

  void activate_backward(const ScaledActivation& activation, const Matrix& z, const Matrix& dh,
                         const Matrix& dz, const RowScalars& dprobs) override {
    cuda::activate_backward(call_, activation, z, dh, dz, dprobs);
  }

  void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) override {
    sm90::sum_outer_products(call_, next_counter(), dy, x, on_device(dw));
  }

  void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) override {
    cuda::sum_rows(call_, dy, scale, out);
  }

  void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) override {
    cuda::dot_rows(call_, dy, bias, out);
  }

  void clear_spare_rows(const Matrix& matrix) override { cuda::clear_spare_rows(call_, matrix); }

  void clear(void* data, std::size_t bytes) override {
    check(cudaMemsetAsync(data, 0, bytes, call_.queue.stream), "clearing memory");
  }

  void quantize(const Matrix& x, const BlockCopies& copies) override {
    cuda::quantize(call_, x, copies);
  }

  void quantize(const Quantization& job) override { cuda::quantize(call_, on_device(job)); }

  void dequantize(const Quantization& job) override { cuda::dequantize(call_, job); }

  void linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    sm90::linear(call_, next_counter(), x, on_device(w), bias, y);
  }

  void linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Blocks& h_rowwise) override {
    sm90::linear_activation(call_, next_counter(), x, on_device(w), bias, activation, z, h_rowwise);
  }

  void linear_activation_backward(const Blocks& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const QuantizedActivationGradients& gradients) override {
    sm90::linear_activation_backward(call_, next_counter(), dy, on_device(w), activation, z,
                                     gradients);
    finish_dprobs(gradients, w.rows());
  }

  void sum_outer_products(const Blocks& dy, const Blocks& x, const WeightGradient& dw) override {
    sm90::sum_outer_products(call_, next_counter(), dy, x, on_device(dw));
  }

 private:
  static int slabs(int columns) { return ceil_div(columns, kSlabColumns); }

  void finish_dprobs(const ActivationGradients& gradients, int columns) const {
    if (!gradients.dprobs) return;
    add_parts(call_, gradients.dprobs_parts, slabs(columns), batch().rows, gradients.dprobs);
  }

  // The steps of a call run one after the other, so each may reuse the tables.
  Weights on_device(Weights weights) {
    if (call_.plan.experts <= sm90::WeightLocator::kMostCarriedAddresses) return weights;
    for (int part = 0; part < weights.part_count(); ++part) {
      weights.parts[part] = with_table_on_device(call_.queue, weights.parts[part], tables_[part]);
    }
    return weights;
  }

  WeightGradient on_device(WeightGradient gradient) {
    gradient.matrices = with_table_on_device(call_.queue, gradient.matrices, tables_[0]);
    return gradient;
  }

  Quantization on_device(Quantization job) {
    job.tensor = with_table_on_device(call_.queue, job.tensor, tables_[0]);
    return job;
  }

  int* next_counter() {
    if (counters_used_ == kWorkCounters) throw std::logic_error("more GEMMs than work counters");
    return work_counters_ + counters_used_++;
  }

  Call call_;
  void** tables_[Weights::kMostParts] = {};
  int* work_counters_ = nullptr;
  int counters_used_ = 0;
  std::optional<DeviceScope> scope_;
};

DeviceReport examine(int device) {
  cudaDeviceProp properties{};
  const cudaError_t status = cudaGetDeviceProperties(&properties, device);
  if (status == cudaSuccess) {
    return choose_kernels(properties.name, properties.major, properties.minor);
  }
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0) {
    return {"", "", "this machine has no NVIDIA driver"};
  }
  return {"", "",
          concatenate("CUDA ", CUDART_VERSION / 1000, " cannot open it (",
                      cudaGetErrorString(status), ")")};
}

}  // namespace

const DeviceReport& report(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceReport> by_device;
  const std::scoped_lock lock(mutex);
  const auto known = by_device.find(device);
  return known != by_device.end() ? known->second : by_device[device] = examine(device);
}

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, void* stream) {
  const DeviceReport& device = report(batch.device);
  if (device.kernels.empty()) refuse_device(batch.device, device);
  return std::make_unique<CudaBackend>(batch, arena, static_cast<cudaStream_t>(stream));
}

}  // namespace moefuse::cuda
