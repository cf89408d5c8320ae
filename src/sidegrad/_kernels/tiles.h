// The arithmetic on one tile. native.cpp includes this once for each instruction set, and defines
// TARGET, the floats in a vector (LANES), and the vectors in a row of a block of registers (COLUMNS).

#define INLINE TARGET inline __attribute__((always_inline))
#define APART TARGET __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float V __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t I __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t U __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));
using Square = float (*)[TILE];
constexpr int VECTORS = TILE / LANES, BLOCK = COLUMNS * LANES;

INLINE V &at(const float *address) { return *(V *)address; }
INLINE V only(I mask, V x) { return (V)((I)x & mask); }
template <typename T> INLINE T larger(T a, T b) { return a > b ? a : b; }

// The sum of the lanes, or the largest.
template <bool LARGEST> INLINE float reduced(V x) {
  Quad q[LANES / 4];
  std::memcpy(q, &x, sizeof x);
  UNROLLED for (int n = 1; n < LANES / 4; n++) q[0] = LARGEST ? larger(q[0], q[n]) : q[0] + q[n];
  const Quad y = q[0];
  return LARGEST ? larger(larger(y[0], y[2]), larger(y[1], y[3])) : (y[0] + y[2]) + (y[1] + y[3]);
}

// 2^x, within 2e-7, while the result is a normal float.
INLINE V power(V x) {
  constexpr float ROUNDER = 12582912;  // adding it leaves the nearest integer in the low bits
  V rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
  V p = 1.3276471e-3f * f + 9.6755410e-3f;
  p = (((p * f + 5.5507132e-2f) * f + 2.4022120e-1f) * f + 6.9314697e-1f) * f + 1.0000001f;
  return (V)((U)p + ((U)rounded << 23));
}

INLINE V power_of_small(V x) { return power(larger(x, V{} + NEGLIGIBLE)); }

// Ask for `lines` cache lines from `ahead` floats past `address`, which may lie past the array.
INLINE void fetch(const float *address, Index ahead, int lines) {
  const uintptr_t first = uintptr_t(address) + ahead * sizeof(float);
  UNROLLED for (int n = 0; n < lines; n++) __builtin_prefetch((const void *)(first + n * 64), 0, 2);
}

// c[m][n] = sum_k a[m][k] b[k][n], or += with `add`, on M rows and N vectors. The rows of b are
// lines. Each further line of b and c lies `b_line` and `c_line` floats on.
template <int M, int N>
INLINE void product(const float *a, Index a_m, Index a_k, const float *b, Index b_line, Index depth,
                    float *c, Index c_m, Index c_line, bool add) {
  V sum[M][N] = {};  // a sum that starts from zero rounds less
#pragma GCC unroll 4
  for (Index k = 0; k < depth; k++, a += a_k, b += LINE)
    UNROLLED for (int m = 0; m < M; m++)
      UNROLLED for (int n = 0; n < N; n++)
        sum[m][n] += a[m * a_m] * at(b + n * LANES / LINE * b_line + n * LANES % LINE);
  UNROLLED for (int m = 0; m < M; m++)
    UNROLLED for (int n = 0; n < N; n++) {
      V &target = at(c + m * c_m + n * LANES / LINE * c_line + n * LANES % LINE);
      target = add ? target + sum[m][n] : sum[m][n];
    }
}

