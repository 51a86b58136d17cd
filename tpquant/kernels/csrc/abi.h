// The library's C interface. Every field is 64 bits wide, so Python packs a call as a row of integers.
#pragma once
#include <cstdint>

using i64 = int64_t;

// The order of DTYPES in spec.py.
enum Dtype : i64 { kNone, kF32, kBF16, kF16, kF64, kI8, kI16, kI32, kI64, kE4M3, kE5M2, kE8M0 };
// The order of SCALE_RULES in spec.py.
enum ScaleRule : i64 { kFloatScale, kFloorScale, kCeilScale };

// LinearSpec in spec.py.
struct Spec {
  i64 row_block, row_offset, col_block, col_offset;
  Dtype activations;
  ScaleRule rule;
  i64 group, group_offset, static_scale_bits;
};

// Rows of consecutive elements, `stride` elements apart.
struct Matrix {
  void* data;
  Dtype dtype;
  i64 rows, cols, stride;
};

struct Weight {
  Matrix codes;
  const void* scale;
  Dtype scale_dtype;
  i64 scale_row_stride, scale_col_stride;
  const void* bias;  // or null
  Dtype bias_dtype;
  Spec spec;
};

struct LinearCall {
  Weight weight;
  Matrix x;
  float* x_scales;  // [tokens, groups]; null has tpq_linear take them from x
  void* out;        // [tokens, outputs]; an int64 output receives the unscaled sums
  Dtype out_dtype;
  i64 threads;
};

// One rank's view of a segment that all ranks of a group have mapped.
struct Channel {
  char* base;
  i64 rank, size, slot_bytes;
  i64 fd;  // each living rank holds a lock on its byte of this file
  i64 spin_ns, timeout_ns;
};

// The order of KINDS in shared_memory.py.
enum Collective : i64 { kSum, kMax, kAllGather, kReduceScatter };

struct CollectiveCall {
  Channel channel;
  Collective kind;
  const char* in;
  char* out;
  Dtype dtype;
  i64 bytes;      // of one rank's part
  i64 signature;  // must be equal on all ranks
};

// One new token of one sequence.
struct AttentionCall {
  const void *query, *key, *value;  // [heads or kv_heads, head_dim]
  void *keys, *values;              // the cache, [kv_heads, capacity, head_dim]
  const i64* position;
  void* out;
  Dtype dtype;
  i64 heads, kv_heads, head_dim, capacity;
  i64 window;  // how many tokens are seen, or 0 for all
  i64 scale_bits, threads;
};

// Calls that were recorded once, on buffers that stay where they are.
struct Program {
  struct Step {
    int (*function)(const void*);
    const void* call;
  };
  struct Buffer {
    void* data;
    i64 bytes;
  };
  const Step* steps;
  i64 step_count;
  const Buffer* buffers;  // the inputs, then the outputs
  i64 input_count, output_count;
};

// Fresh data for a program. Its outputs are written end to end.
struct ReplayCall {
  const Program* program;
  char* out;
  const void* inputs[4];
};

enum Status : int { kOk, kOutOfMemory, kTimedOut, kPeerGone, kMismatch, kCacheFull };

extern "C" {
// The name of the instruction set in use, or null if this CPU cannot run the kernels.
const char* tpq_instruction_set();
int tpq_linear(const LinearCall* call);
// Writes x_scales.
int tpq_activation_scales(const LinearCall* call);
// x holds the sums, int64 or float. Scales them if need be, adds the bias and writes out.
int tpq_finish(const LinearCall* call);
int tpq_attend(const AttentionCall* call);
int tpq_replay(const ReplayCall* call);
int tpq_collective(const CollectiveCall* call);
}
