// Only reads memory, as fast as we know how: `streams` runs at once on each thread, with or without prefetching.
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(32)));

uint64_t read_all(const Line* data, int64_t bytes, int64_t streams, int64_t ahead, int64_t threads) {
  int64_t run = bytes / sizeof(Line) / threads / streams;
  uint64_t total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int64_t thread = 0; thread < threads; thread++) {
    Line sum = {0};
    for (int64_t i = 0; i < run; i += 2)
      for (int64_t stream = 0; stream < streams; stream++) {
        const Line* at = data + (thread * streams + stream) * run + i;
        if (ahead) __builtin_prefetch((const char*)at + ahead, 0, 2);
        sum += at[0] + at[1];
      }
    total += sum[0] + sum[1] + sum[2] + sum[3];
  }
  return total;
}
