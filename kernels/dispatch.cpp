// Chooses the instruction set at run time.
#include <cstdlib>
#include <stdexcept>

#include "ops.h"

#if defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace llmserve {

namespace sets {
extern const KernelSet avx512vnni, avx2, neon, portable;
}

std::vector<const KernelSet*> runnable_sets() {
  std::vector<const KernelSet*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&sets::avx512vnni);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&sets::avx2);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&sets::neon);
#endif
  found.push_back(&sets::portable);
  return found;
}

const KernelSet& choose_set(std::string name) {
  if (const char* forced = std::getenv("LLMSERVE_ISA"); forced && name.empty()) name = forced;
  std::string choices;
  for (const KernelSet* set : runnable_sets()) {
    if (name.empty() || name == set->name) return *set;
    choices += (choices.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::invalid_argument("this CPU cannot run the '" + name +
                              "' kernels: unset LLMSERVE_ISA, or set it to one of " + choices);
}

}  // namespace llmserve
