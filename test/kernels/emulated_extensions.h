// Stands in for the instructions of csrc/extensions.h, in plain C++ that follows Intel's manual.
//
// It aborts wherever the hardware faults. With WRONG_PRODUCTS in the environment, it reads unsigned bytes as signed.
#include <atomic>
#include <cstdio>

#define HAS_AMX
#define HAS_AVX_VNNI

namespace emulation {

inline const bool is_wrong = getenv("WRONG_PRODUCTS");

// Tells the test, at exit, that the instructions ran.
struct Usage {
  const char* name;
  std::atomic<bool> has_run{false};
  ~Usage() {
    if (has_run) fprintf(stderr, "emulated %s\n", name);
  }
};
inline Usage avx_vnni{"avx-vnni"}, amx{"amx"};

inline void require(bool condition, const char* fault) {
  if (!condition) fprintf(stderr, "fault: %s\n", fault), abort();
}

// Sums wrap around, as the hardware's do.
template <typename A, typename B>
__attribute__((noinline, no_sanitize_address)) void add_products(const void* a, const void* b, void* sums) {
  constexpr int kPerLane = 4 / sizeof(A), kCount = kPerLane * simd::kLanes;
  A left[kCount];
  B right[kCount];
  uint32_t lanes[simd::kLanes];
  memcpy(left, a, sizeof left), memcpy(right, b, sizeof right), memcpy(lanes, sums, sizeof lanes);
  for (int i = 0; i < kCount; i++) lanes[i / kPerLane] += uint32_t(left[i] * right[i]);
  memcpy(sums, lanes, sizeof lanes);
  avx_vnni.has_run.store(true, std::memory_order_relaxed);
}

struct Tile {
  int rows, row_bytes;  // both 0 unless it is configured
  uint8_t bytes[16][64];
};

struct Registers {
  Tile tiles[8] = {};
  ~Registers() { require(!tiles[0].rows, "a thread ended without releasing its tiles"); }
};
inline thread_local Registers registers;

inline Tile& tile(int index) {
  require(index >= 0 && index < 8 && registers.tiles[index].rows, "the tile is not configured on this thread");
  require(registers.tiles[index].row_bytes % 4 == 0, "a tile's rows are not whole words");
  return registers.tiles[index];
}

inline void configure(const uint8_t* config) {
  require(config[0] == 1 && config[1] == 0, "the palette is not 1, or the start row not 0");
  for (int i = 2; i < 64; i++) require(!config[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56), "reserved byte");
  for (int i = 0; i < 8; i++) {
    Tile& t = registers.tiles[i] = {config[48 + i], config[16 + 2 * i] + 256 * config[17 + 2 * i], {}};
    require(t.rows <= 16 && t.row_bytes <= 64 && !t.rows == !t.row_bytes, "a tile's shape");
  }
}

inline void load(Tile& t, const void* rows, i64 stride) {
  for (int r = 0; r < t.rows; r++) memcpy(t.bytes[r], (const char*)rows + r * stride, t.row_bytes);
}

inline void store(const Tile& t, void* rows, i64 stride) {
  for (int r = 0; r < t.rows; r++) memcpy((char*)rows + r * stride, t.bytes[r], t.row_bytes);
}

template <typename RightByte>
__attribute__((noinline, no_sanitize_address)) void mul_add(Tile& sums, const Tile& left, const Tile& right) {
  require(&sums != &left && &sums != &right && &left != &right, "a tile is used twice");
  require(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows,
          "the tiles' shapes do not match");
  for (int m = 0; m < sums.rows; m++)
    for (int n = 0; n < sums.row_bytes; n += 4) {
      uint32_t sum;
      memcpy(&sum, &sums.bytes[m][n], 4);
      for (int k = 0; k < right.rows; k++)
        UNROLL for (int i = 0; i < 4; i++) sum += int8_t(left.bytes[m][4 * k + i]) * RightByte(right.bytes[k][n + i]);
      memcpy(&sums.bytes[m][n], &sum, 4);
    }
  amx.has_run = true;
}

}  // namespace emulation

namespace avx_vnni {

INLINE simd::Ints mul_add(simd::Shorts a, simd::Shorts b, simd::Ints sum) {
  emulation::add_products<int16_t, int16_t>(&a, &b, &sum);
  return sum;
}

INLINE simd::Ints mul_add_bytes(simd::Ints a, simd::Ints b, simd::Ints sum) {
  auto add = emulation::is_wrong ? emulation::add_products<int8_t, int8_t> : emulation::add_products<uint8_t, int8_t>;
  add(&a, &b, &sum);
  return sum;
}

}  // namespace avx_vnni

namespace amx {

inline void configure(const void* config) { emulation::configure((const uint8_t*)config); }
inline void release() { memset(emulation::registers.tiles, 0, sizeof emulation::registers.tiles); }

template <int Tile>
void zero() {
  memset(emulation::tile(Tile).bytes, 0, sizeof emulation::Tile::bytes);
}

template <int Tile>
void load(const void* rows, i64 stride) {
  emulation::load(emulation::tile(Tile), rows, stride);
}

template <int Tile>
void stream(const void* rows, i64 stride) {
  load<Tile>(rows, stride);
}

template <int Tile>
void store(void* rows, i64 stride) {
  emulation::store(emulation::tile(Tile), rows, stride);
}

template <int Sums, int Left, int Right, bool RightIsSigned>
void mul_add() {
  auto multiply = RightIsSigned || emulation::is_wrong ? emulation::mul_add<int8_t> : emulation::mul_add<uint8_t>;
  multiply(emulation::tile(Sums), emulation::tile(Left), emulation::tile(Right));
}

}  // namespace amx
