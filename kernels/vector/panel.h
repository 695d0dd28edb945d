// How the tiles reach a panel's weights.
#pragma once

#include "vector/lanes.h"

namespace llmserve {
namespace {

constexpr int kLineBytes = 4 * kStrip;  // a cache line: a 32-bit lane for each output of a strip

// What eight inputs take in a strip.
constexpr int eight_bytes(Format format) {
  return kStrip * (format == Format::int4 ? 4 : format == Format::int5 ? 5 : format == Format::int8 ? 8 : 16);
}

constexpr bool is_coded(Format format) { return format == Format::int4 || format == Format::int5; }

struct LevelTable {
  alignas(16) uint8_t biased[16] = {}, complemented[16] = {};
  constexpr LevelTable(const int8_t* levels) {
    for (int code = 0; code < 16; ++code) biased[code] = levels[code] + 128, complemented[code] = 127 - levels[code];
  }
};
constexpr LevelTable kInt4Table(kInt4Levels), kInt5Table(kInt5Levels);

// An input's place in the four strips of a panel.
struct Strips {
  const uint8_t* first;
  size_t stride;

  INLINE const uint8_t* at(unsigned column) const {
    return first + column / kStrip * stride + column % kStrip * 4;
  }

  INLINE Strips from(int column) const { return {at(column), stride}; }

  // The weights, plus 128, of kLanes outputs from `column` on, for inputs 4 * step to 4 * step + 3.
  template <Format F>
  INLINE Bytes weights(int step, int column) const {
    if constexpr (F == Format::int8) return load<Bytes>(at(column) + step * kLineBytes);
    const uint8_t* line = at(column / kStrip * kStrip) + step / 2 * eight_bytes(F);
    Words codes = load<Words>(line + column % kStrip * 4);
    Bytes nibbles = (Bytes)((step % 2 ? codes >> 4 : codes) & 0x0f0f0f0f);
    if constexpr (F == Format::int4) return look_up(kInt4Table.biased, nibbles);
    Words bits = (Words)splat(0x01010101) << (Words)(step % 2 * 4 + (column % kStrip + lane_numbers()) / 4);
    Bytes signs = repeated(line + kLineBytes) & (Bytes)bits;
    // AVX2 takes two instructions for "not equal".
    if constexpr (kLanes == 8) return look_up(kInt5Table.complemented, nibbles) ^ (Bytes)(signs == 0);
    return look_up(kInt5Table.biased, nibbles) ^ (Bytes)(signs != 0);
  }
};

INLINE size_t strip_bytes(Format format, int inputs) { return size_t(inputs) / 8 * eight_bytes(format); }

INLINE Strips strips_of(const Matrix& matrix, int panel, int input) {
  size_t whole = strip_bytes(matrix.format, matrix.depth);
  return {matrix.weights + panel * whole + strip_bytes(matrix.format, input), matrix.panels * whole};
}

template <Format F>
void expand_codes(Strips codes, int columns, int depth, uint8_t* out) {
  for (int first = 0; first < depth; first += 8, codes.first += eight_bytes(F), out += 2 * kLineBytes) {
    for (int strip = 0; strip < columns / kStrip; ++strip) {
      const Strips from = codes.from(strip * kStrip);
      UNROLL for (int column = 0; column < kStrip; column += kLanes) {
        uint8_t* to = out + strip * kSlice * kStrip + column * 4;
        Bytes early = from.weights<F>(0, column), late = from.weights<F>(1, column);
        store(to, early);
        store(to + kLineBytes, late);
      }
    }
  }
}

// Widens 4-bit or 5-bit weights into int8 strips, each with room for kSlice inputs.
INLINE Strips expand(Format format, Strips codes, int columns, int depth, uint8_t* out) {
  (format == Format::int4 ? expand_codes<Format::int4> : expand_codes<Format::int5>)(codes, columns, depth, out);
  return {out, kSlice * kStrip};
}

// Asks for weights that come later, evenly over a tile's work: bursts would stall its own loads.
struct Prefetcher {
  Strips later;
  int bytes;  // of each strip, for every eight inputs multiplied

  template <int Columns, Format F, int Locality = 3>
  INLINE void fetch(unsigned input, int column) const {
    if (!bytes) return;
    const uint8_t* start = later.at(column) + input / 8 * bytes;
    constexpr int kLines = (eight_bytes(F) + kLineBytes - 1) / kLineBytes;
    UNROLL for (int line = 0; line < kLines; ++line) {
      if (line && line * kLineBytes >= bytes) break;
      UNROLL for (int strip = 0; strip * kStrip < Columns; ++strip)
        __builtin_prefetch(start + strip * later.stride + line * kLineBytes, 0, Locality);
    }
  }
};

}  // namespace
}  // namespace llmserve
