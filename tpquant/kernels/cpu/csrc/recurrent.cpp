// The causal convolution and the linear recurrence. Each column of a state is computed by itself, token after token,
// so threads and the vector width change no bit.
#include "functions.h"

namespace {

constexpr i64 kChannels = 256;  // of a convolution, that a thread takes at a time
constexpr i64 kColumns = 128;   // of a recurrent state, likewise
constexpr int kVectors = 4;
constexpr i64 kTile = kVectors * simd::kLanes;  // columns that stay in the L1 cache across tokens
constexpr i64 kChunk = 64;                      // tokens that are converted to floats at a time
constexpr float kEpsilon = 1e-6f;               // EPSILON in reference/recurrent.py

// While one of these lives, its thread takes subnormals for zeros. A decaying state passes through them, where a CPU
// can be many times slower. It also keeps torch.set_flush_denormal, which reaches one thread, from changing a bit.
struct FlushToZero {
#if defined(__x86_64__)
  static constexpr unsigned kFlushBits = 0x8040;  // of MXCSR: for results, and for operands
  unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | kFlushBits); }
  ~FlushToZero() { _mm_setcsr(before); }
#else
  uint64_t before;
  FlushToZero() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24) : "memory");
  }
  ~FlushToZero() { asm volatile("msr fpcr, %0" : : "r"(before) : "memory"); }
#endif
};

INLINE i64 offset(const View& x, i64 a, i64 b, i64 c = 0, i64 d = 0) {
  return a * x.strides[0] + b * x.strides[1] + c * x.strides[2] + d * x.strides[3];
}

// Reads `count` values along one dim.
INLINE void gather(const View& x, i64 start, int dim, i64 count, float* out) {
  gather_floats(x.data, x.dtype, start, x.strides[dim], count, out);
}

void scatter(const float* values, i64 count, const View& x, i64 start, int dim) {
  if (x.strides[dim] == 1) return write_floats(values, count, x.data, x.dtype, start);
  for (i64 i = 0; i < count; i++) write_floats(values + i, 1, x.data, x.dtype, start + i * x.strides[dim]);
}

// The tokens of one slot. The first is not skipped.
struct Run {
  i64 slot, first, stop;
};

// Checks the updates, and zeroes the `width` outputs of each skipped token. Then it calls work(run, part, scratch) for
// each run and each of `parts`, with `room` floats of scratch memory.
template <typename Call, typename Work>
Status for_each_run(const Call& c, i64 width, i64 parts, i64 cost, i64 room, Work work) {
  Scratch<Run> runs(c.slots);
  Scratch<bool> has_run(c.slots);
  if (!runs.data || !has_run.data) return kOutOfMemory;
  std::fill_n(has_run.data, c.slots, false);
  i64 count = 0, bytes = width * (c.out.dtype == kF32 ? 4 : 2);
  for (i64 token = 0; token < c.tokens; token++) {
    auto [slot, action] = c.updates[token];
    if (action == kSkip) {
      if (bytes) memset((char*)c.out.data + token * bytes, 0, bytes);
      continue;
    }
    if (slot < 0 || slot >= c.slots || (action != kContinue && action != kRestart)) return kOutsideCache;
    if (!count || runs.data[count - 1].slot != slot) {
      if (has_run.data[slot]) return kOutsideCache;
      has_run.data[slot] = true;
      runs.data[count++] = {slot, token, 0};
    }
    runs.data[count - 1].stop = token + 1;
  }
  // Each thread takes a part of every run, since one may be a whole prompt and the others single tokens.
  return in_parallel(parts * count, 1, c.threads, c.tokens * cost, [&](i64 begin, i64 end) {
    Scratch<float> scratch(room);
    if (!scratch.data) return kOutOfMemory;
    FlushToZero flush;
    for (i64 item = begin; item < end; item++) work(runs.data[item % count], item / count, scratch.data);
    return kOk;
  });
}

