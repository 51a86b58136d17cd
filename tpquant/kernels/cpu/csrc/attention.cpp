// Attention over a paged cache. A token's result depends only on the list of keys that it sees.
//
// Those keys are cut into segments, at fixed distances from the first. Each segment gets a softmax of its own, and the
// segments are folded in order. So a prefill can keep one segment in the CPU's cache for many queries, and in decode
// several threads can share one head, with the same bits.
#include "attention_tiles.h"

namespace {

using namespace attention;

constexpr i64 kFewRows = 18;            // so many read the cache where it lies. For more, unpacking a segment pays.
constexpr i64 kReadCost = 4;            // reading a key takes about as long as using it for so many queries
constexpr i64 kTasksEach = 8;           // with so many for each thread, none needs to be cut
constexpr i64 kMostPartials = 1 << 22;  // floats

// Consecutive tokens of one sequence. With a KV head that is a task, whose rows are those tokens' query heads.
struct Run {
  i64 begin, end;
  i64 length;    // the most keys that one of them sees
  i64 cost;      // of the runs before it
  i64 partials;  // the rows of their segments, likewise
  i64 segments() const { return std::max<i64>(ceil_div(length, kSegment), 1); }
};

// One segment of a task.
struct Piece {
  const Run* run;
  i64 head, segment;
  bool operator!=(const Piece& other) const {
    return run != other.run || head != other.head || segment != other.segment;
  }
};

struct Range {
  i64 first = INT64_MAX, stop = 0;
  bool is_empty() const { return first >= stop; }
  void include(Range other) {
    if (!other.is_empty()) first = std::min(first, other.first), stop = std::max(stop, other.stop);
  }
};

// A call's pieces, in the order in which the threads share them out.
struct Plan {
  const AttentionCall& c;
  Run* runs;  // one more follows the last, and has the totals
  i64 count = 0, group = c.heads / c.cache.heads, most_rows = 0;
  // A row of results is the weighted sum of the values, and then its `Softmax`.
  i64 width = round_up(c.cache.value_size, 16), pitch = width + 16;
  bool cuts_tasks = false;

  i64 rows(const Run& run) const { return (run.end - run.begin) * group; }
  i64 cost_of_a_key(const Run& run) const { return rows(run) + kReadCost; }
  i64 cost_of_a_task(const Run& run) const { return (run.length + 2 * kPage) * cost_of_a_key(run); }
  Softmax& softmax(float* row) const { return *(Softmax*)(row + width); }

  void find_runs() {
    i64 wanted = std::clamp(c.tokens * c.heads / (kTasksEach * c.threads), kMostRows / 4, kMostRows);
    i64 most_tokens = std::max<i64>(wanted / kRows * kRows / group, 1), cost = 0, partials = 0;
    for (i64 token = 0; token < c.tokens; count++) {
      Run& run = runs[count] = {token, token, 0, cost, partials};
      Span start = c.spans[token];
      for (; token < std::min(c.tokens, run.begin + most_tokens); token++) {
        Span span = c.spans[token];
        if (span.sequence != start.sequence || span.first < start.first || span.first > start.first + kMostRows) break;
        run.end = token + 1, run.length = std::max(run.length, span.stop - span.first);
      }
      cost += c.cache.heads * cost_of_a_task(run), partials += c.cache.heads * run.segments() * rows(run);
      most_rows = std::max(most_rows, rows(run));
    }
    runs[count] = {0, 0, 0, cost, partials};
    cuts_tasks = c.threads > 1 && count * c.cache.heads < kTasksEach * c.threads && partials * pitch <= kMostPartials;
  }

  // The keys of a segment that one token sees, and those that any token of a run does.
  Range keys(i64 token, i64 segment) const {
    i64 first = c.spans[token].first + segment * kSegment;
    return {first, std::min(first + kSegment, c.spans[token].stop)};
  }
  Range keys(const Run& run, i64 segment) const {
    Range all;
    for (i64 token = run.begin; token < run.end; token++) all.include(keys(token, segment));
    return all;
  }

  const i64* table(const Run& run) const { return c.table + c.spans[run.begin].sequence * c.table_width; }

  Piece after(Piece piece) const {
    if (piece.segment + 1 < piece.run->segments()) return {piece.run, piece.head, piece.segment + 1};
    return piece.head + 1 < c.cache.heads ? Piece{piece.run, piece.head + 1, 0} : Piece{piece.run + 1, 0, 0};
  }

