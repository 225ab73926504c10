#include "api/tensor_reader.hpp"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/error.hpp"

namespace moefuse::api {
namespace {

static_assert(int{Recipe::kFp8Blocks} == MOEFUSE_FP8_BLOCK &&
              int{Recipe::kMxfp8} == MOEFUSE_MXFP8 && int{Recipe::kNvfp4} == MOEFUSE_NVFP4);

// The depth of an FP8 MMA, a block of MXFP8, and a vector of NVFP4.
constexpr int kQuantizedWidthStep = 32;

DType require_integers(const Argument& argument) {
  return require_type(argument, {DType::kInt32, DType::kInt64}, "int32 or int64");
}

DType require_floats(const Argument& argument) {
  return require_type(argument,
                      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64},
                      "a floating type");
}

// Experts may share a weight, but their tiles would race for a shared gradient.
void require_distinct_addresses(const Argument& argument, const ExpertMatrices& matrices) {
  std::vector<void*> sorted(matrices.table, matrices.table + matrices.experts);
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    fail(Fault::kValue, argument.name, ": expected a matrix for each expert, got address ", *twice,
         " twice");
  }
}

void check_host_counts(const Counts& counts, int rows) {
  std::int64_t sum = 0;
  for (int expert = 0; expert < counts.experts; ++expert) {
    if (counts[expert] < 0 || counts[expert] > rows) {
      fail(Fault::kValue, "counts[", expert, "]: expected 0 to ", rows, " (the rows of x), got ",
           counts[expert]);
    }
    sum += counts[expert];
  }
  if (sum > rows) {
    fail(Fault::kValue, "counts: expected a sum of at most ", rows, " (the rows of x), got ", sum);
  }
}

}  // namespace

Recipe read_recipe(const moefuse_recipe& recipe) {
  if (recipe.kind < MOEFUSE_NO_RECIPE || recipe.kind > MOEFUSE_NVFP4) {
    fail(Fault::kValue, "recipe: expected a moefuse_recipe_kind, got ", recipe.kind);
  }
  const bool is_nvfp4 = recipe.kind == MOEFUSE_NVFP4;
  return {static_cast<Recipe::Kind>(recipe.kind), recipe.fp32_scales == 0,
          is_nvfp4 && recipe.no_hadamard == 0, is_nvfp4 && recipe.no_stochastic_rounding == 0};
}

TensorReader::TensorReader(const moefuse_tensor& x, const moefuse_recipe& recipe) {
  const Argument argument{"x", x};
  require_rank(argument, 2, "[R, columns]");
  if (x.shape[0] < 0 || x.shape[0] > kMaxRows) {
    fail(Fault::kValue, "x: expected at most ", kMaxRows, " rows, got ", x.shape[0]);
  }
  batch_.device = read_device(argument);
  batch_.recipe = read_recipe(recipe);
  batch_.rows = static_cast<int>(x.shape[0]);
  batch_.dtype = x.device == kCpuDevice
                     ? require_type(argument, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
                                    "bfloat16, float16 or float32")
                     : require_type(argument, {DType::kBFloat16, DType::kFloat16},
                                    "bfloat16 or float16 on a GPU (cast it, or use autocast)");
}

int TensorReader::width(const Argument& argument, int dimension, const char* name,
                        int copies) const {
  const moefuse_tensor& tensor = argument.tensor;
  const bool is_packed =
      tensor.dtype == MOEFUSE_UINT8 && dimension == (tensor.strides[2] == 1 ? 2 : 1);
  const std::int64_t size =
      std::min<std::int64_t>(tensor.shape[dimension], kMaxExpertStride) * (is_packed ? 2 : 1);
  const int step = copies * (batch_.recipe ? kQuantizedWidthStep : kVectorElements);
  const int most = copies * kMaxWidth;
  if (size < step || size > most || size % step != 0) {
    fail(Fault::kValue, argument.name, ": expected ", name, " to be a multiple of ", step, " from ",
         step, " to ", most,
         batch_.recipe ? concatenate(" under the ", name_of(batch_.recipe.kind), " recipe") : "",
         ", got ", size);
  }
  return static_cast<int>(size / copies);
}

Batch TensorReader::batch(const moefuse_tensor& counts, Extent experts) const {
  const Argument argument{"counts", counts};
  require_rank(argument, 1, "[E]");
  const DType dtype = require_integers(argument);
  const bool on_host = counts.device == kCpuDevice;
  if (!on_host) require_device(argument);

  Batch batch = batch_;
  const void* data = read_data(argument, {experts}, size_of(dtype));
  batch.counts = {data, dtype, counts.strides[0], static_cast<int>(counts.shape[0]), on_host};
  if (on_host) check_host_counts(batch.counts, batch.rows);
  return batch;
}

