#include "cpu/quantize.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/convert.hpp"
#include "cpu/square.hpp"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

namespace moefuse::cpu {
namespace {

BlockScale scale_for(const Call& call, DType dtype, float amax) {
  BlockScale scale{1.0F, 1.0F};
  if (dtype == DType::kFloat8) return scale;
  visit_float(dtype, [&](auto element) {
    scale = BlockScale::of<decltype(element)>(amax, call.power_of_two);
  });
  return scale;
}

void store_block(const Call& call, const Square& square, Block& block) {
  for (int line = 0; line < kBlockSize; ++line) {
    const BlockScale scale = scale_for(call, call.dtype, square.amax({line, 1}));
    block.scales[Block::scale_index(line)] = scale.stored;
    std::array<std::uint8_t, kBlockSize> values{};
    narrow_scaled(square.line(line), kBlockSize, scale.multiplier, values.data());
    for (int depth = 0; depth < kBlockSize; depth += kVectorBytes) {
      std::copy_n(&values[depth], kVectorBytes, &block.values[Block::value_index(line, depth)]);
    }
  }
}

QuantizedGroup group_of(const Call& call, const Quantization& job, const Patch& patch) {
  if (!job.grouped) return job.layout.group_of_stack(patch.expert, patch.group.rows);
  return job.layout.group_after(call.before[patch.expert], patch.group.rows);
}

}  // namespace

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies) {
  for_each_patch(call, {x}, call.dtype, /*grouped=*/true, [&](const Patch& patch, Square& square) {
    const int row_block = call.before[patch.expert].blocks + patch.rows.begin / kBlockSize;
    const int column_block = patch.columns.begin / kBlockSize;
    square.read(call.dtype, patch.group, patch.rows, patch.columns);
    if (copies.rowwise) store_block(call, square, copies.rowwise.at(row_block, column_block));
    if (!copies.columnwise) return;
    square.transpose();
    store_block(call, square, copies.columnwise.at(row_block, column_block));
  });
}

void quantize(const Call& call, const Quantization& job) {
  const QuantizedLayout& layout = job.layout;
  for_each_patch(call, job.tensor, job.dtype, job.grouped, [&](const Patch& patch, Square& square) {
    const QuantizedGroup group = group_of(call, job, patch);
    square.read(job.dtype, patch.group, patch.rows, patch.columns);
    if (layout.columnwise) square.transpose();
    const Range lines = layout.columnwise ? patch.columns : patch.rows;
    const Range depth = layout.columnwise ? patch.rows : patch.columns;
    BlockScale scale{};
    for (int i = 0; i < lines.size; ++i) {
      const int line = lines.begin + i;
      if (i == 0 || !layout.square) {
        scale = scale_for(call, job.dtype, square.amax({i, layout.square ? lines.size : 1}));
        if (job.dtype != DType::kFloat8) {
          job.scales[layout.scale_index(group, line, depth.begin)] = scale.stored;
        }
      }
      narrow_scaled(square.line(i), depth.size, scale.multiplier,
                    job.values + layout.value_index(group, line, depth.begin));
    }
  });
  if (!job.grouped) return;
  std::fill(job.values + std::int64_t{call.live_rows()} * layout.columns,
            job.values + std::int64_t{job.tensor.stored.rows} * layout.columns, 0);
}

void dequantize(const Call& call, const Quantization& job) {
  for_each_patch(call, job.tensor, job.dtype, job.grouped, [&](const Patch& patch, Square&) {
    const QuantizedGroup group = group_of(call, job, patch);
    for (int row = patch.rows.begin; row < patch.rows.end(); ++row) {
      for (int column = patch.columns.begin; column < patch.columns.end(); ++column) {
        *patch.group.at<float>(row, column) = job.dequantized(group, row, column);
      }
    }
  });
}

}  // namespace moefuse::cpu