  // The piece that starts nearest to this much of the whole cost.
  Piece at(i64 cost) const {
    const Run* run = runs;
    while (run < runs + count && run[1].cost <= cost) run++;
    if (run == runs + count) return {run, 0, 0};
    i64 task = cost_of_a_task(*run), head = (cost - run->cost) / task, rest = (cost - run->cost) % task;
    i64 step = cuts_tasks ? kSegment * cost_of_a_key(*run) : task, start = rest / step * step;
    if (2 * rest >= start + std::min(start + step, task)) start += step;
    i64 segment = start >= task ? run->segments() : start / step;
    return segment < run->segments() ? Piece{run, head, segment} : after({run, head, run->segments() - 1});
  }

  // Where a piece leaves its rows, if tasks are cut.
  i64 place(Piece piece) const {
    return (piece.run->partials + (piece.head * piece.run->segments() + piece.segment) * rows(*piece.run)) * pitch;
  }

  // Starts a row with its sink, which is a key with no value.
  void start(float* row, i64 head) const {
    float sink = c.sinks ? c.sinks[head] * float(M_LOG2E) : -INFINITY, peak = sink > kLowest ? sink : kLowest;
    std::fill_n(row, width, 0.f);
    softmax(row) = {peak, power_of_two(sink - peak)};
  }

  // Adds the next segment to a row. One that is there only for other rows leaves it as it was.
  void fold(float* __restrict row, float* __restrict next) const {
    Softmax before = softmax(row), added = softmax(next);
    if (added.total == 0) return;
    float peak = std::max(before.peak, added.peak);
    float kept = power_of_two(before.peak - peak), share = power_of_two(added.peak - peak);
    for (i64 d = 0; d < width; d++) row[d] = row[d] * kept + next[d] * share;
    softmax(row) = {peak, before.total * kept + added.total * share};
  }

  void finish(float* row, i64 token, i64 head) const {
    float factor = c.spans[token].first < c.spans[token].stop ? 1 / softmax(row).total : 0;
    for (i64 d = 0; d < width; d++) row[d] *= factor;
    write_floats(row, c.cache.value_size, c.out, c.query.dtype, (token * c.heads + head) * c.cache.value_size);
  }

  // Calls visit(row, token, head) for each row of a task.
  template <typename Visit>
  void for_rows(Piece piece, Visit visit) const {
    for (i64 token = piece.run->begin, row = 0; token < piece.run->end; token++)
      for (i64 head = piece.head * group; head < (piece.head + 1) * group; head++) visit(row++, token, head);
  }
};

// Copies `count` elements as floats.
template <Dtype Type>
INLINE void unpack(const char* from, i64 count, float* to) {
  for (i64 i = 0; i < count; i += kLanes) simd::store(to + i, load_as_floats<Type>(from + i * item_size(Type)));
}

// Computes one thread's pieces, for a cache of this type.
template <Dtype Type>
class Worker {
 public:
  Worker(const Plan& plan, float* partials) : plan(plan), partials(partials) {}

  Status run(Piece first, Piece last) {
    if (!memory.data) return kOutOfMemory;
    for (Piece piece = first, next; piece != last; piece = next) {
      next = plan.after(piece);
      if (!piece.segment || !(piece != first)) start_task(piece);
      if (Status status = find_pages(piece, next != last ? next : piece)) return status;
      bool unpacks = must_unpack(plan.rows(*piece.run));
      if (unpacks) unpack_pages();
      for (i64 row = 0; row < plan.rows(*piece.run); row += kRows)
        unpacks ? tile<kF32, false>(piece, row) : tile<Type, true>(piece, row);
      if (!partials && !next.segment)
        plan.for_rows(piece, [&](i64 row, i64 token, i64 head) { plan.finish(results + row * pitch, token, head); });
    }
    return kOk;
  }

 private:
  static constexpr i64 kItem = item_size(Type);

  bool must_unpack(i64 rows) const { return rows > kFewRows || value_size % kLanes; }

  void start_task(Piece piece) {
    plan.for_rows(piece, [&](i64 row, i64 token, i64 head) {
      read_floats(c.query.data, c.query.dtype, token * c.query.strides[1] + head * c.query.strides[2], key_size, spare);
      float* column = queries + row / kRows * kRows * key_size + row % kRows;
      for (i64 d = 0; d < key_size; d++) column[d * kRows] = spare[d];
      if (!partials) plan.start(results + row * pitch, head);
    });
  }

