// Runs recorded calls again, so that several kernels and collectives cost one trip from Python.
#include <cstring>

#include "abi.h"

int tpq_replay(const ReplayCall* call) {
  const Buffer* buffer = call->buffers;
  for (i64 i = 0; i < call->input_count; i++, buffer++)
    if (buffer->bytes) memcpy(buffer->data, call->inputs[i], buffer->bytes);
  for (i64 i = 0; i < call->step_count; i++)
    if (int status = call->steps[i].function(call->steps[i].call)) return status;
  char* out = call->out;
  for (i64 i = 0; i < call->output_count; i++, out += buffer->bytes, buffer++)
    if (buffer->bytes) memcpy(out, buffer->data, buffer->bytes);
  return kOk;
}
