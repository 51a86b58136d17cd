// Collectives over shared memory. In each round every rank fills a slot, says so, and waits for the others.
// A rank has two slots and alternates, so one wait a round is enough: when all have announced round n + 1,
// all have finished reading round n.
#ifdef __linux__
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

#include "support.h"

namespace {

// HEADER_BYTES in shared_memory.py.
struct alignas(128) Header {
  std::atomic<uint32_t> round, sleepers;
  std::atomic<int> cpu;
  i64 signature[2];
};

Header& header(const Channel& c, i64 rank) { return ((Header*)c.base)[rank]; }

char* slot(const Channel& c, i64 rank, uint32_t round) {
  return c.base + c.size * sizeof(Header) + (2 * rank + round % 2) * c.slot_bytes;
}

i64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

bool is_alive(const Channel& c, i64 rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK, lock.l_start = rank, lock.l_len = 1;
  return fcntl(c.fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

// Moves this thread to another of its CPUs, if it has one. Linux often wakes a sleeper on its waker's CPU, and ranks
// that take turns there look too light for it to part them.
bool leave_cpu(int cpu) {
  cpu_set_t allowed, others;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return false;
  others = allowed;
  CPU_CLR(cpu, &others);
  return !sched_setaffinity(0, sizeof others, &others) && !sched_setaffinity(0, sizeof allowed, &allowed);
}

// Spins briefly, then sleeps. It never yields: beside a busy process, that would give away a whole time slice.
Status wait_for(const Channel& c, i64 rank, uint32_t round) {
  Header& peer = header(c, rank);
  if (peer.round != round - 1) return kOk;
  i64 spin_ns = c.spin_ns;
  if (Header& self = header(c, c.rank); spin_ns && peer.cpu == self.cpu) {  // the peer may be waiting for this CPU
    if (!leave_cpu(self.cpu)) spin_ns = 0;
    self.cpu = sched_getcpu();
  }
  for (i64 start = now_ns(), waited = 0; peer.round == round - 1; waited = now_ns() - start) {
    if (waited > c.timeout_ns) return kTimedOut;
    if (waited < spin_ns) {
      for (int i = 0; i < 32 && peer.round == round - 1; i++) simd::pause();
    } else {
      timespec nap = {0, 50000000};
      peer.sleepers++;
      syscall(SYS_futex, &peer.round, FUTEX_WAIT, round - 1, &nap, nullptr, 0);
      peer.sleepers--;
      if (peer.round == round - 1 && !is_alive(c, rank) && peer.round == round - 1) return kPeerGone;
    }
  }
  return kOk;
}

Status barrier(const Channel& c, uint32_t round, i64 signature) {
  Header& self = header(c, c.rank);
  self.signature[round % 2] = signature;
  self.cpu.store(sched_getcpu(), std::memory_order_relaxed);
  self.round = round;
  if (self.sleepers) syscall(SYS_futex, &self.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  Status agreement = kOk;
  for (i64 rank = 0; rank < c.size; rank++) {
    if (Status status = wait_for(c, rank, round)) return status;
    if (header(c, rank).signature[round % 2] != signature) agreement = kMismatch;
  }
  return agreement;
}

template <typename T>
INLINE void combine(Collective kind, const T* a, const T* b, i64 count, T* out) {
  if (kind == kMax)
    for (i64 i = 0; i < count; i++) out[i] = a[i] > b[i] || a[i] != a[i] ? a[i] : b[i];
  else
    for (i64 i = 0; i < count; i++) out[i] = a[i] + b[i];
}

// Every rank combines the slots in rank order, so all get the same bits.
template <typename T>
void reduce(const CollectiveCall& call, uint32_t round, i64 offset, i64 bytes, char* out) {
  const T* so_far = (T*)(slot(call.channel, 0, round) + offset);
  for (i64 rank = 1; rank < call.channel.size; rank++, so_far = (T*)out)
    combine(call.kind, so_far, (T*)(slot(call.channel, rank, round) + offset), bytes / sizeof(T), (T*)out);
}

// 16-bit floats are combined as float32 and rounded once.
void reduce_halves(const CollectiveCall& call, uint32_t round, i64 offset, i64 bytes, char* out) {
  float so_far[256], next[256];
  for (i64 done = 0; done < bytes / 2; done += 256) {
    i64 count = std::min<i64>(256, bytes / 2 - done);
    read_floats(slot(call.channel, 0, round) + offset, call.dtype, done, count, so_far);
    for (i64 rank = 1; rank < call.channel.size; rank++) {
      read_floats(slot(call.channel, rank, round) + offset, call.dtype, done, count, next);
      combine(call.kind, so_far, next, count, so_far);
    }
    write_floats(so_far, count, out, call.dtype, done);
  }
}

}  // namespace

int tpq_collective(const CollectiveCall* call) {
  const Channel& c = call->channel;
  i64 parts = call->kind == kReduceScatter ? c.size : 1, capacity = c.slot_bytes / parts / 64 * 64, done = 0;
  auto reducer = call->dtype == kF32   ? reduce<float>
                 : call->dtype == kF64 ? reduce<double>
                 : call->dtype == kI32 ? reduce<int32_t>
                 : call->dtype == kI64 ? reduce<i64>
                                       : reduce_halves;
  do {
    i64 bytes = std::min(capacity, call->bytes - done);
    uint32_t round = header(c, c.rank).round + 1;
    for (i64 part = 0; part < parts; part++)
      std::copy_n(call->input + part * call->bytes + done, bytes, slot(c, c.rank, round) + part * capacity);
    if (Status status = barrier(c, round, call->signature)) return status;
    if (call->kind == kAllGather)
      for (i64 rank = 0; rank < c.size; rank++)
        std::copy_n(slot(c, rank, round), bytes, call->out + rank * call->bytes + done);
    else
      reducer(*call, round, parts > 1 ? c.rank * capacity : 0, bytes, call->out + done);
    done += bytes;
  } while (done < call->bytes);
  return kOk;
}

END_OF_KERNELS
#endif