// Convolves one run's channels from `first` on. The last inputs are kept in a ring.
__attribute__((noinline)) void convolve(const ConvolutionCall& c, const Run& run, i64 first, float* scratch) {
  i64 count = std::min(kChannels, c.channels - first), rows = c.width + 1, newest = 0;
  float *bias = scratch, *total = bias + kChannels, *weights = total + kChannels, *ring = weights + c.taps * kChannels;
  auto input = [&](i64 age) { return ring + (newest + rows - age) % rows * kChannels; };
  auto in_state = [&](i64 age) { return offset(c.states, run.slot, first, c.width - 1 - age); };
  std::fill_n(bias, count, 0.f);
  if (c.bias.data) gather(c.bias, offset(c.bias, first, 0), 0, count, bias);
  if (c.updates[run.first].action == kContinue)
    for (i64 age = 0; age < c.width; age++) gather(c.states, in_state(age), 1, count, input(age));
  for (i64 token = run.first; token < run.stop; token++) {
    if (c.updates[token].action == kSkip) continue;
    if (c.updates[token].action == kRestart) std::fill_n(ring, rows * kChannels, 0.f);
    if (token == run.first || c.weight.strides[0])
      for (i64 tap = 0; tap < c.taps; tap++)
        gather(c.weight, offset(c.weight, token, first, tap), 1, count, weights + tap * kChannels);
    newest = (newest + 1) % rows;
    gather(c.x, offset(c.x, token, first), 1, count, input(0));
    std::copy_n(bias, count, total);
    for (i64 tap = 0; tap < c.taps; tap++) {
      const float *x = input((c.taps - 1 - tap) * c.dilation), *weight = weights + tap * kChannels;
      for (i64 i = 0; i < count; i++) total[i] += weight[i] * x[i];
    }
    scatter(total, count, c.out, offset(c.out, token, first), 1);
  }
  for (i64 age = 0; age < c.width; age++) scatter(input(age), count, c.states, in_state(age), 1);
}

INLINE float decay_of(float log_decay) { return log_decay > 88.f ? INFINITY : exp_negative(log_decay); }

// One token of one head, as floats. `decayed_key` saves the delta rule a pass that would decay the state first.
struct Token {
  float *query, *key, *decay, *decayed_key;
  static i64 room(i64 key_size) { return 4 * key_size; }
  Token(float* memory, i64 size) : query(memory), key(query + size), decay(key + size), decayed_key(decay + size) {}
};

void read_token(const RecurrenceCall& c, i64 token, i64 head, const Token& t) {
  i64 size = c.key_size, key_head = head / (c.heads / c.key_heads);
  auto read = [&](const View& from, float scale, float* __restrict x) {
    gather(from, offset(from, token, key_head), 2, size, x);
    if (c.normalizes) scale /= __builtin_sqrtf(ordered_sum(size, [&](i64 i) { return x[i] * x[i]; }) + kEpsilon);
    for (i64 i = 0; i < size; i++) x[i] *= scale;
  };
  read(c.query, c.scale, t.query);
  read(c.key, 1.f, t.key);
  i64 decays = c.log_decay.strides[2] ? size : 1;
  gather(c.log_decay, offset(c.log_decay, token, head), 2, decays, t.decay);
  for (i64 i = 0; i < decays; i++) t.decay[i] = decay_of(t.decay[i]);
  // A decay that differs between columns is applied by `decay_columns` instead.
  if (c.log_decay.strides[3]) std::fill_n(t.decay, size, 1.f);
  if (decays == 1) std::fill_n(t.decay, size, float(t.decay[0]));
  for (i64 i = 0; i < size; i++) t.decayed_key[i] = t.key[i] * t.decay[i];
}

void decay_columns(const RecurrenceCall& c, i64 token, i64 head, i64 column, i64 count, float* tile, i64 stride) {
  float decays[kTile];
  for (i64 row = 0; row < c.key_size; row++) {
    gather(c.log_decay, offset(c.log_decay, token, head, row, column), 3, count, decays);
    for (i64 i = 0; i < count; i++) tile[row * stride + i] *= decay_of(decays[i]);
  }
}

