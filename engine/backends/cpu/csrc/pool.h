// Threads that share out the tasks of one loop at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace stoker {

// Each thread starts on its own run of consecutive tasks, so it can prefetch for the next one, and
// then steals from the far end of the others'. A loop ends when its tasks are done, not when every
// thread has checked in: one that lost its core to another process holds up at most one task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls task(0) .. task(count - 1), on this thread too. Not reentrant.
  template <class Task>
  void each(int count, const Task& task) {
    run(count, &task,
        [](const void* self, int index) { (*static_cast<const Task*>(self))(index); });
  }

  // The same for work so light that a task takes several rows.
  template <class Task>
  void each_row(int rows, const Task& task) {
    constexpr int kRows = 8;
    each((rows + kRows - 1) / kRows, [&](int index) {
      for (int row = index * kRows; row < rows && row < (index + 1) * kRows; row++) task(row);
    });
  }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Run {
    std::atomic<uint64_t> bounds{0};  // end << 32 | next
  };

  void run(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);

  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::vector<Run> runs_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> loop_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::thread> workers_;
};

}  // namespace stoker
