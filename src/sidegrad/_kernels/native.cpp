// The supervised contrastive loss and its gradient in float32, fused, for CPUs.
//
// The interface is plain C, so one build serves every torch and Python version. native.py calls it.
//
// Rows are sorted by label and scaled to one length. With E = exp(z z^T / t) off the diagonal, one
// pass sums E's rows and a second accumulates (E_ij / sum_i + E_ij / sum_j) z_j. E is symmetric and
// never stored: each pass makes the tiles on and below its diagonal, and uses each for both its
// rows and its columns. No maximum is subtracted, which is safe for t >= 0.02.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

using Index = int64_t;
constexpr int TILE = 64;  // a tile of scores fills half of a small L1 cache
constexpr int LINE = 16;  // floats in a cache line, and in the widest vector
constexpr Index IGNORED_LABEL = -100;

// An array of floats on a cache line, with no initial value.
struct Floats {
  explicit Floats(Index size) : storage(new float[size + LINE]) {
    data = storage.get() + (-reinterpret_cast<uintptr_t>(storage.get()) / sizeof(float)) % LINE;
  }
  std::unique_ptr<float[]> storage;
  float *data;
};

// What the tiles work on. Rows are padded with zeros to whole tiles.
struct Work {
  Index rows, features;
  Index pitch;          // of a row in z and push; odd in cache lines, to spread over the sets
  float *z, *push;      // [row][pitch]; in the first pass, push holds vectors of partial sums
  float *zt, *push_t;   // the same two, tile by tile, as [tile][pitch][TILE]
  float *sums, *shares; // [row]: E's row sums; their reciprocals, or 0 for a row that is no anchor
};

template <typename Element, int LANES> struct Vector {
  typedef Element Type __attribute__((vector_size(4 * LANES), may_alias));
};

// The arithmetic, for vectors of LANES floats, of which 4 x COLUMNS fit in the registers.
template <int LANES, int COLUMNS> struct Tiles {
  using V = typename Vector<float, LANES>::Type;
  using I = typename Vector<int32_t, LANES>::Type;
  using U = typename Vector<uint32_t, LANES>::Type;

  static INLINE V &at(const float *address) { return *(V *)address; }

  // sum[m][n] += sum_k a[m][k] b[k][n], on a block of M rows and N vectors.
  template <int M, int N>
  static INLINE void product(V (&sum)[M][N], const float *a, Index a_m, Index a_k, const float *b,
                             Index b_k, Index depth) {
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++, a += a_k, b += b_k)
      UNROLLED for (int m = 0; m < M; m++)
        UNROLLED for (int n = 0; n < N; n++) sum[m][n] += a[m * a_m] * at(b + n * LANES);
  }

  // The same, added to c[m][n]. A sum that starts from zero rounds less.
  template <int M, int N>
  static INLINE void add_product(const float *a, Index a_m, const float *b, Index b_k, Index depth,
                                 float *c, Index c_m) {
    V sum[M][N] = {};
    product(sum, a, a_m, 1, b, b_k, depth);
    UNROLLED for (int m = 0; m < M; m++)
      UNROLLED for (int n = 0; n < N; n++) at(c + m * c_m + n * LANES) += sum[m][n];
  }

  // x = 2^x, within 2e-7, while the result is a normal float.
  static INLINE void exp2(V &x) {
    constexpr float ROUNDER = 12582912;  // adding it leaves the nearest integer in the low bits
    V rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    V p = 1.3276471e-3f * f + 9.6755410e-3f;
    p = (((p * f + 5.5507132e-2f) * f + 2.4022120e-1f) * f + 6.9314697e-1f) * f + 1.0000001f;
    x = (V)((U)p + ((U)rounded << 23));
  }

  // One pass over the scores between the rows from i and the rows from j, with j <= i. A diagonal
  // tile is its own transpose, so its columns alone give everything.
  template <bool GRADIENT, bool DIAGONAL> static INLINE void tile(const Work &w, Index i, Index j) {
    alignas(64) float e[TILE][TILE];
    const float *zi = w.zt + i * w.pitch, *zj = w.zt + j * w.pitch;
    const int height = std::min<Index>(TILE, w.rows - i);
    float *push = w.push + i * w.pitch;
    I lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int n0 = 0; n0 < TILE; n0 += COLUMNS * LANES) {
      V columns[COLUMNS];  // the columns' shares, or their sums so far
      UNROLLED for (int n = 0; n < COLUMNS; n++)
        columns[n] = GRADIENT ? at(w.shares + j + n0 + n * LANES) : V{};
      for (int m0 = 0; m0 < height; m0 += 4) {
        V scores[4][COLUMNS] = {};
        product(scores, zi + m0, 1, TILE, zj + n0, TILE, w.features);
        UNROLLED for (int m = m0; m < m0 + 4; m++) {
          if (!GRADIENT && m >= height) break;
          V row = {};
          UNROLLED for (int n = 0; n < COLUMNS; n++) {
            V x = scores[m - m0][n];
            exp2(x);
            if (DIAGONAL) x = (V)((I)x & (lanes != m - n0 - n * LANES));
            if (GRADIENT) at(&e[m][n0 + n * LANES]) = x * (w.shares[i + m] + columns[n]);
            else row = n ? row + x : x, columns[n] += x;
          }
          if (!GRADIENT && !DIAGONAL) at(push + m * w.pitch) += row;  // its lanes are added later
        }
      }
      if (!GRADIENT)
        UNROLLED for (int n = 0; n < COLUMNS; n++) at(w.sums + j + n0 + n * LANES) += columns[n];
    }
    if (!GRADIENT) return;

    for (Index d = 0; d < w.features; d += 4)
      for (int n = 0; n < TILE; n += COLUMNS * LANES)
        add_product<4, COLUMNS>(zi + d * TILE, TILE, &e[0][n], TILE, height,
                                w.push_t + j * w.pitch + d * TILE + n, TILE);
    if (DIAGONAL) return;
    std::memset(e + height, 0, (TILE - height) * sizeof e[0]);
    const float *z = w.z + j * w.pitch;
    Index d = 0;
    for (; d + COLUMNS * LANES <= w.features; d += COLUMNS * LANES)
      for (int m = 0; m < height; m += 4)
        add_product<4, COLUMNS>(e[m], TILE, z + d, w.pitch, TILE, push + m * w.pitch + d, w.pitch);
    for (; d < w.features; d += LANES)
      for (int m = 0; m < height; m += 4 * COLUMNS)
        add_product<4 * COLUMNS, 1>(e[m], TILE, z + d, w.pitch, TILE, push + m * w.pitch + d,
                                    w.pitch);
  }

  static INLINE void pass(const Work &w, bool gradient, Index i, Index j) {
    if (i == j) gradient ? tile<true, true>(w, i, j) : tile<false, true>(w, i, j);
    else gradient ? tile<true, false>(w, i, j) : tile<false, false>(w, i, j);
  }
};

