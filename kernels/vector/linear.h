// A linear layer's two halves: preparing a token's inputs, and multiplying a panel by many tokens.
#pragma once

#include "vector/math.h"

namespace llmserve {
namespace {

// Up to this many tokens, 4-bit weights are widened in registers; beyond, once into a buffer.
constexpr int kDirectInt4Tokens = 4;

// How far ahead of a lone tile the weights are asked for: about what arrives in a memory latency.
constexpr int kLeadBytes = 4096;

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
void multiply_bf16(const FloatSlice& slice, const uint8_t* weights, int depth, float* sums,
                   Prefetcher ahead) {
  constexpr int kColumns = kTileVectors * kLanes;
  for (int first = 0; first < depth; first += kDepthUnit) {
    for (int column = 0; column < kPanel; column += kColumns) {
      ahead.advance<kPanel / kColumns>();
      Floats dots[Tokens][kTileVectors];
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kTileVectors; ++v)
          dots[t][v] = load(sums + t * kPanel + column + v * kLanes);
      _Pragma("GCC unroll 1") for (int pair = first; pair < first + kDepthUnit; pair += 2) {
        UNROLL for (int half = 0; half < 2; ++half) {
          Floats w[kTileVectors];
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            Words both = load<Words>(weights + pair * 2 * kPanel + (column + v * kLanes) * 4);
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

void expand_int4(const uint8_t* codes, int depth, uint8_t* out) {
  for (int first = 0; first < depth; first += 8, codes += 4 * kPanel) {
    UNROLL for (int step = 0; step < 2; ++step)
      UNROLL for (int column = 0; column < kPanel; column += kLanes, out += kVectorBytes)
        store(out, load_weights<Format::int4>(codes, step, column));
  }
}

void write_outputs(const Matrix& matrix, const PanelTask& task) {
  const float* scale = matrix.row_scale + task.panel * kPanel;
  const float* bias = matrix.bias + task.panel * kPanel;
  int width = matrix.gated ? kPanel / 2 : kPanel;
  int columns = min(width, matrix.outputs - task.panel * width);
  for (int t = 0; t < task.tokens; ++t) {
    const float* sums = task.sums + t * kPanel;
    float* out = task.out + t * task.out_stride + task.panel * width;
    auto scaled = [&](int i) { return multiply_add(load(sums + i), load(scale + i), load(bias + i)); };
    for (int i = 0; i < columns; i += kLanes) {
      Floats y = matrix.gated ? silu(scaled(i)) * scaled(i + width) : scaled(i);
      if (i + kLanes <= columns) {
        store(out + i, task.add ? y + load(out + i) : y);
      } else {
        for (int j = i; j < columns; ++j) out[j] = task.add ? y[j - i] + out[j] : y[j - i];
      }
    }
  }
}

void multiply_panel(const Matrix& matrix, const PanelTask& task) {
  Format format = matrix.format;
  int input_bytes = format == Format::int4 ? kPanel / 2 : format == Format::int8 ? kPanel : 2 * kPanel;
  int tiles = (task.tokens + kTileTokens - 1) / kTileTokens;
  bool expands = format == Format::int4 && task.tokens > kDirectInt4Tokens;
  bool streams = tiles == 1 && !expands;
  // The tiles share the fetching of the next slice, which hides it behind their arithmetic.
  int lines = (kDepthUnit * input_bytes / 64 + tiles - 1) / tiles;
  lines = (lines + 3) / 4 * 4;

  __builtin_memset(task.sums, 0, sizeof(float) * task.tokens * kPanel);
  for (int first = 0; first < matrix.depth; first += kSlice) {
    int depth = min(kSlice, matrix.depth - first);
    const uint8_t* weights = matrix.weights + (size_t(task.panel) * matrix.depth + first) * input_bytes;
    const uint8_t* next = weights + (streams ? kLeadBytes : depth * input_bytes);
    const uint8_t* fetched_enough = next + depth * input_bytes;
    if (expands) {
      expand_int4(weights, depth, task.expanded);
      weights = task.expanded;
    }
    const uint8_t* tile = task.prepared + first / kSlice * task.slice_stride;
    for (int token = 0; token < task.tokens; token += kTileTokens, tile += tile_bytes(format)) {
      Prefetcher ahead = {next, next < fetched_enough ? lines : 0};
      next += ahead.lines * 64 * (depth / kDepthUnit);
      float* sums = task.sums + token * kPanel;
      auto& ints = *reinterpret_cast<const IntSlice*>(tile);
      with_constant<kTileTokens>(task.tokens - token, [&](auto count) {
        constexpr int kTokens = count.value;
        if (format == Format::bf16) {
          auto& floats = *reinterpret_cast<const FloatSlice*>(tile);
          multiply_bf16<kTokens>(floats, weights, depth, sums, ahead);
        } else if (format == Format::int8 || expands) {
          multiply_slice<kTokens, Format::int8>(ints, weights, depth, sums, ahead);
        } else if constexpr (kTokens <= kDirectInt4Tokens) {
          multiply_slice<kTokens, Format::int4>(ints, weights, depth, sums, ahead);
        }
      });
    }
  }
  write_outputs(matrix, task);
}

}  // namespace
}  // namespace llmserve
