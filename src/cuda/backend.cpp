#include "cuda/backend.hpp"

#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "core/error.hpp"
#include "core/integers.hpp"
#include "cuda/call.hpp"
#include "cuda/kernel_choice.hpp"
#include "cuda/plan.hpp"
#include "cuda/rowwise.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/gemms.hpp"

namespace moefuse::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Batch& batch, Arena& arena, cudaStream_t stream)
      : batch_(batch),
        call_{{batch.device, stream},
              batch.dtype,
              {arena.take<ExpertStart>(batch.counts.experts + 1),
               arena.take<int>(batch.counts.experts), batch.counts.experts}},
        work_counters_(arena.take<int>(kWorkCounters)) {}

  float* take_row_sum_parts(Arena& arena, int columns) const override {
    return arena.take<float>(static_cast<std::size_t>(slabs(columns)) * batch_.rows);
  }

  void begin() override {
    scope_.emplace(batch_.device);
    make_plan(call_.queue, batch_, call_.plan, work_counters_);
  }

  void linear(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
              const Matrix& y) override {
    sm90::linear(call_, next_counter(), x, w, bias, y);
  }

  void linear_activation(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    sm90::linear_activation(call_, next_counter(), x, w, bias, activation, z, h);
  }

  void linear_activation_backward(const Matrix& dy, const ExpertMatrices& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    sm90::linear_activation_backward(call_, next_counter(), dy, w, activation, z, gradients);
    if (gradients.dprobs) {
      add_parts(call_, gradients.dprobs_parts, slabs(w.rows()), dy.rows, gradients.dprobs);
    }
  }

  void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) override {
    cuda::activate(call_, activation, z, h);
  }

  void sum_outer_products(const Matrix& left, const Matrix& right,
                          const ExpertMatrices& out) override {
    sm90::sum_outer_products(call_, next_counter(), left, right, out);
  }

  void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) override {
    cuda::sum_rows(call_, dy, scale, out);
  }

  void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) override {
    cuda::dot_rows(call_, dy, bias, out);
  }

 private:
  static int slabs(int columns) { return ceil_div(columns, kSlabColumns); }

  int* next_counter() {
    if (counters_used_ == kWorkCounters) throw std::logic_error("more GEMMs than work counters");
    return work_counters_ + counters_used_++;
  }

  Batch batch_;
  Call call_;
  int* work_counters_;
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
