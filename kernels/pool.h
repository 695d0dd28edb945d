// A persistent pool of threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace llmserve {

void pin_thread(std::thread& thread, int cpu);

// Each thread starts on its own run of tasks, so it reads memory in order and writes a cache line
// of its own, and then takes from the far end of its neighbours' runs. A job ends when its tasks
// are done, not when every thread has shown up: one that has lost its core delays nobody.
class Pool {
 public:
  // The caller is thread 0, and pins itself. Thread i is pinned to cpus[i], unless that is -1.
  explicit Pool(const std::vector<int>& cpus);
  ~Pool();

  int threads() const { return int(slots_.size()); }

  // Calls work(task, thread) for each task, and returns when all are done. `work` must not throw.
  template <class Work>
  void run(int tasks, const Work& work) {
    run(tasks, &work, [](const void* closure, int task, int thread) {
      (*static_cast<const Work*>(closure))(task, thread);
    });
  }

  // The same, but on the calling thread alone when the work is too small to be worth sharing.
  template <class Work>
  void run_if(bool share, int tasks, const Work& work) {
    if (share) return run(tasks, work);
    for (int task = 0; task < tasks; ++task) work(task, 0);
  }

 private:
  using Call = void (*)(const void* closure, int task, int thread);

  struct alignas(128) Slot {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high
    std::atomic<uint64_t> done{0};   // by this slot's thread, since the pool began
    bool has_tasks() const;
  };

  void run(int tasks, const void* closure, Call call);
  void drain(int thread, int slots);
  void serve(int thread);
  bool wait_for_tasks(const Slot& slot);
  void stop();

  std::vector<Slot> slots_;
  std::vector<std::thread> workers_;
  const void* closure_ = nullptr;  // read only after a task is claimed, which keeps the job open
  Call call_ = nullptr;
  uint64_t issued_ = 0;

  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
};

}  // namespace llmserve