  // Lists the blocks of the cache, each one head of a page, that hold a piece's keys. Returns their number.
  i64 find_blocks(Piece piece, i64* blocks, i64& first_key) const {
    Range keys = plan.keys(*piece.run, piece.segment);
    if (keys.is_empty()) return first_key = 0;
    i64 first = keys.first / kPage, count = ceil_div(keys.stop, kPage) - first;
    const i64* table = plan.table(*piece.run) + first;
    for (i64 i = 0; i < count; i++) {
      if (uint64_t(table[i]) >= uint64_t(c.cache.pages)) return -1;
      blocks[i] = piece.head * c.cache.pages + table[i];
    }
    first_key = first * kPage;
    return count;
  }

  Status find_pages(Piece piece, Piece next) {
    i64 blocks[kMostPages], later[kMostPages], unused, later_count = find_blocks(next, later, unused);
    if ((pages.count = find_blocks(piece, blocks, origin)) < 0) return kOutsideCache;
    auto keys_of = [&](i64 block) { return (const char*)c.cache.keys + block * kPage * key_size * kItem; };
    auto scales_of = [&](i64 block) {
      return c.cache.scales + (block % c.cache.pages * c.cache.heads + block / c.cache.pages) * 2 * kPage;
    };
    pages.key_size = key_size, pages.value_size = value_size, pages.value_stride = value_size * kItem;
    for (i64 i = 0; i < pages.count; i++) {
      pages.keys[i] = keys_of(blocks[i]);
      pages.values[i] = (const char*)c.cache.values + blocks[i] * kPage * value_size * kItem;
      pages.next_keys[i] = keys_of(i < later_count ? later[i] : blocks[i]);
      for (int which = 0; Type == kI8 && which < 2; which++) {
        std::copy_n(scales_of(blocks[i]) + which * kPage, kPage, scales[which] + i * kPage);
        if (i < later_count) __builtin_prefetch(scales_of(later[i]) + which * kPage, 0, 2);
      }
    }
    return kOk;
  }

  // Converts the pages once for all of a task's tiles, and lays them out in the order in which a tile reads them.
  void unpack_pages() {
    i64 panel = (pages.count * kPage + 1) * 16;
    float* values = unpacked + pages.count * kPage * key_size;
    for (i64 i = 0; i < pages.count; i++) {
      float* keys = unpacked + i * kPage * key_size;
      unpack<Type>(pages.keys[i], kPage * key_size, keys);
      for (i64 key = 0; key < kPage; key++)
        for (i64 d = 0; d < value_size; d += 16) {
          const char* from = pages.values[i] + (key * value_size + d) * kItem;
          char last[16 * kItem] = {};
          if (d + 16 > value_size) from = (const char*)memcpy(last, from, (value_size - d) * kItem);
          unpack<Type>(from, 16, values + d / 16 * panel + (i * kPage + key) * 16);
        }
      pages.keys[i] = (const char*)keys, pages.values[i] = (const char*)(values + i * kPage * 16);
    }
    pages.value_stride = 16 * sizeof(float), pages.panel_stride = panel * sizeof(float);
  }

  // Computes a piece for up to kRows rows.
  template <Dtype Read, bool InPlace>
  void tile(Piece piece, i64 first_row) {
    i64 rows = std::min<i64>(kRows, plan.rows(*piece.run) - first_row);
    Range seen[kRows], any, all = {0, INT64_MAX};
    for (i64 r = 0; r < rows; r++) {
      Range keys = plan.keys(piece.run->begin + (first_row + r) / plan.group, piece.segment);
      any.include(seen[r] = {keys.first - origin, keys.stop - origin});
      all = {std::max(all.first, seen[r].first), std::min(all.stop, seen[r].stop)};
    }
    if (any.is_empty() && !partials) return;
    float* out = partials ? partials + plan.place(piece) + first_row * pitch : mixed;
    std::fill_n(out, rows * pitch, 0.f);
    if (any.is_empty()) return;

    score<Read, InPlace>(queries + first_row * key_size, rows, pages, any.first / kPage, ceil_div(any.stop, kPage),
                         scores);
    for (i64 r = 0; r < rows; r++) {
      if (seen[r].is_empty()) continue;
      i64 first = seen[r].first, count = seen[r].stop - first;
      float* weights = scores + r * kScores + first;
      plan.softmax(out + r * pitch) =
          exponentiate(weights, count, Type == kI8 ? scales[0] + first : nullptr, c.scale, c.cap);
      for (i64 i = 0; Type == kI8 && i < count; i++) weights[i] *= scales[1][first + i];
    }

    // Rows share a pass over the keys that all of them see. A weight of zero would let another token's NaN through.
    auto mix_by_token = [&](Range within) {
      for (i64 r = 0, same; r < rows; r += same) {
        same = std::min(rows - r, plan.group - (first_row + r) % plan.group);
        Range keys = {std::max(seen[r].first, within.first), std::min(seen[r].stop, within.stop)};
        if (!keys.is_empty())
          mix<Read, InPlace>(scores + r * kScores, same, pages, keys.first, keys.stop, out + r * pitch, pitch);
      }
    };
    if (all.is_empty()) all = {any.stop, any.stop};
    if (any.first < all.first) mix_by_token({any.first, all.first});
    if (!all.is_empty()) mix<Read, InPlace>(scores, rows, pages, all.first, all.stop, out, pitch);
    if (all.stop < any.stop) mix_by_token({all.stop, any.stop});
    for (i64 r = 0; !partials && r < rows; r++) plan.fold(results + (first_row + r) * pitch, out + r * pitch);
  }

