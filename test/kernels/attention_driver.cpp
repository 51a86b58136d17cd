// Stores and attends on made-up numbers and writes the results, for builds that Python cannot load. Each buffer has
// exactly its size, so that AddressSanitizer sees a read past its end.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "abi.h"

static std::vector<float> numbers(i64 count) {
  static uint32_t state = 1;
  std::vector<float> x(count);
  for (float& value : x) value = int32_t(state = state * 1664525 + 1013904223) * 0x1p-30f;
  return x;
}

static void run(Dtype dtype, i64 group, i64 key_size, i64 value_size, i64 window, float cap) {
  const i64 tokens = 288, pages = tokens / kPage, item = dtype == kF32 ? 4 : dtype == kI8 ? 1 : 2;
  std::vector<char> keys(tokens * key_size * item), values(tokens * value_size * item);
  std::vector<float> scales(2 * tokens), key = numbers(tokens * key_size), value = numbers(tokens * value_size);
  std::vector<float> query = numbers(tokens * group * key_size), sinks = numbers(group);
  std::vector<i64> table(pages), slots(tokens);
  std::vector<Span> spans(tokens);
  for (i64 token = 0; token < tokens; token++) {
    table[token / kPage] = pages - 1 - token / kPage, slots[token] = table[token / kPage] * kPage + token % kPage;
    spans[token] = {0, std::max<i64>(token + 1 - window, 0), token + 1};
  }
  Cache cache = {keys.data(), values.data(), dtype == kI8 ? scales.data() : nullptr, dtype, pages, 1,
                 key_size,    value_size};
  StoreCall store = {
      cache, {key.data(), kF32, {0, key_size, 0}}, {value.data(), kF32, {0, value_size, 0}}, slots.data(), tokens, 1};
  if (tpq_store(&store)) abort();
  for (i64 count : {1, 2, 60})
    for (i64 threads : {1, 3}) {
      std::vector<float> out(count * group * value_size);
      Strided queries = {query.data() + (tokens - count) * group * key_size, kF32, {0, group * key_size, key_size}};
      AttentionCall call = {cache, queries, table.data(), &spans[tokens - count], sinks.data(), out.data()};
      call.tokens = count, call.heads = group, call.sequences = 1, call.table_width = pages;
      call.scale = 0.3f, call.cap = cap, call.threads = threads;
      if (tpq_attend(&call)) abort();
      fwrite(out.data(), sizeof(float), out.size(), stdout);
    }
}

int main() {
  for (Dtype dtype : {kF32, kF16, kBF16, kI8}) {
    run(dtype, 3, 64, 64, 1000, 0);
    run(dtype, 1, 24, 40, 260, 1.5f);
    run(dtype, 7, 5, 5, 19, 0);
  }
}
