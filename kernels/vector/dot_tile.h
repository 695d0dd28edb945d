// The int8 tile for instruction sets that add four byte products into a 32-bit lane.
// The including header defines dot_quads, kWeightBias and kTileVectors.
#pragma once

#include "vector/math.h"
#include "vector/panel.h"

namespace llmserve {
namespace {

// Inputs that share a step. Fewer would be more accurate, but each group ends in a rescale.
constexpr int kGroup = 128;

constexpr int kFewestTokensToPrefetch = 1;

struct alignas(64) IntSlice {
  struct Group {
    int8_t values[kTileTokens][kGroup];
    float step[kTileTokens];
    int32_t start[kTileTokens];  // cancels the bias of the stored weights
  } groups[kSlice / kGroup];
};

INLINE void quantise_slice(const float* x, int depth, int token, IntSlice& slice) {
  for (int first = 0; first < depth; first += kGroup) {
    IntSlice::Group& group = slice.groups[first / kGroup];
    int count = min(kGroup, depth - first), total = 0;
    group.step[token] = quantise(x + first, count, 127, group.values[token]);
    for (int i = 0; i < count; ++i) total += group.values[token][i];
    group.start[token] = -kWeightBias * total;
  }
}

template <int Tokens, Format F>
OUTLINED void multiply_slice(const IntSlice& slice, Strips strips, int depth, float* sums,
                             const Prefetcher ahead) {
  constexpr int kColumns = kTileVectors * kLanes;
  constexpr int kEightBytes = 8 / inputs_in_line(F) * kLineBytes;
  for (int first = 0; first < depth; first += kGroup) {
    const IntSlice::Group& group = slice.groups[first / kGroup];
    int count = min(kGroup, depth - first);
    for (int column = 0; column < kPanel; column += kColumns) {
      Ints dots[Tokens][kTileVectors];
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kTileVectors; ++v) dots[t][v] = splat(group.start[t]);

      Strips run = {strips.at(column) + first / 8 * kEightBytes, strips.stride};
      int input = 0;
      do {
        ahead.fetch<kColumns>(first + input, column);
        // Unrolled any further, gcc shuffles the sums between registers, or spills them.
        _Pragma("GCC unroll 1") for (int i = 0; i < kDepthUnit; i += 8, run.first += kEightBytes) {
          UNROLL for (int step = 0; step < 2; ++step) {
            Bytes w[kTileVectors];
            UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = run.weights<F>(step, v * kLanes);
            if (Tokens <= 4) asm volatile("" ::: "memory");  // or each token loads them again
            UNROLL for (int t = 0; t < Tokens; ++t) {
              Ints quad = splat(load<int32_t>(group.values[t] + input + i + 4 * step));
              UNROLL for (int v = 0; v < kTileVectors; ++v)
                dots[t][v] = dot_quads(dots[t][v], w[v], quad);
            }
          }
        }
      } while ((input += kDepthUnit) < count);

      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          float* sum = sums + t * kPanel + column + v * kLanes;
          store(sum, multiply_add(to_floats(dots[t][v]), splat(group.step[t]), load(sum)));
        }
      }
    }
  }
}

// The machine's int8 peak: nothing but the multiplying instruction, on independent registers.
double multiply_in_registers(long rounds) {
  constexpr int kChains = 12;
  Ints dots[kChains], quad = splat(int32_t(rounds));
  UNROLL for (int i = 0; i < kChains; ++i) dots[i] = splat(i);
  for (long round = 0; round < rounds; ++round) {
    quad += 1;  // or the compiler could hoist a product that is made in several instructions
    UNROLL for (Ints& dot : dots) dot = dot_quads(dot, (Bytes)quad, quad);
  }
  UNROLL for (int i = 1; i < kChains; ++i) dots[0] ^= dots[i];
  volatile int32_t kept = sum_of_lanes((Words)dots[0]);
  (void)kept;
  return double(rounds) * kChains * kVectorBytes;
}

}  // namespace
}  // namespace llmserve
