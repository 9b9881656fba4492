#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

namespace stoker {
namespace {
constexpr int kHugePage = 2 << 20;
constexpr size_t kSmall = 1 << 20;  // each thread has several such, too many for a huge page each
constexpr size_t kArenaChunk = 256 << 20;
}  // namespace

Memory::Memory(Memory&& other) noexcept
    : mapping_(std::exchange(other.mapping_, nullptr)), data_(other.data_), size_(other.size_) {}

Memory::~Memory() {
  if (mapping_) munmap(mapping_, size_ + kHugePage);
}

void Memory::grow(size_t bytes) {
  const size_t size = bytes <= kSmall ? kSmall : round_up(bytes, kHugePage);
  void* mapping = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  if (mapping_) munmap(mapping_, size_ + kHugePage);
  mapping_ = mapping;
  size_ = size;
  data_ = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(mapping), kHugePage));
#ifdef MADV_HUGEPAGE
  if (size_ > kSmall) madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

void* Arena::take(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > left_) {
    left_ = std::max(bytes, kArenaChunk);
    next_ = chunks_.emplace_back().reserve<char>(left_);
  }
  left_ -= bytes;
  return std::exchange(next_, next_ + bytes);
}

Memory& thread_scratch() {
  static thread_local Memory scratch;
  return scratch;
}

size_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 1 << 20;
}

}  // namespace stoker
