// A task takes 128 x 128 values, as a thread block does on a GPU.
#include "cpu/quantize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/convert.hpp"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

namespace moefuse::cpu {
namespace {

// Up to 128 x 128 values as lines of FP32, completed with zeros.
class Square {
 public:
  void read(DType dtype, const Matrix& matrix, Range rows, Range columns) {
    lines_ = {};
    for (int row = 0; row < rows.size; ++row) {
      if (dtype == DType::kFloat8) {
        widen_scaled(matrix.at<std::uint8_t>(rows.begin + row, columns.begin), columns.size, 1.0F,
                     lines_[row].data());
      } else {
        widen(dtype, matrix, rows.begin + row, columns, lines_[row].data());
      }
    }
  }

  void transpose() {
    for (int i = 0; i < kBlockSize; ++i) {
      for (int j = 0; j < i; ++j) std::swap(lines_[i][j], lines_[j][i]);
    }
  }

  [[nodiscard]] const float* line(int index) const { return lines_[index].data(); }

  // NaNs lose every comparison, and so do not count.
  [[nodiscard]] float amax(Range lines) const {
    float largest = 0.0F;
    for (int index = lines.begin; index < lines.end(); ++index) {
      for (const float value : lines_[index]) largest = std::max(largest, std::abs(value));
    }
    return largest;
  }

 private:
  std::array<std::array<float, kBlockSize>, kBlockSize> lines_;
};

BlockScale scale_for(const Call& call, DType dtype, float amax) {
  BlockScale scale{1.0F, 1.0F};
  if (dtype == DType::kFloat8) return scale;
  visit_float(dtype, [&](auto element) {
    scale = BlockScale::of<decltype(element)>(amax, call.power_of_two);
  });
  return scale;
}

// Calls body(segment, columns, square) for each square of `segments`, with `square` as scratch.
template <class Body>
void for_each_square(const Call& call, const std::vector<Segment>& segments, int columns,
                     Body body) {
  const std::vector<Range> column_blocks = split({0, columns}, kBlockSize);
  const std::unique_ptr<Square[]> squares(new Square[call.threads]);
  call.in_parallel(segments.size() * column_blocks.size(), [&](std::size_t task, int thread) {
    body(segments[task / column_blocks.size()], column_blocks[task % column_blocks.size()],
         squares[thread]);
  });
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

// A group of a job: its rows of the tensor, and its place in the quantized form.
struct Group {
  Matrix rows;
  QuantizedGroup quantized;
};

template <class T>
Group group_of(const Call& call, const Quantization& job, int index) {
  const Matrix& whole = job.tensor.stored;
  if (!job.grouped) {
    return {job.tensor.stored_by<T>(index), job.layout.group_of_stack(index, whole.rows)};
  }
  const Range rows = call.experts[index];
  return {{whole.at<T>(rows.begin), rows.size, whole.columns, whole.stride},
          job.layout.group_after(call.before[index], rows.size)};
}

// Calls body(group, rows, columns, square), with rows counted within the group.
template <class Body>
void for_each_square(const Call& call, const Quantization& job, Body body) {
  std::vector<Group> groups;
  std::vector<Segment> segments;
  const int count = job.grouped ? static_cast<int>(call.experts.size()) : job.tensor.experts;
  for (int index = 0; index < count; ++index) {
    const auto add = [&](auto element) {
      groups.push_back(group_of<decltype(element)>(call, job, index));
    };
    job.dtype == DType::kFloat8 ? add(Float8{}) : visit_float(job.dtype, add);
    for (const Range rows : split({0, groups.back().rows.rows}, kBlockSize)) {
      segments.push_back({index, rows});
    }
  }
  for_each_square(call, segments, job.layout.columns,
                  [&](const Segment& segment, Range columns, Square& square) {
                    body(groups[segment.expert], segment.rows, columns, square);
                  });
}

}  // namespace

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies) {
  const auto quantize_square = [&](const Segment& segment, Range columns, Square& square) {
    const RowTotals& before = call.before[segment.expert];
    const int row_block = before.blocks + (segment.rows.begin - before.rows) / kBlockSize;
    const int column_block = columns.begin / kBlockSize;
    square.read(call.dtype, x, segment.rows, columns);
    if (copies.rowwise) store_block(call, square, copies.rowwise.at(row_block, column_block));
    if (!copies.columnwise) return;
    square.transpose();
    store_block(call, square, copies.columnwise.at(row_block, column_block));
  };
  for_each_square(call, call.segments(kBlockSize), x.columns, quantize_square);
}

void quantize(const Call& call, const Quantization& job) {
  const QuantizedLayout& layout = job.layout;
  for_each_square(call, job, [&](const Group& group, Range rows, Range columns, Square& square) {
    square.read(job.dtype, group.rows, rows, columns);
    if (layout.columnwise) square.transpose();
    const Range lines = layout.columnwise ? columns : rows;
    const Range depth = layout.columnwise ? rows : columns;
    BlockScale scale{};
    for (int i = 0; i < lines.size; ++i) {
      const int line = lines.begin + i;
      if (i == 0 || !layout.square) {
        scale = scale_for(call, job.dtype, square.amax({i, layout.square ? lines.size : 1}));
        if (job.dtype != DType::kFloat8) {
          job.scales[layout.scale_index(group.quantized, line, depth.begin)] = scale.stored;
        }
      }
      narrow_scaled(square.line(i), depth.size, scale.multiplier,
                    job.values + layout.value_index(group.quantized, line, depth.begin));
    }
  });
  if (!job.grouped) return;
  std::fill(job.values + std::int64_t{call.live_rows()} * layout.columns,
            job.values + std::int64_t{job.tensor.stored.rows} * layout.columns, 0);
}

void dequantize(const Call& call, const Quantization& job) {
  for_each_square(call, job, [&](const Group& group, Range rows, Range columns, Square&) {
    for (int row = rows.begin; row < rows.end(); ++row) {
      for (int column = columns.begin; column < columns.end(); ++column) {
        *group.rows.at<float>(row, column) = job.dequantized(group.quantized, row, column);
      }
    }
  });
  if (!job.grouped) return;
  const Matrix& tensor = job.tensor.stored;
  for (int row = call.live_rows(); row < tensor.rows; ++row) {
    std::fill_n(tensor.at<float>(row), tensor.columns, 0.0F);
  }
}

}  // namespace moefuse::cpu
