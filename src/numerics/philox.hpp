// Philox4x32-10 (Salmon et al., 2011): 128 random bits as a function of a key and a counter, so
// that they do not depend on who draws them, or in what order.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace moefuse {

struct Philox {
  static constexpr int kRounds = 10;

  std::uint32_t words[4];

  // From a counter, or from what the rounds before kFirst made of it.
  template <int kFirst = 0, int kEnd = kRounds>
  MOEFUSE_HOST_DEVICE static Philox of(std::uint64_t key, Philox state) {
    MOEFUSE_UNROLL
    for (std::uint32_t round = kFirst; round < kEnd; ++round) {
      const Product first = multiply(state.words[0], 0xd2511f53U);
      const Product second = multiply(state.words[2], 0xcd9e8d57U);
      const auto low = static_cast<std::uint32_t>(key) + round * 0x9e3779b9U;
      const auto high = static_cast<std::uint32_t>(key >> 32) + round * 0xbb67ae85U;
      state = {{second.high ^ state.words[1] ^ low, second.low, first.high ^ state.words[3] ^ high,
                first.low}};
    }
    return state;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::uint32_t byte(int index) const {
    return words[index / 4] >> index % 4 * 8 & 0xffU;
  }

 private:
  struct Product {
    std::uint32_t low;
    std::uint32_t high;
  };

  MOEFUSE_HOST_DEVICE static Product multiply(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
    Product product;  // in one instruction, where the compiler's 64-bit product takes three
    asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
        : "=r"(product.low), "=r"(product.high)
        : "r"(a), "r"(b));
    return product;
#else
    return {a * b, static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32)};
#endif
  }
};

// The random bits of one copy of an expert's matrix. Copies that share a key differ in `stream`,
// which is below 16.
//
// All of that goes into the counter, so that the round keys are constants. A run's place goes into
// the two words that the first round does not multiply, so that this round is the same for all.
class RunRandomness {
 public:
  RunRandomness() = default;

  MOEFUSE_HOST_DEVICE RunRandomness(std::uint64_t key, std::uint32_t stream, std::uint32_t expert)
      : begun_(Philox::of<0, 1>(0, {{static_cast<std::uint32_t>(key), stream,
                                     static_cast<std::uint32_t>(key >> 32) + expert, 0}})) {}

  [[nodiscard]] MOEFUSE_HOST_DEVICE Philox of_run(std::uint32_t line, std::uint32_t depth) const {
    return Philox::of<1>(
        0, {{begun_.words[0] ^ depth, begun_.words[1], begun_.words[2] ^ line, begun_.words[3]}});
  }

 private:
  alignas(16) Philox begun_;
};

}  // namespace moefuse
