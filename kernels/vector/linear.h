// A linear layer's two halves: preparing a token's inputs, and multiplying a panel by many tokens.
#pragma once

#include "vector/math.h"
#include "vector/panel.h"

namespace llmserve {
namespace {

// Up to this many tokens, 4-bit weights are widened in registers; beyond, once into a buffer.
constexpr int kDirectInt4Tokens = 4;

// How far ahead of a lone tile each strip is asked for: about what arrives in a memory latency.
constexpr int kLeadBytes = 1024;

struct alignas(64) FloatSlice {
  float values[kTileTokens][kSlice + 16];  // padded, so that the tokens fall in different cache sets
};

size_t tile_bytes(Format format) {
  return format == Format::bf16 ? sizeof(FloatSlice) : sizeof(IntSlice);
}

void prepare_token(const Matrix& matrix, const float* x, int token, uint8_t* tile,
                   size_t slice_stride) {
  float norm = matrix.norm_eps < 0 ? 1.0f : inverse_rms(x, matrix.inputs, matrix.norm_eps);
  for (int first = 0; first < matrix.depth; first += kSlice, tile += slice_stride) {
    alignas(64) float buffer[kSlice];
    bool rounds = matrix.format != Format::bf16;
    float* scaled = rounds ? buffer : reinterpret_cast<FloatSlice*>(tile)->values[token];
    const float *scale = matrix.input_scale + first, *shift = matrix.input_shift + first;
    int depth = min(kSlice, matrix.depth - first), inputs = min(kSlice, matrix.inputs - first);
    int i = 0;
    for (; i + kLanes <= inputs; i += kLanes)
      store(scaled + i, load(x + first + i) * norm * load(scale + i) - load(shift + i));
    for (; i < depth; ++i) scaled[i] = i < inputs ? x[first + i] * norm * scale[i] - shift[i] : 0;

    if (matrix.rotation > 1) hadamard(scaled, depth, matrix.rotation);
    if (rounds) quantise_slice(scaled, depth, token, *reinterpret_cast<IntSlice*>(tile));
  }
}

template <int Tokens>
void multiply_bf16(const FloatSlice& slice, Strips strips, int depth, float* sums,
                   const Prefetcher ahead) {
  constexpr int kColumns = kTileVectors * kLanes;
  for (int first = 0; first < depth; first += kDepthUnit) {
    for (int column = 0; column < kPanel; column += kColumns) {
      ahead.fetch<kColumns>(first, column);
      const Strips run = strips.from(column);
      Floats dots[Tokens][kTileVectors];
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kTileVectors; ++v)
          dots[t][v] = load(sums + t * kPanel + column + v * kLanes);
      _Pragma("GCC unroll 1") for (int pair = first; pair < first + kDepthUnit; pair += 2) {
        UNROLL for (int half = 0; half < 2; ++half) {
          Floats w[kTileVectors];
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            Words both = load<Words>(run.at(v * kLanes) + pair * (kLineBytes / 2));
            w[v] = (Floats)(half ? both & 0xffff0000 : both << 16);
          }
          UNROLL for (int t = 0; t < Tokens; ++t)
            UNROLL for (int v = 0; v < kTileVectors; ++v)
              dots[t][v] = multiply_add(w[v], splat(slice.values[t][pair + half]), dots[t][v]);
          asm volatile("" ::: "memory");  // reloading the pair is cheaper than spilling a sum
        }
      }
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kTileVectors; ++v)
          store(sums + t * kPanel + column + v * kLanes, dots[t][v]);
    }
  }
}

Strips expand_int4(Strips codes, int depth, uint8_t* out) {
  const Strips expanded = {out, size_t(depth) * kStrip};
  for (int first = 0; first < depth; first += 8, codes.first += kLineBytes, out += 2 * kLineBytes) {
    UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      uint8_t* to = out + column / kStrip * expanded.stride + column % kStrip * 4;
      store(to, codes.weights<Format::int4>(0, column));
      store(to + kLineBytes, codes.weights<Format::int4>(1, column));
    }
  }
  return expanded;
}

INLINE int output_of(const Matrix& matrix, int panel, int column) {
  return (column / kStrip * matrix.panels + panel) * kStrip + column % kStrip;
}

