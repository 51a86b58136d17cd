// Runs tpq_linear on problems read from standard input, for builds that Python cannot load: another
// architecture, or AddressSanitizer. A problem is a LinearCall, then its codes, scales, extras, bias, x and output,
// each as a byte count and the bytes. Every buffer gets an allocation of exactly its size.
//
// Given the number of an Extension, it only runs the library's check of that.
#include <cstdio>
#include <cstdlib>

#include "abi.h"

static void* read_buffer(i64& bytes) {
  if (fread(&bytes, sizeof bytes, 1, stdin) != 1) abort();
  void* data = malloc(bytes);
  if (i64(fread(data, 1, bytes, stdin)) != bytes) abort();
  return data;
}

int main(int count, char** arguments) {
  if (count > 1) return tpq_check_extension(Extension(atoi(arguments[1]))) ? 0 : 3;
  for (LinearCall call; fread(&call, sizeof call, 1, stdin) == 1;) {
    void* buffers[6];
    i64 bytes;
    for (void*& buffer : buffers) buffer = read_buffer(bytes);
    call.weight.codes = buffers[0];
    call.weight.scale = buffers[1];
    call.weight.extra = buffers[2];
    call.bias = call.bias ? buffers[3] : nullptr;
    call.x = buffers[4];
    call.out = buffers[5];
    if (tpq_linear(&call)) abort();
    fwrite(call.out, 1, bytes, stdout);
    for (void* buffer : buffers) free(buffer);
  }
}