using Pass = void (*)(const Work &, bool, Index, Index);
#define PASS(name, ...) \
  void name(const Work &w, bool g, Index i, Index j) { Tiles<__VA_ARGS__>::pass(w, g, i, j); }

PASS(portable, 4, 2)
#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) PASS(avx2, 8, 2)
__attribute__((target("avx512f,avx512dq,fma"))) PASS(avx512, 16, 4)
#endif

Pass pass_for(int instructions) {
#if defined(__x86_64__)
  const bool fma = __builtin_cpu_supports("fma");
  if (instructions == 2 && fma && __builtin_cpu_supports("avx512dq")) return avx512;
  if (instructions == 1 && fma && __builtin_cpu_supports("avx2")) return avx2;
#endif
  return instructions == 0 ? portable : nullptr;
}

// Run every tile once. Call it from all threads of a team.
//
// Round r takes the pairs of panels whose numbers add up to r, so no two threads touch one row, and
// each row's sums have one order whatever the number of threads.
void all_tiles(Pass pass, const Work &w, bool gradient) {
  const Index side = TILE * std::clamp<Index>(w.rows / (32 * TILE), 1, w.features > 128 ? 1 : 4);
  const Index panels = (w.rows + side - 1) / side;
  for (Index round = 0; round < panels; round++) {
#pragma omp for schedule(dynamic)
    for (Index a = 0; a < panels; a++) {
      const Index b = (round - a + panels) % panels;
      for (Index i = a * side; b <= a && i < std::min((a + 1) * side, w.rows); i += TILE)
        for (Index j = b * side; j < (b + 1) * side && j <= i; j += TILE) pass(w, gradient, i, j);
    }
  }
}

INLINE double dot(const float *a, const float *b, Index size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index d = 0; d < size; d++) sum += double(a[d]) * b[d];
  return sum;
}

// to[c][r] += from[r][c], or = without ADD, on a block of `rows` x `columns`, both multiples of 4.
template <bool ADD>
void transpose(const float *__restrict from, Index from_pitch, float *__restrict to, Index to_pitch,
               Index rows, Index columns) {
  for (Index r = 0; r < rows; r += 4)
    for (Index c = 0; c < columns; c += 4)
      UNROLLED for (int y = 0; y < 4; y++)
        UNROLLED for (int x = 0; x < 4; x++) {
          float &target = to[(c + y) * to_pitch + r + x];
          target = (ADD ? target : 0.f) + from[(r + x) * from_pitch + c + y];
        }
}

