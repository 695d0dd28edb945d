// Shares attention among the threads: by KV head and queries, and by span when those are too few.
#include <algorithm>

#include "ops.h"

namespace llmserve {
namespace {

constexpr int kTilesPerThread = 8;  // with fewer, long contexts are split to even the threads out
constexpr int kHeadsWorthSharing = 8;
constexpr int kPartialFloatsWorthSharing = 16384;
constexpr int kWhole = -1;

struct Task {
  QueryTile tile;
  int span;
  size_t partials;  // where the tile's start
};

}  // namespace

void attention(Team& team, const Attention& layer, const std::vector<Sequence>& sequences,
               const float* qkv, const float* rope, float* out) {
  const KernelSet& set = team.set;
  size_t query_width = layer.heads * layer.head_dim, kv_width = layer.kv_heads * layer.head_dim;
  std::vector<HeadRun> runs;
  runs.reserve(sequences.size() * layer.kv_heads);
  size_t tokens = 0;
  // Heads outermost: each thread then gets a like share of the long and the short sequences.
  for (int head = 0; head < layer.kv_heads; ++head) {
    tokens = 0;
    for (const Sequence& sequence : sequences) {
      runs.push_back({sequence.blocks, head, sequence.first_position, sequence.tokens,
                      qkv + tokens * (query_width + 2 * kv_width), rope + tokens * layer.head_dim,
                      out + tokens * query_width});
      tokens += sequence.tokens;
    }
  }
  team.pool.run_if(tokens * layer.kv_heads > kHeadsWorthSharing, runs.size(),
                   [&](int run, int) { set.store_kv(layer, runs[run]); });

  std::vector<Task> tasks, merges;
  size_t partial_floats = 0;
  int threads = team.pool.threads();
  bool few_runs = threads > 1 && int(runs.size()) < kTilesPerThread * threads;
  for (const HeadRun& run : runs) {
    int rows = run.tokens * (layer.heads / layer.kv_heads);
    int spans = divide_up(run.first_position + run.tokens, kSpanTokens);
    const HeadRun* following = &run == &runs.back() ? &run : &run + 1;
    if (few_runs && rows <= kQueryRows && spans > 1) {
      QueryTile tile = {run, 0, rows, following};
      merges.push_back({tile, kWhole, partial_floats});
      for (int span = 0; span < spans; ++span) tasks.push_back({tile, span, partial_floats});
      partial_floats += size_t(spans) * rows * (kPartialHeader + layer.depth);
    } else {
      for (int row = 0; row < rows; row += kQueryRows) {
        int left = rows - row;
        QueryTile tile = {run, row, std::min(kQueryRows, left), left > kQueryRows ? &run : following};
        tasks.push_back({tile, kWhole, 0});
      }
    }
  }

  float* partials = team.shared.reserve<float>(partial_floats);
  team.pool.run(tasks.size(), [&](int index, int) {
    const Task& task = tasks[index];
    if (task.span == kWhole) set.attend(layer, task.tile);
    else set.attend_span(layer, task.tile, task.span, partials + task.partials);
  });
  team.pool.run_if(partial_floats > kPartialFloatsWorthSharing, merges.size(), [&](int index, int) {
    set.merge_spans(layer, merges[index].tile, partials + merges[index].partials);
  });
}

}  // namespace llmserve
