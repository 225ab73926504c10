#include "cpu/microscale.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <mutex>
#include <type_traits>

#include "cpu/convert.hpp"
#include "cpu/square.hpp"
#include "numerics/dequantize.hpp"
#include "numerics/hadamard.hpp"
#include "numerics/philox.hpp"

namespace moefuse::cpu {
namespace {

MicroscaledMatrix matrix_of(const Call& call, const MicroscaledTensor& stored, int expert) {
  if (!stored.grouped) return stored.matrix_of_stack(expert);
  return stored.group_after(call.before[expert], call.experts[expert].size);
}

// Writes a square's rows to the expanded form. Its columnwise copy of a group has whole runs.
void store_expanded(const Call& call, const ExpertMatrices& expanded, DType dtype, bool grouped,
                    bool columnwise, const Patch& patch, Square& square) {
  const Matrix target = matrix_of_stack(expanded, dtype, grouped ? 0 : patch.expert);
  Range rows = patch.rows;
  if (grouped) {
    rows.begin += first_expanded_row(call.before[patch.expert], columnwise);
    if (columnwise) rows.size = round_up(rows.size, kRunValues);
  }
  // The largest float16 can round up to 2^16 in E4M3, which must not become an infinity.
  constexpr float kLargestFloat16 = 65504.0F;
  for (int row = 0; row < rows.size; ++row) {
    float* values = square.line(row);
    for (int i = 0; i < kBlockSize && dtype == DType::kFloat16; ++i) {
      values[i] = std::clamp(values[i], -kLargestFloat16, kLargestFloat16);
    }
    narrow(dtype, values, target, rows.begin + row, patch.columns);
  }
}

// The patch as the lines that a copy quantizes.
void read_lines(const Microscaling& job, bool columnwise, const Patch& patch, Square& square) {
  square.read(job.dtype, patch.group, patch.rows, patch.columns);
  if (!columnwise) return;
  square.transpose();
  if (!job.copies[Microscaling::kColumnwise].hadamard) return;
  for (int line = 0; line < patch.columns.size; ++line) {
    for (int depth = 0; depth < patch.rows.size; depth += kRunValues) {
      Run run;
      std::copy_n(square.line(line) + depth, kRunValues, run);
      Hadamard::apply(run);
      std::transform(run, run + kRunValues, square.line(line) + depth,
                     [](float value) { return static_cast<float>(BFloat16(value)); });
    }
  }
}

// One copy of one patch. Each value in the square is replaced by what it is expanded to.
template <class Format>
class PatchQuantizer {
  static constexpr int kBlock = block_size(Format::kFormat);
  static constexpr bool kIsNvfp4 = std::is_same_v<Format, Nvfp4>;

 public:
  PatchQuantizer(const Call& call, const Microscaling& job, bool columnwise, const Patch& patch,
                 Square& square)
      : copy_(job.copies[columnwise ? Microscaling::kColumnwise : Microscaling::kRowwise]),
        format_(kIsNvfp4 ? copy_.stored.amax[patch.expert] : 0.0F),
        randomness_(copy_.random_stream != 0 ? *job.random_key : 0, copy_.random_stream,
                    patch.expert),
        lines_(columnwise ? patch.columns : patch.rows),
        depth_(columnwise ? patch.rows : patch.columns),
        stored_(copy_.stored ? matrix_of(call, copy_.stored, patch.expert) : MicroscaledMatrix{}),
        square_(square) {}

  void run() {
    if (copy_.stored) clear_scales();
    const int height = copy_.square ? kBlock : 1;
    for (int first = 0; first < lines_.size; first += height) {
      const Range lines{first, std::min(height, lines_.size - first)};
      for (int depth = 0; depth < depth_.size; depth += kBlock) {
        const std::uint8_t scale = format_.scale(amax(lines, depth));
        for (int line = lines.begin; line < lines.end(); ++line) quantize_block(line, depth, scale);
      }
    }
  }

 private:
  // Of the patch's atoms, for their padding.
  void clear_scales() const {
    const int end = round_up(depth_.end(), ScaleAtom::kBlocks * kBlock);
    for (int line = lines_.begin; line < lines_.begin + ScaleAtom::kLines; ++line) {
      for (int depth = depth_.begin; depth < end; depth += kBlock) {
        stored_.scale_at(line, depth) = 0;
      }
    }
  }

  [[nodiscard]] float amax(Range lines, int depth) const {
    float largest = 0.0F;
    for (int line = lines.begin; line < lines.end(); ++line) {
      for (int i = depth; i < depth + kBlock; ++i) {
        const float value = square_.line(line)[i];
        if (Format::kAmaxKeepsNan && std::isnan(value)) return value;
        largest = std::max(largest, std::abs(value));
      }
    }
    return largest;
  }

