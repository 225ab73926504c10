// The arguments of the entries for quantized tensors, checked and turned into views.
#pragma once

#include <cstddef>
#include <cstdint>

#include "api/tensor_reader.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {

// A tensor of `matrices` times [rows, columns], or with counts one whose groups are a batch's.
struct QuantizedShape {
  QuantizedShape(const Batch& without_counts, const moefuse_tensor& counts, std::int64_t matrices,
                 std::int64_t rows, std::int64_t columns);

  // That of the tensor's arrays, given the size of some groups.
  template <class Size>
  [[nodiscard]] std::int64_t total(Size size_of_groups) const {
    return matrices.size * size_of_groups(totals);
  }

  [[nodiscard]] int groups() const { return grouped ? batch.counts.experts : matrices.size; }

  Batch batch;
  Extent matrices;
  Extent rows;
  Extent columns;
  bool grouped;
  RowTotals totals;  // of a matrix, or with counts the most that they can be
};

enum class Direction { kQuantize, kDequantize, kEither };

// One of the two jobs has a tensor, unless it is empty.
struct QuantizationArguments {
  QuantizationArguments(const moefuse_quantization& source, Direction direction);

  [[nodiscard]] const MicroscaledCopy& copy() const {
    return microscaling.copies[columnwise ? Microscaling::kColumnwise : Microscaling::kRowwise];
  }

  QuantizedShape shape;
  bool columnwise;
  Quantization fp8;
  Microscaling microscaling;
  std::size_t fp8_scale_bytes = 0;

 private:
  void read_fp8(const moefuse_quantization& source, const ExpertMatrices& tensor);
  void read_microscaled(const moefuse_quantization& source, const ExpertMatrices& tensor,
                        Direction direction);
};

struct ScaleConversionArguments {
  explicit ScaleConversionArguments(const moefuse_scale_conversion& source);

  QuantizedShape shape;
  bool is_fp8 = false;
  QuantizedLayout fp8_layout{};
  const float* fp8_scales = nullptr;
  MicroscaledTensor microscaled;
  ScaleAtom* target = nullptr;  // null if the tensor is empty
  std::int64_t target_bytes = 0;
};

struct WeightPackingArguments {
  explicit WeightPackingArguments(const moefuse_weight_packing& source);

  Batch batch;
  WeightPacking job;
};

}  // namespace moefuse::api
