// The library's C interface. abi.py mirrors these structs and enums.
#pragma once
#include <cstdint>

using i64 = int64_t;

enum Dtype : i64 { kNone, kF32, kBF16, kF16, kF64, kI8, kI16, kI32, kI64, kE4M3, kE5M2, kE8M0 };
// The order of SCALE_RULES in formats/format.py.
enum ScaleRule : i64 { kFloatScale, kFloorScale, kCeilScale };

// A row of the table in formats/elements.py. An integer type has no mantissa bits.
struct Element {
  float largest;
  i64 mantissa_bits, min_exponent, max_exponent;
};

// LinearSpec in interface.py.
struct Spec {
  i64 row_block, row_offset, col_block, col_offset;
  bool quantizes_input, exact;
  Element activations;
  ScaleRule rule;
  i64 group, group_offset;
  float static_scale;  // or 0
};

struct Weight {
  Spec spec;
  const void* codes;
  Dtype dtype;
  i64 outputs, inputs, row_stride;
  const void* scale;
  Dtype scale_dtype;
  i64 scale_row_stride, scale_col_stride;
};

struct LinearCall {
  Weight weight;
  const void* x;     // [tokens, width]
  float* x_scales;   // [tokens, groups]; null has tpq_linear take them from x
  const void* bias;  // or null
  void* out;         // [tokens, outputs]; an int64 output receives the unscaled sums
  Dtype x_dtype, bias_dtype, out_dtype;
  i64 tokens, width, threads;
};

// One rank's view of a segment that all ranks of a group have mapped.
struct Channel {
  char* base;
  i64 rank, size, slot_bytes;
  i64 fd;  // each living rank holds a lock on its byte of this file
  i64 spin_ns, timeout_ns;
};

enum Collective : i64 { kSum, kMax, kAllGather, kReduceScatter };

struct CollectiveCall {
  Channel channel;
  Collective kind;
  const char* input;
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
  float scale;
  i64 threads;
};

struct Step {
  int (*function)(const void*);
  const void* call;
};

struct Buffer {
  void* data;
  i64 bytes;
};

// Calls that were recorded once, on buffers that stay where they are, and fresh data for them.
struct ReplayCall {
  const Step* steps;
  const Buffer* buffers;  // the inputs, then the outputs
  i64 step_count, input_count, output_count;
  const void* const* inputs;
  char* out;  // the outputs are written here end to end
};

enum Status : int { kOk, kOutOfMemory, kTimedOut, kPeerGone, kMismatch, kCacheFull, kUnknownElement };

extern "C" {
// The name of the instruction set in use, or null if this CPU cannot run the kernels.
const char* tpq_instruction_set();
// The size of the struct with this name, or 0.
int tpq_size_of(const char* name);
int tpq_linear(const LinearCall* call);
// Writes x_scales.
int tpq_activation_scales(const LinearCall* call);
// x holds the sums, int64 or float. Scales them if need be, adds the bias and writes out.
int tpq_finish(const LinearCall* call);
int tpq_attend(const AttentionCall* call);
int tpq_replay(const ReplayCall* call);
int tpq_collective(const CollectiveCall* call);
}
