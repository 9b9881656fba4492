// Finds out which instruction sets this CPU and its operating system offer.
#include <stdexcept>

#include "kernels.h"

#ifdef STOKER_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace stoker {
namespace {

#ifdef STOKER_X86
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}

bool has_avx512_vnni() {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }

bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux wants to be asked first
  unsigned eax, ebx, ecx, edx;
  return has_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

bool always() { return true; }

const struct {
  const char* name;
  const Kernels& kernels;
  bool (*available)();
} kSets[] = {
#ifdef STOKER_X86
    {"amx", kAmx, has_amx},
    {"avx512", kAvx512, has_avx512},
    {"avx512-vnni", kAvx512Vnni, has_avx512_vnni},
    {"avx-vnni", kAvxVnni, has_avx_vnni},
    {"avx2", kAvx2, has_avx2},
#endif
    {"portable", kPortable, always},
#ifdef STOKER_X86
    {"amx-stand-in", kAmxStandIn, has_avx2},
    {"avx512-stand-in", kAvx512StandIn, has_avx2},
    {"avx512-vnni-stand-in", kAvx512VnniStandIn, has_avx2},
#endif
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : kSets)
    if (set.available()) names.push_back(set.name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& set : kSets)
    if (set.name == instruction_set && set.available()) return set.kernels;
  throw std::invalid_argument("this CPU cannot run " + instruction_set);
}

}  // namespace stoker
