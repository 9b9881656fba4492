// Preloaded in place of the few calls to CUDA's runtime that FlashInfer's planner makes.
#include <string.h>

int cudaGetDevice(int* device) { return *device = 0; }

int cudaSetDevice(int device) { return 0; }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  enum { kNumSms = 16, kMajor = 75, kMinor = 76, kSharedBytes = 97 };
  switch (attribute) {
    case kNumSms: *value = NUM_SMS; return 0;
    case kMajor: *value = 9; return 0;
    case kMinor: *value = 0; return 0;
    case kSharedBytes: *value = 99 * 1024; return 0;
    default: return 1;
  }
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void* stream) {
  memcpy(to, from, size);
  return 0;
}