// The scores between the rows from i and the rows from j, over as many features at once as L1 holds.
APART void score(const Work &w, Index i, Index j, Square s) {
  constexpr Index DEPTH = 2048 / std::max(BLOCK, LINE);
  const Index strip = w.chunks * LINE * LINE, height = w.height(i);
  for (Index d = 0; d < w.features; d += DEPTH) {
    const Index depth = std::min(DEPTH, w.features - d);
    for (Index n = 0; n < TILE; n += BLOCK)
      for (Index m = 0; m < height; m += 4) {
        const float *a = w.zt + ((i + m) >> 4) * strip + d * LINE + (m & 15);
        const float *b = w.zt + ((j + n) >> 4) * strip + d * LINE + (n & 15);
        if (d + DEPTH < w.features) {  // each block asks for its part of the next features
          constexpr int LINES = DEPTH * BLOCK / TILE / 4;
          const Index ahead = (d + DEPTH + (n / BLOCK * 4 + m / 4 % 4) * LINES) * LINE;
          for (Index first : {i, j}) fetch(w.zt + ((first + m) >> 4) * strip, ahead, LINES);
        }
        if (d) product<4, COLUMNS>(a, 1, LINE, b, strip, depth, &s[m][n], TILE, LINE, true);
        else product<4, COLUMNS>(a, 1, LINE, b, strip, depth, &s[m][n], TILE, LINE, false);
      }
  }
}

// Which of the rows from `column` are in a set of the row `row`. Only a MIXED tile has positives.
template <bool MIXED> INLINE I members(const Work &w, Set set, Index row, Index column) {
  if (!MIXED) return I{} - (set == NEGATIVES);
  I lanes, groups;
  UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  std::memcpy(&groups, w.groups + column, sizeof groups);
  const I same = groups == w.groups[row];
  return set == POSITIVES ? same & (lanes != int32_t(row - column)) : ~same & (groups >= 0);
}

// Raise the tops of the rows from `first` to at least `found`, and scale their sums to match.
INLINE void raise(const Work &w, Set set, Index first, const float *found) {
  for (int n = 0; n < TILE; n += LANES) {
    V &top = at(w.tops[set] + first + n), &sum = at(w.sums[set] + first + n);
    sum = at(found + n) > top ? sum * power_of_small(top - at(found + n)) : sum;
    top = larger(top, at(found + n));
  }
}

template <bool MIXED> INLINE void find_tops(const Work &w, Set set, Index i, Index j, Square s) {
  alignas(64) float rows[TILE], columns[TILE];
  std::fill_n(rows, TILE, LOWEST), std::fill_n(columns, TILE, LOWEST);
  for (int m = 0, height = w.height(i); m < height; m++) {
    V row = V{} + LOWEST;
    UNROLLED for (int n = 0; n < TILE; n += LANES) {
      const V x = members<MIXED>(w, set, i + m, j + n) ? at(&s[m][n]) : V{} + LOWEST;
      row = larger(row, x), at(columns + n) = larger(at(columns + n), x);
    }
    rows[m] = reduced<true>(row);
  }
  raise(w, set, i, rows), raise(w, set, j, columns);
}

// The first pass. A diagonal tile is its own transpose, so its columns alone give everything.
template <bool MIXED, bool COLD, Set SET>
APART void add_terms(const Work w, Index i, Index j, Square s) {
  if (COLD) find_tops<MIXED>(w, SET, i, j, s);
  V columns[VECTORS] = {}, column_pulls[VECTORS] = {};
  for (int m = 0, height = w.height(i); m < height; m++) {
    V row = {}, pull = {};
    UNROLLED for (int n = 0; n < VECTORS; n++) {
      const V x = at(&s[m][n * LANES]);
      const I in = members<MIXED>(w, SET, i + m, j + n * LANES);
      const V term = only(in, COLD ? power_of_small(x - w.tops[SET][i + m]) : power(x));
      row = n ? row + term : term;
      columns[n] += COLD ? only(in, power_of_small(x - at(w.tops[SET] + j + n * LANES))) : term;
      if (SET == POSITIVES) pull += only(in, x), column_pulls[n] += only(in, x);
    }
    if (i != j) w.sums[SET][i + m] += reduced<false>(row);
    if (i != j && SET == POSITIVES) w.pulls[i + m] += reduced<false>(pull);
  }
  UNROLLED for (int n = 0; n < VECTORS; n++) {
    at(w.sums[SET] + j + n * LANES) += columns[n];
    if (SET == POSITIVES) at(w.pulls + j + n * LANES) += column_pulls[n];
  }
}