INLINE void prefetch_outputs(const Matrix& matrix, int panel, const float* row) {
  for (int column = 0; column < (matrix.gated ? kPanel / 2 : kPanel); column += kStrip)
    __builtin_prefetch(row + output_of(matrix, panel, column), 1);
}

INLINE void write_outputs(const Matrix& matrix, int panel, const float* sums, bool add, float* row) {
  auto scaled = [&](int column) {
    int output = output_of(matrix, panel, column);
    return multiply_add(load(sums + column), load(matrix.row_scale + output),
                        load(matrix.bias + output));
  };
  UNROLL for (int column = 0; column < kPanel; column += kLanes) {
    if (matrix.gated && column == kPanel / 2) break;
    Floats y = matrix.gated ? silu(scaled(column)) * scaled(column + kPanel / 2) : scaled(column);
    int output = output_of(matrix, panel, column), room = matrix.outputs - output;
    float* out = row + output;
    if (room >= kLanes) store(out, add ? y + load(out) : y);
    else for (int i = 0; i < room; ++i) out[i] = add ? y[i] + out[i] : y[i];
  }
}

void multiply_tile(Format format, int tokens, const uint8_t* tile, Strips weights, int depth,
                   float* sums, Prefetcher ahead) {
  with_constant<kTileTokens>(tokens, [&](auto count) {
    constexpr int kTokens = count.value;
    auto& ints = *reinterpret_cast<const IntSlice*>(tile);
    if (format == Format::bf16) {
      multiply_bf16<kTokens>(*reinterpret_cast<const FloatSlice*>(tile), weights, depth, sums, ahead);
    } else if (format == Format::int8) {
      multiply_slice<kTokens, Format::int8>(ints, weights, depth, sums, ahead);
    } else if constexpr (kTokens <= kDirectInt4Tokens) {
      multiply_slice<kTokens, Format::int4>(ints, weights, depth, sums, ahead);
    }
  });
}

void multiply_panel(const Matrix& matrix, const PanelTask& task) {
  Format format = matrix.format;
  size_t input_bytes = kLineBytes / inputs_in_line(format), strip_bytes = matrix.depth * input_bytes;
  int tiles = (task.tokens + kTileTokens - 1) / kTileTokens;
  bool expands = format == Format::int4 && task.tokens > kDirectInt4Tokens;
  bool streams = tiles == 1 && !expands;
  // The tiles share the fetching of the next slice, which hides it behind their arithmetic.
  int lines = (kDepthUnit / inputs_in_line(format) + tiles - 1) / tiles;
  if (streams && task.tokens < kFewestTokensToPrefetch) lines = 0;

  for (int first = 0; first < matrix.depth; first += kSlice) {
    int depth = min(kSlice, matrix.depth - first);
    Strips weights = {matrix.weights + task.panel * strip_bytes + first * input_bytes,
                      matrix.panels * strip_bytes};
    Strips later = {weights.first + (streams ? kLeadBytes : depth * input_bytes), weights.stride};
    const uint8_t* fetched_enough = later.first + depth * input_bytes;
    if (expands) weights = expand_int4(weights, depth, task.expanded);
    const uint8_t* tile = task.prepared + first / kSlice * task.slice_stride;
    for (int token = 0; token < task.tokens; token += kTileTokens, tile += tile_bytes(format)) {
      Prefetcher ahead = {later, later.first < fetched_enough ? lines : 0};
      later.first += ahead.lines * kLineBytes * (depth / kDepthUnit);
      int tokens = min(kTileTokens, task.tokens - token);
      int finishing = first + depth == matrix.depth ? tokens : 0;
      float *sums = task.sums + token * kPanel, *out = task.out + token * task.out_stride;
      if (first == 0) __builtin_memset(sums, 0, sizeof(float) * tokens * kPanel);
      for (int t = 0; t < finishing; ++t)
        prefetch_outputs(matrix, task.panel, out + t * task.out_stride);
      multiply_tile(expands ? Format::int8 : format, tokens, tile, weights, depth, sums, ahead);
      for (int t = 0; t < finishing; ++t)
        write_outputs(matrix, task.panel, sums + t * kPanel, task.add, out + t * task.out_stride);
    }
  }
}

}  // namespace
}  // namespace llmserve
