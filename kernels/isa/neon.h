// Arm NEON with the dot-product extension: Graviton 2 and later, Ampere, Axion.
#pragma once

#include <arm_neon.h>

#define LANES 4
#define KEEP_IN_REGISTER(vector) asm("" : "+w"(vector))
#include "vector/lanes.h"

namespace llmserve {
namespace {

constexpr int kTileVectors = 4;
constexpr int kWeightBias = 0;  // sdot wants both sides signed, so dot_quads takes the bias off

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Ints dot_quads(Ints sum, Bytes weights, Ints inputs) {
  // By element, as every lane of `inputs` is the same: the compiler can then drop the splat.
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights ^ 0x80), "w"(inputs[0]));
  return sum;
}

INLINE Ints dot_pairs(Ints sum, Shorts a, Shorts b) {
  int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return sum + (Ints)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

INLINE Shorts load_pairs(const int8_t* from) { return (Shorts)vmovl_s8(vld1_s8(from)); }

INLINE Bytes look_up(const uint8_t* table, Bytes nibbles) {
  return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

INLINE void store_narrow(int8_t* to, Ints x) {
  int16x4_t shorts = vmovn_s32((int32x4_t)x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE void store_narrow(int16_t* to, Ints x) { vst1_s16(to, vmovn_s32((int32x4_t)x)); }

}  // namespace
}  // namespace llmserve

#include "vector/dot_tile.h"
