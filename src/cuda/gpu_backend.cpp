#include "cuda/gpu_backend.hpp"

#include <stdexcept>

#include "core/integers.hpp"
#include "cuda/address_table.hpp"
#include "cuda/microscale.hpp"
#include "cuda/plan.hpp"
#include "cuda/quantize.hpp"
#include "cuda/rowwise.hpp"
#include "cuda/swizzle.hpp"

namespace moefuse::cuda {
namespace {

int slabs(int columns) { return ceil_div(columns, kSlabColumns); }

}  // namespace

GpuBackend::GpuBackend(const Batch& batch, Arena& arena, const Queue& queue)
    : Backend(batch), call_{queue, batch.dtype,     batch.rows,  batch.recipe.power_of_two,
                            {},    batch.is_routed, batch.tokens} {
  const int experts = batch.counts.experts;
  for (void**& table : tables_) table = arena.take<void*>(larger(experts, batch.stacked));
  if (experts == 0) return;
  call_.plan = {arena.take<ExpertStart>(experts + 1), arena.take<int>(experts), experts};
  work_counters_ = arena.take<int>(kWorkCounters);
  if (batch.is_routed) sort_ = SlotSort::take(arena, batch);
}

float* GpuBackend::take_row_sum_parts(Arena& arena, int columns) const {
  return arena.take<float>(static_cast<std::size_t>(slabs(columns)) * batch().rows);
}

void GpuBackend::begin() {
  scope_.emplace(batch().device);
  if (call_.plan.experts > 0) make_plan(call_, batch().counts, work_counters_);
}

void GpuBackend::begin(const Routing& routing) {
  scope_.emplace(batch().device);
  sort_and_plan(call_, sort_, routing, work_counters_);
}

void GpuBackend::combine(const Routing& routing, const Matrix& rows, const Matrix& y) {
  cuda::combine(call_, routing, rows, y);
}

void GpuBackend::spread(const Routing& routing, const Matrix& x, const Matrix& rows) {
  cuda::spread(call_, routing, x, rows);
}

void GpuBackend::address(const ExchangePlan& plan) { cuda::address(call_, plan); }

void GpuBackend::unsort(const Routing& routing, const float* first, const float* second,
                        const SlotValues& out) {
  cuda::unsort(call_, routing, first, second, out);
}

void GpuBackend::activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) {
  cuda::activate(call_, activation, z, h);
}

void GpuBackend::activate_backward(const ScaledActivation& activation, const Matrix& z,
                                   const Matrix& dh, const Matrix& dz, const RowScalars& dprobs) {
  cuda::activate_backward(call_, activation, z, dh, dz, dprobs);
}

void GpuBackend::sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) {
  cuda::sum_rows(call_, dy, scale, out);
}

void GpuBackend::dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) {
  cuda::dot_rows(call_, dy, bias, out);
}

void GpuBackend::clear_spare_rows(const Matrix& matrix) {
  if (call_.to_clear(matrix)) cuda::clear_spare_rows(call_, matrix);
}

void GpuBackend::fill(void* data, std::size_t bytes, std::uint8_t value) {
  check(cudaMemsetAsync(data, value, bytes, call_.queue.stream), "filling memory");
}

template <class Job>
Job GpuBackend::with_tensor_on_device(Job job) const {
  job.tensor = with_table_on_device(call_.queue, job.tensor, tables_[0]);
  return job;
}

void GpuBackend::quantize(const Matrix& x, const BlockCopies& copies) {
  cuda::quantize(call_, x, copies);
}

void GpuBackend::quantize(const Quantization& job) {
  cuda::quantize(call_, with_tensor_on_device(job));
}

void GpuBackend::dequantize(const Quantization& job) { cuda::dequantize(call_, job); }

void GpuBackend::broadcast(const std::vector<ScaleBroadcast>& jobs) {
  cuda::broadcast(call_, jobs);
}

void GpuBackend::broadcast(const GroupedBroadcast& job, std::int64_t bytes) {
  cuda::broadcast(call_, job, bytes);
}

void GpuBackend::measure(const Microscaling& job) {
  cuda::measure(call_, with_tensor_on_device(job));
}

void GpuBackend::quantize(const Microscaling& job) {
  cuda::quantize(call_, with_tensor_on_device(job));
}

void GpuBackend::clear_spare(const MicroscaledTensor& tensor) { cuda::clear_spare(call_, tensor); }

void GpuBackend::expand(const Expansion& job) {
  Expansion ready = job;
  ready.source.values = with_table_on_device(call_.queue, job.source.values, tables_[0]);
  ready.source.scales = with_table_on_device(call_.queue, job.source.scales, tables_[1]);
  cuda::expand(call_, ready);
}

void GpuBackend::dequantize(const Expansion& job, bool undo_hadamard) {
  cuda::dequantize(call_, job, undo_hadamard);
}

void GpuBackend::swizzle(const MicroscaledTensor& source, ScaleAtom* target, std::int64_t bytes) {
  cuda::swizzle(call_, source, target, bytes);
}

void GpuBackend::pack(const WeightPacking& job) { cuda::pack(call_, job); }

Weights GpuBackend::on_device(Weights weights) const {
  for (int part = 0; part < weights.part_count(); ++part) {
    weights.parts[part] = with_table_on_device(call_.queue, weights.parts[part], tables_[part]);
  }
  return weights;
}

WeightGradient GpuBackend::on_device(WeightGradient gradient) const {
  gradient.matrices = with_table_on_device(call_.queue, gradient.matrices, tables_[0]);
  return gradient;
}

int* GpuBackend::next_counter() {
  if (counters_used_ == kWorkCounters) throw std::logic_error("more GEMMs than work counters");
  return work_counters_ + counters_used_++;
}

void GpuBackend::finish_dprobs(const ActivationGradients& gradients, int columns) const {
  if (!gradients.dprobs) return;
  add_parts(call_, gradients.dprobs_parts, slabs(columns), batch().rows, gradients.dprobs);
}

}  // namespace moefuse::cuda
