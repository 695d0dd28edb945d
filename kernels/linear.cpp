// Shares a linear layer among the threads: first by token to prepare, then by panel to multiply.
#include <algorithm>

#include "ops.h"

namespace llmserve {
namespace {

constexpr int kTasksPerThread = 8;    // enough for the threads to finish together
constexpr int kFewestTilesInRun = 8;  // below this, reading a panel twice costs more than it evens
constexpr int kMostTilesInRun = 96;   // bounds a thread's sums, which should stay in L2
constexpr int kInputsWorthSharing = 8192;

}  // namespace

void linear(Team& team, const Matrix& matrix, const float* x, float* out, int tokens, bool add) {
  if (tokens == 0) return;
  const KernelSet& set = team.set;
  int tiles = divide_up(tokens, kTileTokens), threads = team.pool.threads();
  size_t tile_bytes = set.tile_bytes(matrix.format), slice_stride = tiles * tile_bytes;
  uint8_t* prepared = team.shared.reserve<uint8_t>(divide_up(matrix.depth, kSlice) * slice_stride);

  team.pool.run_if(size_t(tokens) * matrix.depth > kInputsWorthSharing, tokens, [&](int token, int) {
    set.prepare_token(matrix, x + size_t(token) * matrix.inputs, token % kTileTokens,
                      prepared + token / kTileTokens * tile_bytes, slice_stride);
  });

  int runs = std::min(divide_up(kTasksPerThread * threads, matrix.panels), tiles / kFewestTilesInRun);
  runs = std::max(runs, divide_up(tiles, kMostTilesInRun));
  int run_tiles = divide_up(tiles, runs), run_tokens = run_tiles * kTileTokens;
  runs = divide_up(tiles, run_tiles);
  size_t sums_bytes = sizeof(float) * run_tokens * kPanel;
  size_t thread_bytes = sums_bytes + kSlice * kPanel;
  uint8_t* scratch = team.per_thread.reserve<uint8_t>(threads * thread_bytes);

  team.pool.run(runs * matrix.panels, [&](int task, int thread) {
    int run = task / matrix.panels, first_token = run * run_tokens;
    uint8_t* own = scratch + thread * thread_bytes;
    set.multiply_panel(matrix, {prepared + run * run_tiles * tile_bytes, slice_stride,
                                task % matrix.panels, std::min(run_tokens, tokens - first_token),
                                out + size_t(first_token) * matrix.outputs, size_t(matrix.outputs),
                                add, reinterpret_cast<float*>(own), own + sums_bytes});
  });
}

}  // namespace llmserve
