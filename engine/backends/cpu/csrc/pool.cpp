#include "pool.h"

#include <chrono>

namespace stoker {
namespace {

constexpr int kSpinsPerYield = 256;
constexpr auto kAwake = std::chrono::milliseconds(2);  // spans the gap between two steps

// Spins briefly for `done`, then offers the core to whoever else wants it.
template <class Done>
bool spin(const Done& done) {
  for (int i = 0; i < kSpinsPerYield; i++) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Takes a task from one end of a run. Returns -1 if it is empty.
int claim(std::atomic<uint64_t>& bounds, bool front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t next = seen, end = seen >> 32;
    if (next == end) return -1;
    if (bounds.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t{1} << 32)))
      return front ? next : end - 1;
  }
}

}  // namespace

Pool::Pool(int threads) : runs_(threads) {
  for (int thread = 1; thread < threads; thread++)
    workers_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  stopping_ = true;
  loop_++;
  loop_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int count, const void* task, Call call) {
  if (count <= 1 || size() == 1) {
    for (int index = 0; index < count; index++) call(task, index);
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0; thread < runs_.size(); thread++) {
    const uint64_t next = count * thread / size(), end = count * (thread + 1) / size();
    runs_[thread].bounds.store(end << 32 | next, std::memory_order_release);
  }
  loop_++;
  loop_.notify_all();
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(int thread) {
  // A claimed task keeps its loop alive until it is counted, so `task_` is read only after a claim.
  int finished = 0;
  for (int offset = 0; offset < size(); offset++) {
    auto& bounds = runs_[(thread + offset) % size()].bounds;
    for (int index; (index = claim(bounds, offset == 0)) >= 0; finished++) call_(task_, index);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    const auto bedtime = std::chrono::steady_clock::now() + kAwake;
    while (!spin([&] { return loop_.load(std::memory_order_acquire) != seen; }))
      if (std::chrono::steady_clock::now() > bedtime) loop_.wait(seen);
    seen = loop_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace stoker
