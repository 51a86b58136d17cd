// Runs the float kernels on calls read from standard input, for builds that Python cannot load. A call is a kernel's
// number, its struct, and a count of buffers. Each buffer follows the offset of its pointer in the struct, and gets an
// allocation of exactly its size. The last is the output, which is written back.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "abi.h"

static i64 read_number() {
  i64 number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

static char* read_buffer(i64& bytes) {
  char* data = (char*)malloc(bytes = read_number());
  if (i64(fread(data, 1, bytes, stdin)) != bytes) abort();
  return data;
}

static int run(i64 kernel, const char* call) {
  if (kernel == 0) return tpq_matmul((const MatmulCall*)call);
  if (kernel == 1) return tpq_arithmetic((const ArithmeticCall*)call);
  int (*by_rows[])(const RowsCall*) = {tpq_row_sum, tpq_normalize, tpq_elementwise, tpq_softmax};
  return by_rows[kernel - 2]((const RowsCall*)call);
}

int main() {
  for (;;) {
    i64 kernel = read_number(), bytes;
    char* call = read_buffer(bytes);
    std::vector<char*> buffers(read_number());
    for (char*& buffer : buffers) {
      i64 offset = read_number();
      buffer = read_buffer(bytes);
      memcpy(call + offset, &buffer, sizeof buffer);
    }
    if (run(kernel, call)) abort();
    fwrite(buffers.back(), 1, bytes, stdout);
    for (char* buffer : buffers) free(buffer);
    free(call);
  }
}