  const Plan& plan;
  float* partials;  // or null, if each task is whole and is folded here
  const AttentionCall& c = plan.c;
  i64 key_size = c.cache.key_size, value_size = c.cache.value_size, pitch = plan.pitch;
  i64 query_floats = round_up((round_up(plan.most_rows, kRows) + 1) * key_size, 16);
  i64 unpacked_floats = must_unpack(plan.most_rows) ? (kMostPages * kPage + 1) * (key_size + plan.width) : 0;
  Scratch<float> memory{kRows * (kScores + pitch) + plan.most_rows * pitch + query_floats + unpacked_floats};
  float *scores = memory.data, *mixed = scores + kRows * kScores, *results = mixed + kRows * pitch;
  float *spare = results + plan.most_rows * pitch, *queries = spare + key_size, *unpacked = spare + query_floats;
  Pages pages;
  i64 origin;                           // the position of the first key in `pages`
  float scales[2][kMostPages * kPage];  // of their keys and values, if those are int8
};

Status compute(const Plan& plan, float* partials, Piece first, Piece last) {
  Dtype dtype = plan.c.cache.dtype;
  if (dtype == kF32) return Worker<kF32>(plan, partials).run(first, last);
  if (dtype == kF16) return Worker<kF16>(plan, partials).run(first, last);
  if (dtype == kBF16) return Worker<kBF16>(plan, partials).run(first, last);
  return dtype == kI8 ? Worker<kI8>(plan, partials).run(first, last) : kUnknownElement;
}

// Folds the segments of these tasks, which several threads have computed.
Status merge(const Plan& plan, float* partials, i64 begin, i64 end) {
  Scratch<float> result(plan.pitch);
  if (!result.data) return kOutOfMemory;
  for (i64 task = begin; task < end; task++) {
    Piece piece = {plan.runs + task / plan.c.cache.heads, task % plan.c.cache.heads, 0};
    plan.for_rows(piece, [&](i64 row, i64 token, i64 head) {
      plan.start(result.data, head);
      for (i64 segment = 0; segment < piece.run->segments(); segment++)
        plan.fold(result.data, partials + plan.place({piece.run, piece.head, segment}) + row * plan.pitch);
      plan.finish(result.data, token, head);
    });
  }
  return kOk;
}

}  // namespace

int tpq_attend(const AttentionCall* call) {
  const AttentionCall& c = *call;
  if (!c.tokens || !c.heads) return kOk;
  for (const Span* span = c.spans; span < c.spans + c.tokens; span++) {
    if (span->sequence < 0 || span->sequence >= c.sequences) return kOutsideCache;
    if (span->first < 0 || span->first > span->stop || span->stop > c.table_width * kPage) return kOutsideCache;
  }
  Scratch<Run> runs(c.tokens + 1);
  if (!runs.data) return kOutOfMemory;
  Plan plan = {c, runs.data};
  plan.find_runs();
  i64 cost = runs.data[plan.count].cost, floats = plan.cuts_tasks ? runs.data[plan.count].partials * plan.pitch : 0;
  Scratch<float> partials(floats);
  if (!partials.data) return kOutOfMemory;
  Status status = in_parallel(cost, 1, c.threads, cost * c.cache.key_size / 2, [&](i64 begin, i64 end) {
    return compute(plan, floats ? partials.data : nullptr, plan.at(begin), plan.at(end));
  });
  if (status || !floats) return status;
  return in_parallel(plan.count * c.cache.heads, 1, c.threads, 4 * floats,
                     [&](i64 begin, i64 end) { return merge(plan, partials.data, begin, end); });
}

END_OF_KERNELS
