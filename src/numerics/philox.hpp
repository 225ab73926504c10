// Philox4x32-10 (Salmon et al., 2011): 128 random bits as a function of a key and a counter, so
// that they do not depend on who draws them, or in what order.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace moefuse {

struct Philox {
  std::uint32_t words[4];

  MOEFUSE_HOST_DEVICE static Philox of(std::uint64_t key, Philox counter) {
    auto low = static_cast<std::uint32_t>(key);
    auto high = static_cast<std::uint32_t>(key >> 32);
    MOEFUSE_UNROLL
    for (int round = 0; round < 10; ++round, low += 0x9e3779b9U, high += 0xbb67ae85U) {
      const Product first = multiply(counter.words[0], 0xd2511f53U);
      const Product second = multiply(counter.words[2], 0xcd9e8d57U);
      counter = {{second.high ^ counter.words[1] ^ low, second.low,
                  first.high ^ counter.words[3] ^ high, first.low}};
    }
    return counter;
  }

  // The bits of the run that begins at `depth` of a line. Copies that share a key differ in
  // `stream`, which is below 16. All of that goes into the counter, so that the round keys are
  // constants.
  MOEFUSE_HOST_DEVICE static Philox of_run(std::uint64_t key, int stream, int expert, int line,
                                           int depth) {
    return of(0,
              {{static_cast<std::uint32_t>(depth + stream), static_cast<std::uint32_t>(line),
                static_cast<std::uint32_t>(key), static_cast<std::uint32_t>(key >> 32) + expert}});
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

}  // namespace moefuse
