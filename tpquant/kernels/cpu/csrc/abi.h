// The library's C interface. abi.py reads these structs and enums when it is imported, so keep to the forms that
// header.py knows.
#pragma once
#include <cstdint>

using i64 = int64_t;

enum Dtype : i64 { kNone, kF32, kBF16, kF16, kF64, kI8, kI16, kI32, kI64, kE4M3, kE5M2, kE8M0, kU4, kE2M1 };
// The order of SCALE_RULES in formats/format.py.
enum ScaleRule : i64 { kFloatScale, kFloorScale, kCeilScale };
// The order of EXTRAS in formats/format.py.
enum Extra : i64 { kNoExtra, kZeroPoint, kOffset, kFactor, kDivisor, kRowScale };

// A row of the table in formats/elements.py. An integer type has no mantissa bits.
struct Element {
  float largest;
  i64 mantissa_bits, min_exponent, max_exponent;
};

// LinearSpec in interface.py.
struct Spec {
  i64 row_block, row_offset, col_block, col_offset;
  Extra extra;
  bool quantizes_input, exact;
  Element activations;
  ScaleRule rule;
  i64 group, group_offset;
  float static_scale;  // or 0
  float unit;          // of exact sums over groups, or 0
};

struct Weight {
  Spec spec;
  const void* codes;
  Dtype dtype;
  i64 outputs, inputs, row_stride;  // strides count codes, not bytes
  i64 first_code, readable_codes;   // where the weight starts in `codes`, and where that memory ends
  const void* scale;
  Dtype scale_dtype;
  i64 scale_row_stride, scale_col_stride;
  const void* extra;
  i64 extra_row_stride, extra_col_stride;
  const void* upcoming;  // the memory to prefetch, if `codes` is a tile that no rows follow; else null
};

// Instructions beyond the library's own set, for integer matmuls of many tokens.
enum Extension : i64 { kNoExtension, kAvxVnni, kAmx };

