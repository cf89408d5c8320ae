// Print the float32 GFLOP/s that so many threads reach on independent multiply-adds in registers.

#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));

constexpr int CHAINS = 12;  // enough to hide the latency of two pipes
constexpr long STEPS = 20000000;
volatile float opaque = 0.5f;

int main(int, char **arguments) {
  const int threads = std::atoi(arguments[1]);
  double best = 0;
  for (int round = 0; round < 20; round++) {
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
      Vector sums[CHAINS], factor = Vector{} + opaque, total = {};
#pragma GCC unroll 12
      for (Vector &sum : sums) sum = Vector{} + opaque;
      for (long step = 0; step < STEPS; step++)
#pragma GCC unroll 12
        for (Vector &sum : sums) sum = sum * factor + factor;
#pragma GCC unroll 12
      for (Vector &sum : sums) total += sum;
      for (int lane = 0; lane < LANES; lane++)
        if (total[lane] < 0) std::abort();
    }
    best = std::max(best, 2e-9 * threads * STEPS * CHAINS * LANES / (omp_get_wtime() - start));
  }
  std::printf("%f\n", best);
}
