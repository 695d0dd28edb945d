// The fastest read of memory that we know, as the yardstick for decode.
#pragma once

#include "vector/lanes.h"

namespace llmserve {
namespace {

// With a lead of 0, the hardware's prefetcher is left to itself.
uint32_t read_through(const uint8_t* data, size_t bytes, size_t lead_bytes) {
  Words mixed = {};
  for (size_t line = 0; line + 64 <= bytes; line += 64) {
    if (lead_bytes) __builtin_prefetch(data + line + lead_bytes, 0, 2);
    UNROLL for (int i = 0; i < 64; i += kVectorBytes) mixed ^= load<Words>(data + line + i);
  }
  return sum_of_lanes(mixed);
}

}  // namespace
}  // namespace llmserve
