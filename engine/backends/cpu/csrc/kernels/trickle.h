// Prefetches a little at a time, so that memory is busy for as long as the ALUs are.
#pragma once

namespace stoker {
namespace {

class Trickle {
 public:
  // All the bytes have been asked for after that many turns.
  Trickle(const void* data, int bytes, int turns)
      : next_(static_cast<const char*>(data)),
        count_(divide_up(bytes, turns * int(sizeof(Line)))),
        step_(divide_up(bytes, turns * count_)) {}

  void turn() {
    int left = count_;
    do {
      __builtin_prefetch(next_, 0, 2);
      next_ += step_;
    } while (--left);
  }

 private:
  const char* next_;
  int count_, step_;
};

}  // namespace
}  // namespace stoker