// The derivative for each score, of its row's loss and its column's.
template <bool MIXED, bool COLD>
APART void weigh(const Work w, Index i, Index j, Square s, Square weights) {
  for (Index m = 0, height = w.height(i); m < height; m++) {
    const Index r = i + m;
    const V share[] = {w.sums[0][r] - V{}, w.sums[1][r] - V{}}, pull = w.pulls[r] - V{};
    const V top[] = {w.tops[0][r] - V{}, w.tops[1][r] - V{}};
#pragma GCC unroll 4
    for (Index n = 0; n < TILE; n += LANES) {
      const Index c = j + n;
      const I same = members<MIXED>(w, POSITIVES, r, c);
      const V x = at(&s[m][n]), own = same ? share[1] : share[0];
      const V other = same ? at(w.sums[1] + c) : at(w.sums[0] + c);
      V weight = !COLD ? power(x) * (own + other)
                       : own * power_of_small(x - (same ? top[1] : top[0])) +
                             other * power_of_small(x - (same ? at(w.tops[1] + c) : at(w.tops[0] + c)));
      if (MIXED) weight = same ? weight + (pull + at(w.pulls + c))
                               : only(members<MIXED>(w, NEGATIVES, r, c), weight);
      at(&weights[m][n]) = weight;
    }
  }
}

// push[to + m] += sum_k weights[m][k] z[from + k], on N vectors of features from d, M rows at once.
template <int M, int N, int W_M, int W_K>
INLINE void push_features(const Work &w, const float *weights, Index to, Index from, Index d) {
  const Index place = d / LINE * CHUNK + d % LINE, depth = w.height(from), height = w.height(to);
  const float *z = w.z + w.tile_at(from) + place;
  float *push = w.push + w.tile_at(to) + place;
  constexpr int LINES = (N * LANES + LINE - 1) / LINE;
  for (Index m = 0; m < height;) {
    for (int line = LINES; d + N * LANES < w.features && line < 2 * LINES; line++)
      fetch(z, line * CHUNK + m * LINE, M), fetch(push, line * CHUNK + m * LINE, M);
    const float *a = weights + m * W_M;
    float *c = push + m * LINE;
    if (m + M <= height) product<M, N>(a, W_M, W_K, z, CHUNK, depth, c, LINE, CHUNK, true), m += M;
    else if (m + 4 <= height) product<4, N>(a, W_M, W_K, z, CHUNK, depth, c, LINE, CHUNK, true), m += 4;
    else product<1, N>(a, W_M, W_K, z, CHUNK, depth, c, LINE, CHUNK, true), m++;
  }
}

template <int W_M, int W_K>
APART void push_rows(const Work &w, const float *weights, Index to, Index from) {
  Index d = 0;
  for (; d + BLOCK - LANES < w.features; d += BLOCK)
    push_features<LANES == 4 ? 4 : 6, COLUMNS, W_M, W_K>(w, weights, to, from, d);
  for (; d < w.features; d += LANES) push_features<8, 1, W_M, W_K>(w, weights, to, from, d);
}

template <bool MIXED, bool COLD> INLINE void pass(const Work &w, Job job, Index i, Index j) {
  alignas(64) float scratch[TILE][TILE];
  const Index slot = w.pairs_before(i / TILE) + j / TILE;
  const Square s = slot < w.slots ? Square(w.kept + slot * TILE * TILE) : scratch;
  if (job == SUMS || slot >= w.slots) score(w, i, j, s);
  if (job == SUMS) {
    add_terms<MIXED, COLD, NEGATIVES>(w, i, j, s);
    if constexpr (MIXED) add_terms<MIXED, COLD, POSITIVES>(w, i, j, s);
    return;
  }
  weigh<MIXED, COLD>(w, i, j, s, scratch);
  push_rows<1, TILE>(w, scratch[0], j, i);
  if (i != j) push_rows<TILE, 1>(w, scratch[0], i, j);
}

