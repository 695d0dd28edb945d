// The int8 tile for AVX2, which has no instruction that adds byte products into 32 bits.
//
// Widening every vpmaddubsw takes a second multiply, and so halves the speed. This tile adds eight
// of them in 16 bits first. That is exact because of how the inputs are quantised:
//  - two neighbouring inputs add up to at most 128 steps, so vpmaddubsw cannot saturate;
//  - the 16 inputs of a lane have a norm of at most 32767 / kLaneNorm, so by Cauchy-Schwarz their
//    dot product with the weights fits 16 bits. The weights' bias wraps around, and cancels.
#pragma once

#include "vector/math.h"
#include "vector/panel.h"

namespace llmserve {
namespace {

constexpr int kPreparedTokens = kTileTokens;
constexpr int kGroup = 32;
constexpr int kGroups = kSlice / kGroup;
constexpr float kPairLimit = 127;                       // rounding two inputs adds up to 1
constexpr float kNormLimit = 32767.0f / kLaneNorm - 2;  // rounding 16 adds up to 2

// A group's step is a whole number of the slice's unit, so the widening multiply also rescales.
// This many keep a slice's sum within 32 bits.
constexpr int kMostUnits = 1023;

// With fewer tokens than this, Zen 3's own prefetcher is faster left alone. Not so with int4, whose
// many instructions for each line leave too few reads under way.
constexpr int kFewestTokensToPrefetch = 7;

struct alignas(64) IntSlice {
  float unit[8];
  struct Group {
    int8_t values[kTileTokens][kGroup];
    int16_t start[kTileTokens][2];  // cancels the bias of the stored weights, for each lane
    int16_t units[kTileTokens][2];
  } groups[kGroups];
  float outliers[kPreparedTokens][kOutliers];  // in a token's first slice
};

INLINE float smallest_safe_step(const float* x) {
  Floats peak = {}, squares = {};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    Floats part = load(x + i);
    peak = max(peak, max(abs(part), abs(part + swapped(part, 1))));
    squares = multiply_add(part, part, squares);
  }
  squares += swapped(squares, 1);
  squares += swapped(squares, 4);
  return max_of_lanes(max(peak * (1 / kPairLimit), _mm256_sqrt_ps(squares) * (1 / kNormLimit)));
}

INLINE void quantise_slice(const float* x, int depth, int token, IntSlice& slice) {
  float steps[kGroups], widest = 0;
  for (int g = 0; g < depth / kGroup; ++g) {
    steps[g] = smallest_safe_step(x + g * kGroup);
    widest = max(widest, steps[g]);
  }
  slice.unit[token] = widest / (kMostUnits - 1);
  float per_unit = per_step(slice.unit[token]);

  for (int g = 0; g < depth / kGroup; ++g, x += kGroup) {
    IntSlice::Group& group = slice.groups[g];
    int units = int(steps[g] * per_unit) + 1;
    float scale = per_unit / units;
    __m256i rounded[4];
    Words totals = {};
    UNROLL for (int v = 0; v < 4; ++v) {
      rounded[v] = _mm256_cvtps_epi32(load(x + v * kLanes) * scale);
      totals += (Words)rounded[v];
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                       _mm256_packs_epi32(rounded[2], rounded[3]));
    store(group.values[token],
          _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    totals += swapped(totals, 1);
    totals += swapped(totals, 4);
    UNROLL for (int lane = 0; lane < 2; ++lane) {
      group.start[token][lane] = int16_t(-128 * totals[2 * lane]);
      group.units[token][lane] = int16_t(units);
    }
  }
}

// The tile needs every register. Volatile assembly keeps the compiler from hoisting loads and
// regrouping additions, which would spill the sums.
INLINE Shorts broadcast(const void* four_bytes) {
  Shorts all;
  asm volatile("vpbroadcastd %1, %0" : "=x"(all) : "m"(*static_cast<const int32_t*>(four_bytes)));
  return all;
}

INLINE Shorts products(Bytes weights, Shorts inputs) {
  Shorts result;
  asm volatile("vpmaddubsw %2, %1, %0" : "=x"(result) : "x"(weights), "x"(inputs));
  return result;
}

INLINE void add_wrapping(Shorts& sum, Shorts more) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(more));
}

