// Runs the native kernel on buffers of exact sizes, for test_builds.py to watch with sanitizers.

#include <cstdio>
#include <initializer_list>

#include "native.cpp"

int main() {
  for (int instructions = 0; instructions < 3; instructions++) {
    if (!sidegrad_supports(instructions)) continue;
    for (int64_t count : {1, 2, 63, 64, 65, 131, 4100})
      for (int64_t features : {1, 3, 16, 17, 64, 130}) {
        if (count * features > 20000) continue;
        std::vector<float> input(count * features), gradient(count * features);
        std::vector<int64_t> labels(count);
        for (size_t i = 0; i < input.size(); i++) input[i] = std::sin(double(i) * i);
        for (int64_t i = 0; i < count; i++) labels[i] = count < 4100 && i % 11 == 0 ? -100 : i % 7;
        for (int form = 0; form < 4; form++) {
          float totals[2];
          const int64_t anchors = form == 1 ? (count + 2) / 3 : count, budget = 2 * 64 * 64;
          if (sidegrad_contrast(instructions, input.data(), labels.data(), count, features, anchors,
                                form == 2 ? 0.01 : 0.1, form == 2, form != 1, budget, 2, totals,
                                form == 3 ? nullptr : gradient.data()) || !std::isfinite(totals[0]))
            return 1;
        }
      }
    std::printf("%d\n", instructions);
  }
}