Matrix TensorReader::matrix(const Argument& argument, Extent rows, Extent columns) const {
  if (!argument.present()) return {};
  require_device(argument);
  require_compute_type(argument);
  void* data = read_data(argument, {rows, columns}, kVectorBytes);
  if (data != nullptr && argument.tensor.strides[1] != 1) {
    fail(Fault::kValue, argument.name, ": expected contiguous rows, got strides ",
         bracketed(argument.tensor.strides, 2));
  }
  return {data, rows.size, columns.size, outer_stride(argument, 0, columns.size, kMaxRowStride)};
}

ExpertMatrices TensorReader::stack(const Argument& argument, Extent experts, Extent rows,
                                   Extent columns) const {
  if (!argument.present()) return {};
  require_device(argument);
  require_compute_type(argument);
  return read_expert_matrices(argument, experts, rows, columns);
}

WeightGradient TensorReader::weight_gradient(const Argument& argument, Extent experts, Extent rows,
                                             Extent columns, bool any_float) const {
  if (!argument.present()) return {};
  require_device(argument);
  if (!any_float) require_compute_type(argument);
  const DType dtype = require_type(argument, {DType::kFloat32, DType::kBFloat16, DType::kFloat16},
                                   "float32, bfloat16 or float16");
  const ExpertMatrices matrices = read_expert_matrices(argument, experts, rows, columns);
  if (matrices.table != nullptr) require_distinct_addresses(argument, matrices);
  return {matrices, dtype};
}

RowScalars TensorReader::row_scalars(const Argument& argument) const {
  if (!argument.present()) return {};
  require_device(argument);
  const DType dtype = require_floats(argument);
  return {read_data(argument, {rows()}, size_of(dtype)), dtype, argument.tensor.strides[0]};
}

SlotValues TensorReader::slot_values(const Argument& argument, Extent top_k,
                                     bool are_integers) const {
  if (!argument.present()) return {};
  require_device(argument);
  const DType dtype = are_integers ? require_integers(argument) : require_floats(argument);
  return {read_data(argument, {{"T", batch_.rows}, top_k}, size_of(dtype)), dtype,
          argument.tensor.strides[0], argument.tensor.strides[1]};
}

Slots TensorReader::slots(std::int64_t top_k, int experts, const Argument& ids,
                          const Argument& probs) const {
  const int tokens = batch_.rows;
  if (top_k < 1 || top_k > kMaxRows / std::max(tokens, 1)) {
    fail(Fault::kValue, "expert_ids: expected at least one slot for each token and at most ",
         kMaxRows, " in all, got ", top_k, " for each of ", tokens);
  }
  const Extent each{"K", static_cast<int>(top_k)};
  return {tokens, each.size, experts, slot_values(ids, each, /*are_integers=*/true),
          slot_values(probs, each)};
}

Batch TensorReader::routed_batch(const Slots& slots, int keys) const {
  Batch batch = batch_;
  batch.rows = batch.slots = slots.count();
  batch.tokens = slots.tokens;
  batch.counts.experts = keys;
  batch.is_routed = true;
  return batch;
}

void TensorReader::check_host_ids(const Slots& slots) const {
  if (batch_.device != kCpuDevice) return;
  for (int token = 0; token < slots.tokens; ++token) {
    for (int k = 0; k < slots.top_k; ++k) {
      const std::int64_t id = slots.expert_ids.integer(token, k);
      if (is_valid_id(id, slots.experts)) continue;
      fail(Fault::kValue, "expert_ids[", token, ", ", k, "]: expected 0 to ", slots.experts - 1,
           ", or -1 or ", slots.experts, " to skip the slot, got ", id);
    }
  }
}

const std::uint64_t* TensorReader::random_key(const moefuse_tensor& key) const {
  const Argument argument{"random_key", key};
  if (!argument.present()) return nullptr;
  return static_cast<const std::uint64_t*>(array(argument, DType::kInt64, 1));
}

void* TensorReader::array(const Argument& argument, DType dtype, std::int64_t size) const {
  const moefuse_tensor& tensor = argument.tensor;
  require_rank(argument, 1, "[values]");
  require_device(argument);
  require_type(argument, {dtype}, name_of(dtype));
  if (tensor.shape[0] != size || (size > 1 && tensor.strides[0] != 1)) {
    fail(Fault::kValue, argument.name, ": expected ", size, " contiguous values, got ",
         tensor.shape[0], " with stride ", tensor.strides[0]);
  }
  const std::size_t alignment = size_of(dtype) == 1 ? kVectorBytes : size_of(dtype);
  return size == 0 ? nullptr : require_aligned(argument, tensor.data, alignment);
}

void TensorReader::require_device(const Argument& argument) const {
  if (argument.tensor.device != batch_.device) {
    fail(Fault::kValue, argument.name, ": expected device ", device_name(batch_.device),
         ", as x, got ", device_name(argument.tensor.device));
  }
}

void TensorReader::require_compute_type(const Argument& argument) const {
  const DType type = type_of(argument);
  if (type != batch_.dtype) {
    fail(Fault::kType, argument.name, ": expected ", name_of(batch_.dtype), ", as x, got ",
         name_of(type));
  }
}

}  // namespace moefuse::api