struct LinearCall {
  Weight weight;
  const void* x;     // [tokens, width]
  float* x_scales;   // [tokens, groups]; null has tpq_linear take them from x
  const void* bias;  // or null
  void* out;         // [tokens, outputs]; an int64 output receives the unscaled sums
  Dtype x_dtype, bias_dtype, out_dtype;
  i64 tokens, width, threads;
  Extension extension;  // none, or what tpq_enable_extension returned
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

// Rows of floats, each contiguous. `data` is null for an operand that is absent.
struct Rows {
  void* data;
  Dtype dtype;
  i64 stride;
};

// Function in kernels/functions.py.
enum Function : i64 { kSilu, kGeluTanh, kGelu, kSoftCap, kCos, kSin, kExp, kLog, kSigmoid, kTanh, kSoftplus, kSqrt, kRsqrt };

// The operands of the kernels in rows.cpp. reference/invariant.py says what each computes.
struct RowsCall {
  Rows x, factor, bias, out;
  i64 rows, width, divisor;
  float parameter;  // an epsilon, a cap or a temperature
  Function function;
  bool centers, adds_one, rounds_early, takes_log;
  i64 threads;
};

// A stack of matrices with any strides.
struct Matrices {
  const void* data;
  i64 strides[3];
};

struct MatmulCall {
  Matrices left, right;  // [batch, rows, depth] and [batch, depth, columns]
  void* out;             // [batch, rows, columns]
  Dtype dtype;
  i64 batch, rows, depth, columns, threads;
};

// Rows of floats, and the weight that they become. `tpq_absmax` reads only its blocks, and writes floats for them.
struct RoundingCall {
  Rows x;
  Weight weight;
  void* out;  // contiguous
  i64 threads;
};

// The operands of `search` in reference/search.py.
struct SearchCall {
  Rows x;
  const float* importance;
  float* scales;
  uint8_t* zeros;
  i64 rows, width, size, threads;
  bool symmetric;
  float smallest;
};

// The operands of `search_nested` in reference/search.py.
struct NestedSearchCall {
  Rows x;
  const float* importance;
  float* row_scales;
  int16_t* pairs;
  uint8_t* codes;  // or null. With it, the call finds the row scales too, and writes two codes to a byte.
  i64 rows, width, size, threads;
};

constexpr i64 kPage = 16;  // PAGE in kernels/functions.py

struct Cache {
  void* keys;     // [heads, pages, key_size, kPage], so that a vector holds one feature of many keys
  void* values;   // [heads, pages, kPage, value_size]
  float* scales;  // [pages, heads, 2, kPage]: of int8 keys and values, or null
  Dtype dtype;
  i64 pages, heads, key_size, value_size;
};

// Up to four dims of floats, of which the last is contiguous.
struct Strided {
  void* data;
  Dtype dtype;
  i64 strides[3];
};

struct StoreCall {
  Cache cache;
  Strided key, value;  // [tokens, heads, size]
  const i64* slots;
  i64 tokens, threads;
};

struct Span {
  i64 sequence, first, stop;
};

struct AttentionCall {
  Cache cache;
  Strided query;       // [tokens, heads, key_size]
  const i64* table;    // each sequence's pages
  const Span* spans;   // the keys that each token sees
  const float* sinks;  // for each head, or null
  void* out;           // [tokens, heads, value_size]
  i64 tokens, heads, sequences, table_width;
  float scale, cap;
  i64 threads;
};

// Action in kernels/functions.py.
enum Action : i64 { kContinue, kRestart, kSkip };

// What a token does to a layer's states. The tokens of one slot are consecutive.
struct Update {
  i64 slot;
  Action action;
};

// Up to four dims of floats, with any strides. `data` is null for an operand that is absent.
struct View {
  void* data;
  Dtype dtype;
  i64 strides[4];
};

// reference/recurrent.py says what these two compute.
struct ConvolutionCall {
  View x, weight, bias, states, out;
  const Update* updates;
  i64 tokens, channels, taps, dilation, slots, width, threads;
};

struct RecurrenceCall {
  View query, key, value, log_decay, beta, out;
  float* states;  // [slots, heads, key_size, value_size]
  const Update* updates;
  i64 tokens, key_heads, heads, key_size, value_size, slots, threads;
  float scale;
  bool normalizes;
};

enum Operation : i64 { kCopy, kNegate, kAdd, kSubtract, kMultiply, kDivide };

// Five dims of floats with any strides, or `number` if `data` is null.
struct Operand {
  void* data;
  Dtype dtype;
  i64 strides[5];
  float number;
  Dtype rounding;  // to which the values are rounded first, or kNone
};

struct ArithmeticCall {
  Operation operation;
  Operand left, right, out;
  i64 shape[5], threads;
};

struct Step {
  int (*function)(const void*);
  const void* call;
};

// Calls that were recorded once, on memory that stays where it is.
struct ReplayCall {
  const Step* steps;
  i64 count;
};

enum Status : int { kOk, kOutOfMemory, kTimedOut, kPeerGone, kMismatch, kOutsideCache, kUnknownElement };

extern "C" {
// The name of the instruction set in use, or null if this CPU cannot run the kernels.
const char* tpq_instruction_set();
// Returns the extension that this library can use on this CPU, once the system has allowed it.
Extension tpq_enable_extension();
// Whether a few small matmuls have the same bits with the extension as without.
bool tpq_check_extension(Extension extension);
// The CRC-32 of this file when the library was built.
uint32_t tpq_header_checksum();
int tpq_linear(const LinearCall* call);
// Writes x_scales.
int tpq_activation_scales(const LinearCall* call);
// x holds the sums, int64 or float. Scales them if need be, adds the bias and writes out.
int tpq_finish(const LinearCall* call);
// Writes an int8 or nested weight to out, as floats [outputs, inputs].
int tpq_dequantize(const LinearCall* call);
int tpq_absmax(const RoundingCall* call);
int tpq_encode(const RoundingCall* call);
int tpq_search(const SearchCall* call);
int tpq_search_nested(const NestedSearchCall* call);
int tpq_normalize(const RowsCall* call);
int tpq_elementwise(const RowsCall* call);
int tpq_softmax(const RowsCall* call);
int tpq_row_sum(const RowsCall* call);
int tpq_matmul(const MatmulCall* call);
int tpq_convolve(const ConvolutionCall* call);
int tpq_recur(const RecurrenceCall* call);
int tpq_store(const StoreCall* call);
int tpq_arithmetic(const ArithmeticCall* call);
int tpq_attend(const AttentionCall* call);
int tpq_replay(const ReplayCall* call);
int tpq_collective(const CollectiveCall* call);
}
