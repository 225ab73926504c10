#include "cpu/factor.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/integers.hpp"
#include "cpu/convert.hpp"

namespace moefuse::cpu {
namespace {

// Calls visit(piece) for the parts of `whole` between multiples of `size`.
template <class Visitor>
void for_each_aligned_piece(Range whole, int size, Visitor visit) {
  for (int begin = whole.begin; begin < whole.end(); begin += size - begin % size) {
    visit(Range{begin, std::min(size - begin % size, whole.end() - begin)});
  }
}

}  // namespace

void PlainLines::read(int line, Range along, float* target) const {
  widen(dtype, stored, line, along, target);
}

void WeightLines::read(int line, Range along, float* target) const {
  const float* of_line = scales.row(expert, line / kBlockSize);
  for_each_aligned_piece(along, kBlockSize, [&](Range piece) {
    widen_scaled(stored.at<std::uint8_t>(line, piece.begin), piece.size,
                 of_line[piece.begin / kBlockSize * scales.column_stride],
                 target + (piece.begin - along.begin));
  });
}

void BlockLines::read(int line, Range along, float* target) const {
  if (columnwise) {
    along.begin -= first_row;
  } else {
    line -= first_row;
  }
  for_each_aligned_piece(along, kBlockSize, [&](Range piece) {
    const int across = line / kBlockSize;
    const int down = piece.begin / kBlockSize;
    const Block& block = columnwise ? blocks.at(first_row_block + down, across)
                                    : blocks.at(first_row_block + across, down);
    std::array<std::uint8_t, kBlockSize> values{};
    for (int depth = 0; depth < kBlockSize; depth += kVectorBytes) {
      std::copy_n(&block.values[Block::value_index(line % kBlockSize, depth)], kVectorBytes,
                  &values[depth]);
    }
    widen_scaled(&values[piece.begin % kBlockSize], piece.size,
                 block.scales[Block::scale_index(line % kBlockSize)],
                 target + (piece.begin - along.begin));
  });
}

Panel Factor::as_panel(Range outputs, Range depth, float* buffer) const {
  const Range rows = transposed ? depth : outputs;
  const Range columns = transposed ? outputs : depth;
  if (const auto* plain = std::get_if<PlainLines>(&lines);
      plain != nullptr && plain->dtype == DType::kFloat32 && plain->stored.tokens == nullptr) {
    return {plain->stored.at<float>(rows.begin, columns.begin),
            static_cast<int>(plain->stored.stride), transposed};
  }
  float* target = buffer;
  for (int row = rows.begin; row < rows.end(); ++row, target += columns.size) {
    read(row, columns, target);
  }
  return {buffer, columns.size, transposed};
}

void Factor::as_patches(Range outputs, Range depth, float* buffer) const {
  const auto place = [&](int output, int k) {
    return buffer + packed_offset(output, k, depth.size);
  };
  const int padded = round_up(outputs.size, kPatchColumns);
  std::array<float, kMostPieceSize> line{};
  if (transposed) {
    for (int k = 0; k < depth.size; ++k) {
      read(depth.begin + k, outputs, line.data());
      for (int output = 0; output < padded; output += kPackedColumns) {
        std::copy_n(&line[output], kPackedColumns, place(output, k));
      }
    }
    return;
  }
  for (int output = 0; output < padded; ++output) {
    if (output == outputs.size) line.fill(0.0F);
    if (output < outputs.size) read(outputs.begin + output, depth, line.data());
    for (int k = 0; k < depth.size; ++k) *place(output, k) = line[k];
  }
}

}  // namespace moefuse::cpu
