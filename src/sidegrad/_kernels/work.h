// What the tiles of the contrastive loss work on.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using Index = int64_t;
constexpr int TILE = 64;                  // a tile of scores fills half of a small L1 cache
constexpr int LINE = 16;                  // floats in a cache line, and in the widest vector
constexpr int CHUNK = (TILE + 1) * LINE;  // a line of each row of a tile; one more spreads the sets
constexpr float LOWEST = -1e4;            // below every score
constexpr float NEGLIGIBLE = -48;         // a power of two; smaller terms would breed denormals

enum Set { NEGATIVES, POSITIVES };
enum Job { PREPARE, SUMS, PUSH, FINISH };

struct Range {
  int32_t first, last;
};

// Rows are sorted, anchors first and then by label, and padded with zeros to whole tiles.
struct Work {
  Index rows, features, chunks;
  Index anchor_tiles;  // the tiles that hold an anchor
  bool cold;           // whether the exponentials need a maximum subtracted
  double temperature;
  const float *input;
  float *gradient;          // or null
  const Index *order;       // [row]: its place in the input
  const int32_t *groups;    // [row]: its label's number, or -1 for padding
  const Range *ranges;      // [tile]: the groups in it
  double *inverse_lengths;  // [row]
  float *z, *push;          // [tile][chunk][row][feature]
  float *zt;                // z again, as [line of rows][feature][row]

  // The first pass sums 2^(score - top) over each set, and the scores of the positives. For the
  // second pass, each sum is replaced by the derivative of the row's loss for it.
  float *tops[2], *sums[2], *pulls;  // [row]

  float *kept;  // [slot][row][column]: the scores of the first `slots` tiles
  Index slots;

  // Of each z, so that a score is z z^T, in powers of two.
  double length() const { return std::sqrt(M_LOG2E / temperature); }
  int height(Index first) const { return std::min<Index>(TILE, rows - first); }
  Index tile_at(Index first) const { return first / TILE * chunks * CHUNK; }

  // How many pairs of tiles come before those of the tile `tile` of rows.
  Index pairs_before(Index tile) const {
    const Index square = std::min(tile, anchor_tiles);
    return square * (square + 1) / 2 + (tile - square) * anchor_tiles;
  }
};