  void quantize_block(int line_in_patch, int depth_in_patch, std::uint8_t scale) {
    float* values = square_.line(line_in_patch) + depth_in_patch;
    const int line = lines_.begin + line_in_patch;
    const int depth = depth_.begin + depth_in_patch;
    std::uint8_t bytes[kBlock] = {};
    if constexpr (kIsNvfp4) {
      round_to_fp4(values, scale, line, depth, bytes);
    } else {
      narrow_scaled(values, kBlock, format_.multiplier(scale), bytes);
      widen_scaled(bytes, kBlock, static_cast<float>(PowerOfTwo{scale}), values);
    }
    if (!copy_.stored) return;
    stored_.scale_at(line, depth) = scale;
    constexpr int kPerByte = values_per_byte(Format::kFormat);
    for (int i = 0; i < std::min(kBlock, stored_.depth - depth); i += kPerByte) {
      *stored_.value_at(line, depth + i) = bytes[i / kPerByte];
    }
  }

  void round_to_fp4(float* values, std::uint8_t scale, int line, int depth,
                    std::uint8_t* bytes) const {
    const bool is_stochastic = copy_.random_stream != 0;
    const Philox random = is_stochastic ? randomness_.of_run(line, depth) : Philox{};
    const auto step = static_cast<float>(bit_cast<Float8>(scale));
    const float multiplier = format_.multiplier(scale);
    for (int i = 0; i < kBlock; ++i) {
      const std::uint32_t magnitude =
          is_stochastic ? Float4::round_stochastically(values[i], multiplier, random.byte(i),
                                                       random.byte(i ^ 1))
                        : Float4::round_to_nearest(values[i], multiplier);
      const std::uint32_t code = magnitude | (std::signbit(values[i]) ? 8U : 0U);
      bytes[i / 2] |= code << i % 2 * 4;
      values[i] = Float4::value_of(code) * step;
    }
  }

  const MicroscaledCopy& copy_;
  Format format_;
  RunRandomness randomness_;
  Range lines_;
  Range depth_;
  MicroscaledMatrix stored_;
  Square& square_;
};

// Calls body(copy, columnwise, patch, square) for each copy of each patch, its lines in the square.
template <class Body>
void for_each_copy(const Call& call, const Microscaling& job, Body body) {
  for_each_patch(call, job.tensor, job.dtype, job.grouped, [&](const Patch& patch, Square& square) {
    for (const int index : {Microscaling::kRowwise, Microscaling::kColumnwise}) {
      if (!job.copies[index]) continue;
      const bool columnwise = index == Microscaling::kColumnwise;
      read_lines(job, columnwise, patch, square);
      body(job.copies[index], columnwise, patch, square);
    }
  });
}

}  // namespace

void measure(const Call& call, const Microscaling& job) {
  std::mutex mutex;
  for_each_copy(
      call, job, [&](const MicroscaledCopy& copy, bool, const Patch& patch, Square& square) {
        const float largest = square.amax({0, kBlockSize});
        const std::scoped_lock lock(mutex);
        copy.stored.amax[patch.expert] = std::max(copy.stored.amax[patch.expert], largest);
      });
}

void quantize(const Call& call, const Microscaling& job) {
  for_each_copy(
      call, job,
      [&](const MicroscaledCopy& copy, bool columnwise, const Patch& patch, Square& square) {
        visit_format(job.format, [&](auto format) {
          PatchQuantizer<decltype(format)>(call, job, columnwise, patch, square).run();
        });
        if (!copy.expanded) return;
        if (columnwise) square.transpose();
        store_expanded(call, copy.expanded, job.dtype, job.grouped, columnwise, patch, square);
      });
}

void expand(const Call& call, const Expansion& job) {
  const MicroscaledTensor& stored = job.source;
  for_each_patch(
      call, job.target, call.dtype, stored.grouped, [&](const Patch& patch, Square& square) {
        const MicroscaledMatrix source = matrix_of(call, stored, patch.expert);
        const int stored_rows =
            (stored.columnwise ? source.depth : source.lines) - patch.rows.begin;
        square.clear();
        for (int i = 0; i < std::min(kBlockSize, stored_rows); ++i) {
          for (int j = 0; j < patch.columns.size; ++j) {
            const int row = patch.rows.begin + i;
            const int column = patch.columns.begin + j;
            square.line(i)[j] =
                stored.columnwise ? source.expanded(column, row) : source.expanded(row, column);
          }
        }
        store_expanded(call, job.target, call.dtype, stored.grouped, stored.columnwise, patch,
                       square);
      });
}

void dequantize(const Call& call, const Expansion& job, bool undo_hadamard) {
  const MicroscaledTensor& stored = job.source;
  for_each_patch(
      call, job.target, DType::kFloat32, stored.grouped, [&](const Patch& patch, Square&) {
        const MicroscaledMatrix source = matrix_of(call, stored, patch.expert);
        const float* amax = stored.amax != nullptr ? stored.amax + patch.expert : nullptr;
        const Range lines = stored.columnwise ? patch.columns : patch.rows;
        const Range along = stored.columnwise ? patch.rows : patch.columns;
        for (int line = lines.begin; line < lines.end(); ++line) {
          for (int depth = along.begin; depth < along.end(); depth += kRunValues) {
            dequantize_run(source, amax, undo_hadamard, line, depth, stored.columnwise,
                           patch.group);
          }
        }
      });
}

}  // namespace moefuse::cpu
