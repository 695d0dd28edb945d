#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <string>

namespace llmserve {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps; an idle instance then uses no CPU.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kSpinsPerYield = 256;

// A worker looks no further for tasks, or a wide pool would spend its time reading slots.
constexpr int kSlotsWatched = 4;

// Yields now and then, in case the thread that is awaited, or the front end, needs this core.
template <class Ready>
bool spin_until(Clock::time_point deadline, Ready ready) {
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    sched_yield();
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

void pin_thread(std::thread& thread, int cpu) {
  if (cpu < 0) return;
  std::vector<cpu_set_t> mask(cpu / CPU_SETSIZE + 1);
  size_t bytes = mask.size() * sizeof(cpu_set_t);
  CPU_SET_S(cpu, bytes, mask.data());
  if (int error = pthread_setaffinity_np(thread.native_handle(), bytes, mask.data()))
    throw std::invalid_argument("cannot pin a thread to CPU " + std::to_string(cpu) + " (" +
                                std::strerror(error) + "): choose CPUs that this process may use");
}

bool Pool::Slot::has_tasks() const {
  uint64_t tasks = range.load();
  return uint32_t(tasks) < tasks >> 32;
}

Pool::Pool(const std::vector<int>& cpus) : slots_(cpus.size()) {
  if (cpus.empty()) throw std::invalid_argument("a pool needs at least one CPU");
  try {
    for (int thread = 1; thread < threads(); ++thread)
      pin_thread(workers_.emplace_back(&Pool::serve, this, thread), cpus[thread]);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int tasks, const void* closure, Call call) {
  if (tasks == 1) return call(closure, 0, 0);
  closure_ = closure;
  call_ = call;
  issued_ += tasks;
  uint64_t sharing = std::min(tasks, threads());
  for (uint64_t i = 0; i < sharing; ++i)
    slots_[i].range.store(tasks * i / sharing | tasks * (i + 1) / sharing << 32,
                          std::memory_order_release);
  // A worker that falls asleep this instant may be missed: others then take its tasks.
  if (sleepers_.load()) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0, threads());
  spin_until(Clock::time_point::max(), [&] {
    uint64_t done = 0;
    for (const Slot& slot : slots_) done += slot.done.load(std::memory_order_acquire);
    return done == issued_;
  });
}

void Pool::drain(int thread, int slots) {
  uint64_t done = slots_[thread].done.load(std::memory_order_relaxed);
  for (int offset = 0; offset < slots; ++offset) {
    std::atomic<uint64_t>& range = slots_[(thread + offset) % threads()].range;
    for (uint64_t seen = range.load(); uint32_t(seen) < seen >> 32; seen = range.load()) {
      bool own = offset == 0;
      if (!range.compare_exchange_weak(seen, own ? seen + 1 : seen - (1ull << 32))) continue;
      call_(closure_, own ? uint32_t(seen) : (seen >> 32) - 1, thread);
      ++done;
    }
    slots_[thread].done.store(done, std::memory_order_release);
  }
}

void Pool::serve(int thread) {
  while (wait_for_tasks(slots_[thread])) drain(thread, std::min(threads(), kSlotsWatched));
}

bool Pool::wait_for_tasks(const Slot& slot) {
  while (!spin_until(Clock::now() + kSpinTime, [&] { return slot.has_tasks(); })) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // Any wake-up starts the spinning again, even if this job is over: the next one is near.
    if (!stopping_ && !slot.has_tasks()) wake_.wait(lock);
    --sleepers_;
    if (stopping_) return false;
  }
  return true;
}

}  // namespace llmserve
