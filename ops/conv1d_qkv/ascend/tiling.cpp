#include "tiling.h"

#include <algorithm>

namespace pk::ascend {
namespace {

// Passes of the vector pipe over each element, with and without the norm.
constexpr int64_t kQkPasses = 17, kVPasses = 13;
// Before its first token a task reads weights and history, which is like this many more tokens.
constexpr int64_t kSetupRows = 4;
// Wide tiles make long transfers, so a narrower split has to be this much faster to win.
constexpr int64_t kNarrowingPercent = 110;

int widest_span(int64_t head_dim, int ub_bytes) {
  const int head = static_cast<int>(head_dim);
  int span = kTile / head * head;
  while (span > head && ConvBuffers{span}.arena.used > ub_bytes) span -= head;
  return span;
}

// The time of a group's busiest core, in elements.
int64_t duration(const ConvGroup& group, const ConvShape& shape) {
  if (group.channels == 0) return 0;
  const int64_t heads = divide_up(divide_up(group.channels, shape.head_dim), group.tiles);
  return divide_up(group.tasks(), group.cores) * heads * shape.head_dim *
         (divide_up(shape.rows, group.runs) + kSetupRows);
}

ConvGroup split_group(int64_t first, int64_t channels, int64_t cores, const ConvTiling& tiling) {
  const ConvShape& shape = tiling.shape;
  if (channels == 0) return {first, 0, 0, 0, 0};
  const auto with_tiles = [&](int64_t tiles) {
    return ConvGroup{first, channels, tiles, std::clamp<int64_t>(cores / tiles, 1, shape.rows),
                     cores};
  };
  const int64_t fewest = divide_up(channels, tiling.span);
  const int64_t most_tiles =
      std::min(divide_up(channels, shape.head_dim), divide_up(fewest, cores) * cores);
  int64_t best = duration(with_tiles(fewest), shape);
  for (int64_t tiles = fewest + 1; tiles <= most_tiles; ++tiles) {
    best = std::min(best, duration(with_tiles(tiles), shape));
  }
  int64_t tiles = fewest;
  while (duration(with_tiles(tiles), shape) * 100 > best * kNarrowingPercent) ++tiles;
  return with_tiles(tiles);
}

}  // namespace

ConvTiling tile_convolution(const ConvShape& shape, int ub_bytes, int vector_cores) {
  ConvTiling best{shape, widest_span(shape.head_dim, ub_bytes), {}, {}};
  const int64_t qk_work = shape.qk_channels * kQkPasses, v_work = shape.v_channels * kVPasses;
  const int64_t fair_share = vector_cores * qk_work / (qk_work + v_work);
  const int64_t fewest = v_work ? qk_work > 0 : vector_cores;
  const int64_t most_cores = qk_work ? vector_cores - (v_work > 0) : 0;
  int64_t shortest = INT64_MAX;
  // Tiles rarely divide the fair share of cores, so its neighbours are tried too.
  for (int64_t near = fair_share - 2; near <= fair_share + 3; ++near) {
    const int64_t cores = std::clamp(near, fewest, most_cores);
    const ConvGroup qk = split_group(0, shape.qk_channels, cores, best);
    const ConvGroup v =
        split_group(shape.qk_channels, shape.v_channels, vector_cores - cores, best);
    const int64_t time = std::max(duration(qk, shape) * kQkPasses, duration(v, shape) * kVPasses);
    if (time < shortest) {
      shortest = time;
      best.qk = qk;
      best.v = v;
    }
  }
  return best;
}

}  // namespace pk::ascend