void contrast(Pass pass, const float *input, const Index *labels, Index count, Index features,
              double temperature, bool mean, int threads, float *loss, float *gradient) {
  std::vector<Index> order, starts;  // the rows that take part, by label; where each label begins
  for (Index row = 0; row < count; row++)
    if (labels[row] != IGNORED_LABEL) order.push_back(row);
    else if (gradient) std::fill_n(gradient + row * features, features, 0.f);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return labels[a] < labels[b]; });
  const Index rows = order.size();
  for (Index r = 0; r <= rows; r++)
    if (r == 0 || r == rows || labels[order[r]] != labels[order[r - 1]]) starts.push_back(r);
  const Index groups = starts.size() - 1;
  Index anchors = 0;
  for (Index g = 0; g < groups; g++)
    if (starts[g + 1] - starts[g] > 1) anchors += starts[g + 1] - starts[g];
  const double weight = mean ? 1.0 / std::max<Index>(anchors, 1) : 1.0;

  const Index padded = (rows + TILE - 1) / TILE * TILE;
  const Index pitch = ((features + LINE - 1) / LINE | 1) * LINE;
  const Index size = padded * pitch, quads = (features + 3) / 4 * 4;
  Floats z(size), zt(size), push(size), push_t(gradient ? size : 0), sums(padded), shares(padded);
  std::vector<double> inverse_lengths(rows), losses(groups);
  const Work w = {rows,    features,    pitch,     z.data,     push.data,
                  zt.data, push_t.data, sums.data, shares.data};
  const double length = std::sqrt(M_LOG2E / temperature);  // of each z, so that E = 2^(z z^T)

#pragma omp parallel num_threads(threads) if (rows * rows * (features + 16) > 1 << 18)
  {
#pragma omp for
    for (Index first = 0; first < padded; first += TILE) {
      for (float *array : {w.z, w.push}) std::fill_n(array + first * pitch, TILE * pitch, 0.f);
      for (float *array : {w.sums, w.shares}) std::fill_n(array + first, TILE, 0.f);
      if (gradient) std::fill_n(w.push_t + first * pitch, TILE * pitch, 0.f);
      for (Index r = first; r < std::min(first + TILE, rows); r++) {
        const float *row = input + order[r] * features;
        const double square = dot(row, row, features);  // cannot overflow or vanish
        const double inverse = square == 0 ? 0 : std::sqrt(square) / square;  // NaN at infinity
        inverse_lengths[r] = inverse;
        for (Index d = 0; d < features; d++) w.z[r * pitch + d] = row[d] * (inverse * length);
      }
      transpose<false>(w.z + first * pitch, pitch, w.zt + first * pitch, TILE, TILE, quads);
    }
    all_tiles(pass, w, false);

    // The positives need only each label's sum. All its rows have equally many, so their pull is
    // symmetric too. Here push serves as the scratch row and then starts from that pull.
#pragma omp for schedule(guided)
    for (Index g = 0; g < groups; g++) {
      const Index first = starts[g], last = starts[g + 1] - 1, positives = last - first;
      for (Index r = first; r <= last; r++)
        for (int lane = 0; lane < LINE; lane++)
          w.sums[r] += std::exchange(w.push[r * pitch + lane], 0);
      if (positives == 0) continue;
      float *total = w.push + last * pitch;
      for (Index r = first; r <= last; r++)
        for (Index d = 0; d < features; d++) total[d] += w.z[r * pitch + d];
      for (Index r = first; r <= last; r++) {
        float *pull = w.push + r * pitch;
        const float *own = w.z + r * pitch, factor = -2.f / positives;
        for (Index d = 0; d < features; d++) pull[d] = (total[d] - own[d]) * factor;
        losses[g] += std::log(double(w.sums[r])) + dot(own, pull, features) * (M_LN2 / 2);
        w.shares[r] = 1 / w.sums[r];
      }
    }

    if (gradient) {
      all_tiles(pass, w, true);
#pragma omp for
      for (Index first = 0; first < padded; first += TILE) {
        transpose<true>(w.push_t + first * pitch, TILE, w.push + first * pitch, pitch, quads, TILE);
        for (Index r = first; r < std::min(first + TILE, rows); r++) {
          // Scaling to length one passes only the part of the gradient that lies across the row.
          const float *own = w.z + r * pitch, *grad = w.push + r * pitch;
          const double square = dot(own, own, features);
          const double along = square == 0 ? 0 : dot(own, grad, features) / square;
          const double factor = inverse_lengths[r] * weight / (temperature * length);
          float *result = gradient + order[r] * features;
          for (Index d = 0; d < features; d++) result[d] = (grad[d] - along * own[d]) * factor;
        }
      }
    }
  }
  double total = 0;
  for (double part : losses) total += part;
  // The integer step of exp2 can turn a NaN into a number, so look for one at the source.
  for (double inverse : inverse_lengths) total += 0 * inverse;
  *loss = total * weight;
}

}  // namespace

extern "C" {

// Whether this CPU has the instructions: 0 for portable code, 1 for AVX2, 2 for AVX-512.
int sidegrad_supports(int instructions) { return pass_for(instructions) != nullptr; }

// Write the mean or summed loss of `input` [count][features], and its gradient unless that is null.
// Returns 0, or 1 if memory ran out.
int sidegrad_contrast(int instructions, const float *input, const int64_t *labels, int64_t count,
                      int64_t features, double temperature, int mean, int threads, float *loss,
                      float *gradient) {
  try {
    contrast(pass_for(instructions), input, labels, count, features, temperature, mean, threads,
             loss, gradient);
    return 0;
  } catch (const std::bad_alloc &) {
    return 1;
  }
}
}
