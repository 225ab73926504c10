// One immutable tensor map reaches every expert's matrix, wherever it lies. Its base is the lowest
// of their addresses, and its two outer coordinates spell a matrix's distance from there. So
// discrete weights need a table of plain pointers, not a tensor map each with its fences, and they
// run the same kernel as packed ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>

#include "core/portability.hpp"
#include "core/views.hpp"

namespace moefuse::cuda::sm90 {

// A coordinate has 31 bits, too few to count an address space in vectors.
constexpr std::int64_t kRegionBytes = std::int64_t{1} << 32;
constexpr int kRegionVectors = kRegionBytes / kVectorBytes;
constexpr int kRegions = 1 << 25;  // 57 bits of address

struct WeightPlace {
  int output;  // within the matrix
  int vector;  // the matrix begins this many vectors
  int region;  // and regions past the base
  bool is_second_part;
};

class WeightLocator {
 public:
  // A short table travels within the locator, as the kernel's argument, which saves a launch. It
  // must then be on the host, and a longer one on the device.
  static constexpr int kMostCarriedAddresses = 64;

  explicit WeightLocator(const Weights& weights)
      : base_(std::min(weights.parts[0].stored.data,
                       weights.parts[weights.part_count() - 1].stored.data, std::less{})),
        second_part_output_(weights.part_count() > 1 && !weights.side_by_side
                                ? weights.parts[0].rows()
                                : std::numeric_limits<int>::max()),
        first_(weights.parts[0]),
        second_(weights.parts[1]) {}

  [[nodiscard]] void* base() const { return base_; }

  // `depth_part` is 1 for the second of two parts side by side. Where one part lies below the
  // other, no box straddles them (see ColumnBoxes).
  [[nodiscard]] MOEFUSE_HOST_DEVICE WeightPlace place(int expert, int output,
                                                      int depth_part) const {
    // Both are looked up, so that a tile's four boxes share the work.
    const std::uintptr_t first = first_.address_of(expert);
    const std::uintptr_t second = second_.address_of(expert);
    const bool below = output >= second_part_output_;
    const bool is_second = below || depth_part != 0;
    const std::uint64_t distance =
        (is_second ? second : first) - reinterpret_cast<std::uintptr_t>(base_);
    return {below ? output - second_part_output_ : output,
            static_cast<int>(distance % kRegionBytes / kVectorBytes),
            static_cast<int>(distance / kRegionBytes), is_second};
  }

 private:
  class Part {
   public:
    explicit Part(const ExpertMatrices& matrices)
        : matrices_(matrices),
          is_carried_(matrices.table != nullptr && matrices.experts <= kMostCarriedAddresses) {
      if (is_carried_) std::copy_n(matrices.table, matrices.experts, carried_);
    }

    [[nodiscard]] MOEFUSE_HOST_DEVICE std::uintptr_t address_of(int expert) const {
      return reinterpret_cast<std::uintptr_t>(
          is_carried_ ? carried_[expert] : matrices_.stored_by<std::uint16_t>(expert).data);
    }

   private:
    ExpertMatrices matrices_;
    bool is_carried_;
    void* carried_[kMostCarriedAddresses] = {};
  };

  void* base_;
  int second_part_output_;
  Part first_;
  Part second_;
};

}  // namespace moefuse::cuda::sm90
