// The passes over a whole vocabulary that sampling is made of.
#pragma once

#include "vector/math.h"

namespace llmserve {
namespace {

constexpr int kPassVectors = 4;  // independent chains, to hide the latency of each addition
constexpr int kPassStride = kPassVectors * kLanes;

float largest(const float* x, int count) {
  Floats peaks[kPassVectors];
  UNROLL for (Floats& peak : peaks) peak = splat(kLowest);
  int i = 0;
  for (; i + kPassStride <= count; i += kPassStride)
    UNROLL for (int v = 0; v < kPassVectors; ++v) peaks[v] = max(load(x + i + v * kLanes), peaks[v]);
  float peak = max_of_lanes(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
  for (; i < count; ++i) peak = max(x[i], peak);
  return peak;
}

// out = exp((x - shift) * scale)
void exponentiate(const float* x, int count, float shift, float scale, float* out) {
  scale *= kLog2E;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, exp2((load(x + i) - shift) * scale));
  for (; i < count; ++i) out[i] = exp2(splat((x[i] - shift) * scale))[0];
}

float sum_above(const float* x, int count, float floor) {
  Floats sums[kPassVectors] = {};
  int i = 0;
  for (; i + kPassStride <= count; i += kPassStride) {
    UNROLL for (int v = 0; v < kPassVectors; ++v) {
      Floats part = load(x + i + v * kLanes);
      sums[v] += (Floats)((Ints)part & (part > floor));
    }
  }
  float sum = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += x[i] > floor ? x[i] : 0;
  return sum;
}

}  // namespace
}  // namespace llmserve
