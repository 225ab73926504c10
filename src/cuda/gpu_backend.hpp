// The steps that all GPUs share. A family of kernels adds the GEMMs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/arena.hpp"
#include "cuda/call.hpp"
#include "cuda/routing.hpp"
#include "cuda/runtime.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda {

class GpuBackend : public Backend {
 public:
  GpuBackend(const Batch& batch, Arena& arena, const Queue& queue);

  float* take_row_sum_parts(Arena& arena, int columns) const final;
  void begin() final;

  void begin(const Routing& routing) final;
  void combine(const Routing& routing, const Matrix& rows, const Matrix& y) final;
  void spread(const Routing& routing, const Matrix& x, const Matrix& rows) final;
  void address(const ExchangePlan& plan) final;
  void unsort(const Routing& routing, const float* first, const float* second,
              const SlotValues& out) final;

  void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) final;
  void activate_backward(const ScaledActivation& activation, const Matrix& z, const Matrix& dh,
                         const Matrix& dz, const RowScalars& dprobs) final;
  void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) final;
  void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) final;
  void clear_spare_rows(const Matrix& matrix) final;
  void fill(void* data, std::size_t bytes, std::uint8_t value) final;

  void quantize(const Matrix& x, const BlockCopies& copies) final;
  void quantize(const Quantization& job) final;
  void dequantize(const Quantization& job) final;
  void broadcast(const std::vector<ScaleBroadcast>& jobs) final;
  void broadcast(const GroupedBroadcast& job, std::int64_t bytes) final;

  void measure(const Microscaling& job) final;
  void quantize(const Microscaling& job) final;
  void clear_spare(const MicroscaledTensor& tensor) final;
  void expand(const Expansion& job) final;
  void dequantize(const Expansion& job, bool undo_hadamard) final;
  void swizzle(const MicroscaledTensor& source, ScaleAtom* target, std::int64_t bytes) final;
  void pack(const WeightPacking& job) final;

 protected:
  // The values and the scales of weights in two parts.
  static constexpr int kTables = 2 * Weights::kMostParts;

  [[nodiscard]] const Call& call() const { return call_; }

  // Room on the device for an address for each expert. The steps of a call run one after the other,
  // so each may reuse them.
  [[nodiscard]] void** table(int index) const { return tables_[index]; }

  // The same, with its addresses on the device if it is discrete.
  [[nodiscard]] Weights on_device(Weights weights) const;
  [[nodiscard]] WeightGradient on_device(WeightGradient gradient) const;

  // Zero until a kernel counts on it.
  int* next_counter();

  void finish_dprobs(const ActivationGradients& gradients, int columns) const;

 private:
  template <class Job>
  Job with_tensor_on_device(Job job) const;

  Call call_;
  SlotSort sort_;
  void** tables_[kTables] = {};
  int* work_counters_ = nullptr;
  int counters_used_ = 0;
  std::optional<DeviceScope> scope_;
};

}  // namespace moefuse::cuda
