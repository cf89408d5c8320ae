// The supervised contrastive loss in every form, and its gradient, in float32, fused, for CPUs.
//
// The interface is plain C, so one build serves every torch and Python version. native.py calls it.
//
// Scores are symmetric, so each pass takes the tiles on and below their diagonal, and uses each for
// both its rows and its columns. The first pass sums each row's exponentials, apart for negatives
// and positives. Every form of the loss is a function of those sums. The second pass turns its
// derivatives into a weight for each score, and adds up the weighted rows.

#include <memory>
#include <new>
#include <vector>

#include "work.h"

namespace {

namespace portable {
#define TARGET
constexpr int LANES = 4, COLUMNS = 2;
#include "tiles.h"
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma")))
constexpr int LANES = 8, COLUMNS = 2;
#include "tiles.h"
}  // namespace avx2

namespace avx512 {
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
constexpr int LANES = 16, COLUMNS = 4;
#include "tiles.h"
}  // namespace avx512
#endif

using Run = void (*)(const Work &, Job, Index, Index);

Run run_for(int instructions) {
#if defined(__x86_64__)
  const bool fma = __builtin_cpu_supports("fma");
  if (instructions == 2 && fma && __builtin_cpu_supports("avx512dq")) return avx512::run;
  if (instructions == 1 && fma && __builtin_cpu_supports("avx2")) return avx2::run;
#endif
  return instructions == 0 ? portable::run : nullptr;
}

constexpr Index IGNORED_LABEL = -100;
constexpr double COLD_BELOW = 0.02;  // from here on, exp(+-1 / t) leaves room for sums in a float
constexpr Index KEPT_FROM = 96;      // features; narrower scores are as cheap to compute again

struct Form {
  double temperature;
  bool inside_log, in_denominator;
};

// An array of floats on a cache line, with no initial value.
struct Floats {
  explicit Floats(Index size) : storage(new float[size + LINE]) {
    data = storage.get() + (-reinterpret_cast<uintptr_t>(storage.get()) / sizeof(float)) % LINE;
  }
  std::unique_ptr<float[]> storage;
  float *data;
};

// The rows that take part, anchors first and then by label. Few tiles then hold positives.
struct Sorted {
  Sorted(const Index *labels, Index count, Index leading) {
    for (Index row = 0; row < count; row++)
      if (labels[row] != IGNORED_LABEL) order.push_back(row);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return labels[a] < labels[b]; });
    const Index rows = order.size();
    std::vector<int32_t> numbers(count);
    for (Index r = 0; r < rows; r++) {
      if (r == 0 || labels[order[r]] != labels[order[r - 1]]) sizes.push_back(0);
      numbers[order[r]] = sizes.size() - 1, sizes.back()++;
    }
    const auto is_anchor = [&](Index row) { return row < leading; };
    anchors = std::stable_partition(order.begin(), order.end(), is_anchor) - order.begin();
    for (Index row : order) groups.push_back(numbers[row]);
    for (Index r = 0; r < rows; r += TILE) {
      const auto [low, high] = std::minmax_element(&groups[r], &groups[0] + std::min(r + TILE, rows));
      ranges.push_back({*low, *high});
    }
    groups.resize(ranges.size() * TILE, -1);
  }
  std::vector<Index> order, sizes;
  std::vector<int32_t> groups;
  std::vector<Range> ranges;
  Index anchors;
};

// Run every tile that has an anchor once. Call it from all threads of a team.
//
// The anchors and the other rows are each cut into panels. Round r takes the pairs of panels whose
// numbers add up to r, so no two threads touch one row, and each row's sums have one order whatever
// the number of threads.
void all_tiles(Run run, const Work &w, Job job) {
  const Index side = std::clamp<Index>(w.anchor_tiles / 32, 1, w.features > 256 ? 2 : 4);
  const Index panels = (w.anchor_tiles + side - 1) / side;
  const Index others = (w.rows + TILE - 1) / TILE - w.anchor_tiles;
  const auto pair = [&](Index first, Index end, Index b) {
    for (Index i = first; i < end; i++)
      for (Index j = b * side; j < std::min({(b + 1) * side, i + 1, w.anchor_tiles}); j++)
        run(w, job, i * TILE, j * TILE);
  };
  for (Index round = 0; round < (others ? 2 : 1) * panels; round++) {
#pragma omp for schedule(dynamic)
    for (Index a = 0; a < panels; a++) {
      const Index b = (round - a + panels) % panels, after = w.anchor_tiles;
      if (round < panels) pair(a * side, std::min((a + 1) * side, after), b);
      else pair(after + others * a / panels, after + others * (a + 1) / panels, b);
    }
  }
}