INLINE double dot(const float *a, const float *b, Index size) {
  double sums[LINE] = {}, sum = 0;
  Index d = 0;
  for (; d + LINE <= size; d += LINE)
    for (int lane = 0; lane < LINE; lane++) sums[lane] += double(a[d + lane]) * b[d + lane];
  for (; d < size; d++) sum += double(a[d]) * b[d];
  for (double part : sums) sum += part;
  return sum;
}

// Scale the rows from `first` to one length, and lay them out for the products.
APART void prepare(const Work &w, Index first) {
  float *z = w.z + w.tile_at(first);
  std::fill_n(z + (w.chunks - 1) * CHUNK, CHUNK, 0.f);
  if (w.height(first) < TILE) std::fill_n(z, w.chunks * CHUNK, 0.f);
  if (w.gradient) std::fill_n(w.push + w.tile_at(first), w.chunks * CHUNK, 0.f);
  for (Index m = 0; m < w.height(first); m++) {
    const float *row = w.input + w.order[first + m] * w.features;
    const double square = dot(row, row, w.features);  // cannot overflow or vanish
    const double inverse = square == 0 ? 0 : std::sqrt(square) / square;  // NaN at infinity
    const double factor = inverse * w.length();
    w.inverse_lengths[first + m] = inverse;
    float *to = z + m * LINE;
    Index d = 0;
    for (; d + LINE <= w.features; d += LINE, to += CHUNK)
      for (int lane = 0; lane < LINE; lane++) to[lane] = row[d + lane] * factor;
    for (; d < w.features; d++) *to++ = row[d] * factor;
  }
  for (Index m = 0; m < TILE; m += LINE)
    for (Index chunk = 0; chunk < w.chunks; chunk++) {
      const float *__restrict from = z + chunk * CHUNK + m * LINE;
      float *__restrict to = w.zt + ((first + m) * w.chunks + chunk * LINE) * LINE;
      for (int r = 0; r < LINE; r += 4)
        for (int c = 0; c < LINE; c += 4)
          UNROLLED for (int y = 0; y < 4; y++)
            UNROLLED for (int x = 0; x < 4; x++)
              to[(c + y) * LINE + r + x] = from[(r + x) * LINE + c + y];
    }
}

// Scaling to length one passes only the part of the gradient that lies across the row.
APART void finish(const Work &w, Index first) {
  for (Index m = 0; m < w.height(first); m++) {
    const Index place = w.order[first + m] * w.features;
    const float *row = w.input + place, *from = w.push + w.tile_at(first) + m * LINE;
    float *result = w.gradient + place;
    Index d = 0;
    for (; d + LINE <= w.features; d += LINE, from += CHUNK)
      std::memcpy(result + d, from, LINE * sizeof(float));
    std::copy_n(from, w.features - d, result + d);
    const double inverse = w.inverse_lengths[first + m];
    const double along = dot(row, result, w.features) * inverse * inverse;
    const double factor = inverse / (w.temperature * w.length());
    for (d = 0; d < w.features; d++) result[d] = (result[d] - along * row[d]) * factor;
  }
}

// One job on the rows from i, and for a pass the rows from j, with j <= i.
TARGET void run(const Work &w, Job job, Index i, Index j) {
  if (job == PREPARE) return prepare(w, i);
  if (job == FINISH) return finish(w, i);
  const Range a = w.ranges[i / TILE], b = w.ranges[j / TILE];
  const bool mixed = a.first <= b.last && b.first <= a.last;
  if (w.cold) mixed ? pass<true, true>(w, job, i, j) : pass<false, true>(w, job, i, j);
  else mixed ? pass<true, false>(w, job, i, j) : pass<false, false>(w, job, i, j);
}

#undef INLINE
#undef APART
#undef UNROLLED
#undef TARGET
