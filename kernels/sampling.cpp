// Draws tokens without sorting the vocabulary.
#include <algorithm>
#include <cmath>
#include <functional>

#include "ops.h"

namespace llmserve {
namespace {

constexpr int kChunk = 256;  // scalar loops only enter the chunks that a vector pass points to

// SplitMix64's finaliser (Steele, Lea and Flood, 2014).
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

double uniform(const Draw& draw, int attempt) {
  return (mix(mix(mix(draw.seed) + draw.position) + attempt) >> 11) * 0x1p-53;
}

struct Sampler {
  const KernelSet& set;
  int count;
  float *weights, *spare;  // [count] each

  int chunk_size(int first) const { return std::min(kChunk, count - first); }

  int likeliest(const float* logits, float peak) const {
    for (int first = 0; first < count; first += kChunk)
      if (set.largest(logits + first, chunk_size(first)) == peak)
        for (int i = first; i < first + chunk_size(first); ++i)
          if (logits[i] == peak) return i;
    return -1;
  }

  float kth_largest_weight(int k) const {
    // k chunks each hold a weight at least as large as the k-th of the chunks' peaks.
    int chunks = divide_up(count, kChunk), kept = 0;
    float bound = 0;
    if (k <= chunks) {
      for (int chunk = 0; chunk < chunks; ++chunk)
        spare[chunk] = set.largest(weights + chunk * kChunk, chunk_size(chunk * kChunk));
      std::nth_element(spare, spare + k - 1, spare + chunks, std::greater());
      bound = spare[k - 1];
    }
    for (int first = 0; first < count; first += kChunk)
      if (set.largest(weights + first, chunk_size(first)) >= bound)
        for (int i = first; i < first + chunk_size(first); ++i)
          if (weights[i] >= bound) spare[kept++] = weights[i];
    std::nth_element(spare, spare + k - 1, spare + kept, std::greater());
    return spare[k - 1];
  }

  // The total of the weights above `floor`. Leaves each chunk's share in `spare`, for `pick`.
  double mass_above(float floor) const {
    double mass = 0;
    for (int first = 0; first < count; first += kChunk)
      mass += spare[first / kChunk] = set.sum_above(weights + first, chunk_size(first), floor);
    return mass;
  }

  // The token at which the running total of the weights above `floor` passes `target`.
  int pick(float floor, double target) const {
    int first = 0, token = -1;
    for (int chunk = 0; chunk * kChunk < count; ++chunk) {
      if (spare[chunk] == 0) continue;
      first = chunk * kChunk;
      if ((target -= spare[chunk]) < 0) break;
    }
    target += spare[first / kChunk];
    for (int i = first; i < first + chunk_size(first) && target >= 0; ++i)
      if (weights[i] > floor) target -= weights[token = i];
    return token;
  }

  int draw_from(const float* logits, const Draw& draw) const {
    float peak = set.largest(logits, count);
    if (!(std::abs(peak) < 1e38f)) return -1;
    if (draw.temperature == 0) return likeliest(logits, peak);
    set.exponentiate(logits, count, peak, 1 / std::max(draw.temperature, 1e-30f), weights);

    auto just_below = [](float weight) { return std::nextafter(weight, 0.0f); };
    float floor = 0;
    if (draw.top_k > 0 && draw.top_k < count) floor = just_below(kth_largest_weight(draw.top_k));
    double mass = mass_above(floor), nucleus = draw.top_p * mass;
    if (just_below(draw.min_p) > floor) mass = mass_above(floor = just_below(draw.min_p));

    // A token is in the nucleus if the likelier ones hold less than top_p. One that is not rules
    // out all that are no likelier, so drawing again from the rest is exact and soon ends.
    for (int attempt = 0;; ++attempt) {
      int token = pick(floor, uniform(draw, attempt) * mass);
      if (token < 0 || draw.top_p >= 1) return token;
      mass = mass_above(floor = weights[token]);
      if (mass < nucleus || mass == 0) return token;
    }
  }
};

}  // namespace

std::vector<int> sample(Team& team, const float* logits, int vocabulary,
                        const std::vector<Draw>& draws) {
  std::vector<int> tokens(draws.size());
  size_t thread_floats = 2 * size_t(vocabulary);
  float* scratch = team.per_thread.reserve<float>(team.pool.threads() * thread_floats);
  team.pool.run(draws.size(), [&](int index, int thread) {
    float* own = scratch + thread * thread_floats;
    Sampler sampler = {team.set, vocabulary, own, own + vocabulary};
    tokens[index] = sampler.draw_from(logits + size_t(draws[index].row) * vocabulary, draws[index]);
  });
  return tokens;
}

}  // namespace llmserve
