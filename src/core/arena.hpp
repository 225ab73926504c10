#pragma once

#include <algorithm>
#include <cstddef>

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/views.hpp"

namespace moefuse {

// Hands out consecutive pieces of the caller's workspace. Without a base it only adds up their
// sizes, so the code that lays the workspace out is also the code that measures it. Its pieces are
// then present all the same, for the code that asks, but have no memory behind them.
class Arena {
 public:
  Arena() = default;
  explicit Arena(void* base) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(std::size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  Matrix take_matrix(const Batch& batch, int columns) {
    const std::size_t elements = static_cast<std::size_t>(batch.rows) * columns;
    return {take_bytes(elements * size_of(batch.dtype)), batch.rows, columns, columns};
  }

  Blocks take_blocks(const Batch& batch, int width) {
    const auto row_blocks = static_cast<std::size_t>(most_row_blocks(batch));
    return {take<Block>(row_blocks * width), width, width};
  }

  [[nodiscard]] std::size_t position() const { return position_; }

  // Hands out again all that came after a position, for steps that run when its use has ended.
  Arena& back_to(std::size_t position) {
    position_ = position;
    return *this;
  }

  [[nodiscard]] std::size_t bytes_taken() const { return taken_; }

 private:
  static constexpr std::size_t kAlignment = 256;  // keeps the base's alignment to cache lines

  void* take_bytes(std::size_t bytes) {
    static std::byte nowhere;
    void* piece = base_ != nullptr ? base_ + position_ : &nowhere;
    position_ += round_up(bytes, kAlignment);
    taken_ = std::max(taken_, position_);
    return bytes > 0 ? piece : nullptr;
  }

  std::byte* base_ = nullptr;
  std::size_t position_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace moefuse