// The loss of the anchor r, in powers of two. Replaces its sums by the derivatives for them.
double settle(const Work &w, const Form &form, Index r, Index positives) {
  const double tops[] = {w.tops[0][r], w.tops[1][r]}, sums[] = {w.sums[0][r], w.sums[1][r]};
  const double top = form.in_denominator ? std::max(tops[0], tops[1]) : tops[NEGATIVES];
  double parts[] = {1, double(form.in_denominator)};
  for (int set : {NEGATIVES, POSITIVES})
    if (tops[set] < top) parts[set] *= tops[set] - top < NEGLIGIBLE ? 0 : std::exp2(tops[set] - top);
  const double denominator = parts[0] * sums[0] + parts[1] * sums[1];
  const double loss = form.inside_log
                          ? top - tops[POSITIVES] + std::log2(denominator / sums[POSITIVES])
                          : top + std::log2(denominator) - double(w.pulls[r]) / positives;
  w.sums[NEGATIVES][r] = parts[0] / denominator;
  w.sums[POSITIVES][r] = parts[1] / denominator - (form.inside_log ? 1 / sums[POSITIVES] : 0);
  w.pulls[r] = form.inside_log ? 0 : -1.0 / positives;
  return loss;
}

void contrast(Run run, const float *input, const Index *labels, Index count, Index features,
              Index anchors, const Form &form, Index budget, int threads, float *totals,
              float *gradient) {
  const Sorted sorted(labels, count, anchors);
  const Index rows = sorted.order.size(), tiles = sorted.ranges.size(), padded = tiles * TILE;
  Work w = {rows, features, (features + LINE - 1) / LINE, (sorted.anchors + TILE - 1) / TILE,
            form.temperature < COLD_BELOW, form.temperature, input, gradient,
            sorted.order.data(), sorted.groups.data(), sorted.ranges.data()};
  if (gradient && features >= KEPT_FROM) w.slots = std::min(w.pairs_before(tiles), budget / (TILE * TILE));
  const Floats z(w.tile_at(padded)), push(gradient ? w.tile_at(padded) : 0);
  const Floats zt(padded * w.chunks * LINE), kept(w.slots * TILE * TILE), state(5 * padded);
  std::vector<double> inverse_lengths(rows), losses(rows);
  w.z = z.data, w.push = push.data, w.zt = zt.data, w.kept = kept.data;
  w.inverse_lengths = inverse_lengths.data();
  for (int set : {NEGATIVES, POSITIVES})
    w.tops[set] = state.data + set * padded, w.sums[set] = state.data + (2 + set) * padded;
  w.pulls = state.data + 4 * padded;
  std::fill_n(w.tops[0], 2 * padded, w.cold ? LOWEST : 0.f), std::fill_n(w.sums[0], 3 * padded, 0.f);
  for (Index row = 0; gradient && row < count; row++)
    if (labels[row] == IGNORED_LABEL) std::fill_n(gradient + row * features, features, 0.f);

  Index counted = 0;
#pragma omp parallel num_threads(threads) if (rows > TILE)
  {
#pragma omp for
    for (Index first = 0; first < padded; first += TILE) run(w, PREPARE, first, 0);
    all_tiles(run, w, SUMS);
#pragma omp for reduction(+ : counted)
    for (Index r = 0; r < rows; r++) {
      const Index size = sorted.sizes[w.groups[r]];
      if (r < sorted.anchors && size > 1 && (form.in_denominator || size < rows))
        losses[r] = settle(w, form, r, size - 1), counted++;
      else w.sums[0][r] = w.sums[1][r] = w.pulls[r] = 0;
    }
    if (gradient) {
      all_tiles(run, w, PUSH);
#pragma omp for
      for (Index first = 0; first < padded; first += TILE) run(w, FINISH, first, 0);
    }
  }
  double total = 0;
  // The integer step of `power` can turn a NaN into a number, so look for one at the source.
  for (Index r = 0; r < rows; r++) total += losses[r] + 0 * inverse_lengths[r];
  totals[0] = total * M_LN2, totals[1] = counted;
}

}  // namespace

extern "C" {

// Whether this CPU has the instructions: 0 for portable code, 1 for AVX2, 2 for AVX-512.
int sidegrad_supports(int instructions) { return run_for(instructions) != nullptr; }

// The first `anchors` rows of `input` [count][features] are anchors. Writes their summed loss and
// how many of them count to `totals`, and the sum's gradient unless that is null. At most `budget`
// scores are kept between the passes. Returns 0, or 1 if memory ran out.
int sidegrad_contrast(int instructions, const float *input, const int64_t *labels, int64_t count,
                      int64_t features, int64_t anchors, double temperature, int inside_log,
                      int in_denominator, int64_t budget, int threads, float *totals,
                      float *gradient) {
  try {
    const Form form = {temperature, inside_log != 0, in_denominator != 0};
    contrast(run_for(instructions), input, labels, count, features, anchors, form, budget, threads,
             totals, gradient);
    return 0;
  } catch (const std::bad_alloc &) {
    return 1;
  }
}
}
