#pragma once

#include <cstdint>

#include "api/checks.hpp"
#include "core/blocks.hpp"
#include "core/views.hpp"
#include "layers/routing.hpp"
#include "moefuse/moefuse.h"
#include "numerics/microscaled_layout.hpp"

namespace moefuse::api {

Recipe read_recipe(const moefuse_recipe& recipe);

constexpr DType element_type(Microformat format) {
  return format == Microformat::kMxfp8 ? DType::kFloat8 : DType::kUInt8;
}

// A weight, and what comes with it if it is quantized.
struct WeightArguments {
  Argument values;
  Argument scales;
  Argument amax;
};

// Of what TensorReader::kept() reads, for each 128 x 128 values.
constexpr int kept_block_bytes(Microformat format) {
  constexpr int kValues = kBlockSize * kBlockSize;
  return kValues / values_per_byte(format) + kValues / block_size(format);
}

// Turns the tensors of one call into views, checking each against x. An absent tensor gives an
// absent view.
class TensorReader {
 public:
  explicit TensorReader(const moefuse_tensor& x, const moefuse_recipe& recipe = {});
  explicit TensorReader(const Batch& batch) : batch_(batch) {}

  // The dimension holds `copies` times the width. NVFP4 has two values in each byte.
  [[nodiscard]] int width(const Argument& argument, int dimension, const char* name,
                          int copies = 1) const;

  [[nodiscard]] Extent rows() const { return {"R", batch_.rows}; }

  [[nodiscard]] const Batch& batch_without_experts() const { return batch_; }
  [[nodiscard]] Batch batch(const moefuse_tensor& counts, Extent experts) const;
  [[nodiscard]] Matrix matrix(const Argument& argument, Extent rows, Extent columns) const;
  [[nodiscard]] ExpertMatrices stack(const Argument& argument, Extent experts, Extent rows,
                                     Extent columns) const;
  // In one part, which is quantized if it has scales.
  [[nodiscard]] Weights weights(const WeightArguments& weight, Extent experts, Extent rows,
                                Extent columns) const;
  // In the compute type unless `any_float`.
  [[nodiscard]] WeightGradient weight_gradient(const Argument& argument, Extent experts,
                                               Extent rows, Extent columns,
                                               bool any_float = false) const;
  [[nodiscard]] RowScalars row_scalars(const Argument& argument) const;
  // [T, K], where the tokens are the rows of x.
  [[nodiscard]] SlotValues slot_values(const Argument& argument, Extent top_k,
                                       bool are_integers = false) const;
  [[nodiscard]] Slots slots(std::int64_t top_k, int experts, const Argument& ids,
                            const Argument& probs) const;
  // With a row for each slot, which are sorted by so many keys.
  [[nodiscard]] Batch routed_batch(const Slots& slots, int keys) const;
  // Ids on the CPU. A query leaves this out, as it would read them all a second time.
  void check_host_ids(const Slots& slots) const;
  // Of `parts` matrices side by side, each `columns` wide.
  [[nodiscard]] Blocks blocks(const Argument& argument, Extent experts, int columns,
                              int parts = 1) const;
  // The columnwise copy of a matrix under a microscaling recipe.
  [[nodiscard]] MicroscaledTensor kept(const Argument& argument, Extent experts, int columns) const;
  // Contiguous ones, which may be empty.
  [[nodiscard]] ExpertMatrices byte_matrices(const Argument& argument, DType dtype, Extent experts,
                                             Extent rows, Extent columns) const;
  // Those of a stack like `tensor`.
  [[nodiscard]] ExpertMatrices microscales(const Argument& argument,
                                           const MicroscaledTensor& tensor, Extent experts) const;
  [[nodiscard]] const std::uint64_t* random_key(const moefuse_tensor& key) const;
  // The data of a contiguous vector.
  [[nodiscard]] void* array(const Argument& argument, DType dtype, std::int64_t size) const;

 private:
  void require_device(const Argument& argument) const;
  void require_compute_type(const Argument& argument) const;
  void require_recipe(const Argument& argument, Recipe::Kind kind) const;

  [[nodiscard]] Weights fp8_weights(const WeightArguments& weight, Extent experts, Extent rows,
                                    Extent columns) const;
  [[nodiscard]] Weights microscaled_weights(const WeightArguments& weight, Extent experts,
                                            Extent rows, Extent columns) const;

  Batch batch_;
};

}  // namespace moefuse::api