INLINE int inputs_in_pass(int) { return kSlice; }  // which has one unit, and so one sum

template <int Tokens, Format F, int Width>
OUTLINED void multiply_slice(const IntSlice& slice, int, Strips strips, int depth, float* sums,
                             const Prefetcher ahead) {
  constexpr int kGroupBytes = kGroup / 8 * eight_bytes(F);
  // A lone token has the registers to take all four strips in turn, which keeps more reads going.
  constexpr int kColumns = Tokens == 1 ? Width : kStrip, kVectors = kColumns / kLanes;
  alignas(64) int32_t totals[Tokens * Width];
  Ints zeros = {};
  asm volatile("" : "+x"(zeros));  // or gcc clears the totals with a slow rep stos
  UNROLL for (int i = 0; i < Tokens * Width; i += kLanes) store(totals + i, zeros);
  const IntSlice::Group* group = slice.groups;
  for (int input = 0; input < depth; input += kGroup, ++group, strips.first += kGroupBytes) {
    Strips strip = strips;
    _Pragma("GCC unroll 1") for (int column = 0; column < Width; column += kColumns) {
      asm volatile("" : "+r"(group));  // or gcc keeps each of the group's 60 addresses on the stack
      // A long prompt's inputs come from L3. Each strip asks for a line of a later group.
      if (Tokens > 2) __builtin_prefetch(reinterpret_cast<const char*>(group + 4) + 4 * column);
      Shorts dots[Tokens][kVectors];
      UNROLL for (int step = 0; step < kGroup / 4; ++step) {
        if (Tokens > 2) __builtin_prefetch(strip.first + kGroupBytes + step * kLineBytes);
        // Into L2 only, as a slice's weights outgrow L1.
        if (Tokens > 1 && step % 2 == 0) ahead.fetch<kColumns, F, 2>(input + 4 * step, column);
        else if (is_coded(F) && step % 2 == 0) ahead.fetch<kColumns, F>(input + 4 * step, column);
        Shorts quad = {};
        UNROLL for (int v = 0; v < kVectors; v += 2) {
          Bytes w[] = {strip.weights<F>(step, v * kLanes), strip.weights<F>(step, (v + 1) * kLanes)};
          UNROLL for (int t = 0; t < Tokens; ++t) {
            if (v == 0) quad = broadcast(group->values[t] + 4 * step);
            Shorts left = products(w[0], quad), right = products(w[1], quad);
            if (step == 0) {
              dots[t][v] = left;
              dots[t][v + 1] = right;
              left = right = broadcast(group->start[t]);
            }
            add_wrapping(dots[t][v], left);
            add_wrapping(dots[t][v + 1], right);
          }
        }
        if (Tokens == 1) asm volatile("" ::: "memory");  // or gcc spills nibbles for the next step
      }

      UNROLL for (int t = 0; t < Tokens; ++t) {
        Shorts units = broadcast(group->units[t]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          int32_t* total = totals + t * Width + column + v * kLanes;
          Ints widened = (Ints)_mm256_madd_epi16((__m256i)dots[t][v], (__m256i)units);
          store(total, load<Ints>(total) + widened);
        }
      }
      strip.first += strip.stride;
    }
  }

  for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int v = 0; v < Width / kLanes; ++v) {
      float* sum = sums + t * kPanel + v * kLanes;
      Floats total = to_floats(load<Ints>(totals + t * Width + v * kLanes));
      store(sum, multiply_add(total, splat(slice.unit[t]), load(sum)));
    }
  }
}

// The machine's int8 peak: every product is also added once, as no kernel can do with less.
double multiply_in_registers(long rounds) {
  Shorts dots[12] = {}, inputs = broadcast(&rounds);
  for (long round = 0; round < rounds; ++round)
    UNROLL for (Shorts& dot : dots) add_wrapping(dot, products((Bytes)inputs, inputs));
  return double(rounds) * 12 * kVectorBytes;
}

}  // namespace
}  // namespace llmserve