// Takes a tile of a state through one token. `values` holds the token's values before, and its outputs after.
INLINE void advance(float* tile, i64 stride, i64 rows, const Token& t, const float* beta, float* values) {
  using namespace simd;
  Floats written[kVectors], sums[kVectors];
  UNROLL for (int v = 0; v < kVectors; v++) written[v] = load(values + v * kLanes), sums[v] = splat(0.f);
  if (beta) {
    for (i64 row = 0; row < rows; row++) {
      Floats key = splat(t.decayed_key[row]);
      UNROLL for (int v = 0; v < kVectors; v++) sums[v] = mul_add(load(tile + row * stride + v * kLanes), key, sums[v]);
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      written[v] = mul(mul_add(sums[v], splat(-1.f), written[v]), splat(*beta));
      sums[v] = splat(0.f);
    }
  }
  const float *decays = t.decay, *keys = t.key, *queries = t.query;
  for (i64 row = 0; row < rows; row++) {
    Floats decay = splat(decays[row]), key = splat(keys[row]), query = splat(queries[row]);
    UNROLL for (int v = 0; v < kVectors; v++) {
      float* place = tile + row * stride + v * kLanes;
      Floats state = mul_add(key, written[v], mul(load(place), decay));
      store(place, state);
      sums[v] = mul_add(state, query, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; v++) store(values + v * kLanes, sums[v]);
}

// Takes one head's columns from `first` on through one run.
__attribute__((noinline)) void recur(const RecurrenceCall& c, const Run& run, i64 head, i64 first, float* scratch) {
  i64 rows = c.key_size, width = c.value_size, stop = std::min(first + kColumns, width);
  float *state = c.states + (run.slot * c.heads + head) * rows * width, *tokens = scratch + rows * kTile;
  for (i64 begin = run.first; begin < run.stop; begin += kChunk) {
    i64 end = std::min(begin + kChunk, run.stop);
    auto floats_of = [&](i64 token) { return Token(tokens + (token - begin) * Token::room(rows), rows); };
    for (i64 token = begin; token < end; token++)
      if (c.updates[token].action != kSkip) read_token(c, token, head, floats_of(token));
    for (i64 column = first; column < stop; column += kTile) {
      // Rows of a state that are a power of two apart evict each other, so several tokens work on a compact copy.
      i64 count = std::min(kTile, stop - column);
      bool copies = end - begin > 1 || count < kTile;
      float* tile = copies ? scratch : state + column;
      i64 stride = copies ? kTile : width;
      if (count < kTile) std::fill_n(tile, rows * kTile, 0.f);
      if (copies && c.updates[begin].action != kRestart)
        for (i64 row = 0; row < rows; row++) std::copy_n(state + row * width + column, count, tile + row * kTile);
      for (i64 token = begin; token < end; token++) {
        if (c.updates[token].action == kSkip) continue;
        if (c.updates[token].action == kRestart)
          for (i64 row = 0; row < rows; row++) std::fill_n(tile + row * stride, kTile, 0.f);
        float values[kTile] = {}, beta = 0;
        gather(c.value, offset(c.value, token, head, column), 2, count, values);
        if (c.beta.data) gather(c.beta, offset(c.beta, token, head), 1, 1, &beta);
        if (c.log_decay.strides[3]) decay_columns(c, token, head, column, count, tile, stride);
        advance(tile, stride, rows, floats_of(token), c.beta.data ? &beta : nullptr, values);
        scatter(values, count, c.out, offset(c.out, token, head, column), 2);
      }
      if (copies)
        for (i64 row = 0; row < rows; row++) std::copy_n(tile + row * kTile, count, state + row * width + column);
    }
  }
}

}  // namespace

int tpq_convolve(const ConvolutionCall* call) {
  const ConvolutionCall& c = *call;
  i64 parts = ceil_div(c.channels, kChannels), room = (c.taps + c.width + 3) * kChannels;
  return for_each_run(c, c.channels, parts, 4 * c.channels * c.taps, room,
                      [&](const Run& run, i64 part, float* scratch) { convolve(c, run, part * kChannels, scratch); });
}

int tpq_recur(const RecurrenceCall* call) {
  const RecurrenceCall& c = *call;
  i64 width = c.heads * c.value_size, parts = ceil_div(c.value_size, kColumns);
  i64 room = c.key_size * kTile + std::min(kChunk, c.tokens) * Token::room(c.key_size);
  auto work = [&](const Run& run, i64 part, float* scratch) {
    recur(c, run, part / parts, part % parts * kColumns, scratch);
  };
  return for_each_run(c, width, c.heads * parts, width * c.key_size, room, work);
}

END_OF_KERNELS
