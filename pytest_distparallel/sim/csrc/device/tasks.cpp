#include "tasks.h"

#include <ATen/Parallel.h>
#include <Python.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "context.h"

namespace sim {

struct Task {
  Kind kind;
  c10::DeviceIndex device;
  std::function<void()> body;
  size_t awaited = 0;
  Tasks dependents;
  Clock::time_point finished;
  std::atomic<bool> done = false;
};

namespace {

struct Scheduler {
  std::mutex mutex;
  std::condition_variable task_ready, task_done;
  std::set<std::shared_ptr<Task>> unfinished;
  std::deque<std::shared_ptr<Task>> ready;
  size_t idle_threads = 0, queued_kernels = 0, runnable_kernels = 0;
  std::set<unsigned long> blocked;
  std::atomic<bool> lost = false;
  std::string cause;

  // A transfer keeps its thread until the peer answers, so each ready task needs one.
  void make_ready(std::shared_ptr<Task> task) {
    runnable_kernels += task->kind == Kind::kKernel;
    ready.push_back(std::move(task));
    if (ready.size() > idle_threads) {
      ++idle_threads;
      std::thread([this] { serve(); }).detach();
    }
    task_ready.notify_one();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      task_ready.wait(lock, [this] { return !ready.empty(); });
      auto task = std::move(ready.front());
      ready.pop_front();
      --idle_threads;
      lock.unlock();
      run(std::move(task->body));
      lock.lock();
      ++idle_threads;
      finish(task);
    }
  }

  void run(std::function<void()> body) {
    try {
      // BLAS keeps a thread count for each thread, and the order of its sums depends on that.
      at::init_num_threads();
      if (!lost) body();
    } catch (const c10::Error& error) {
      lose_device(error.what_without_backtrace());
    } catch (const std::exception& error) {
      lose_device(error.what());
    }
  }

  void finish(const std::shared_ptr<Task>& task) {
    queued_kernels -= task->kind == Kind::kKernel;
    runnable_kernels -= task->kind == Kind::kKernel;
    task->finished = Clock::now();
    task->done = true;
    unfinished.erase(task);
    for (auto& dependent : std::exchange(task->dependents, {})) {
      if (--dependent->awaited == 0) make_ready(std::move(dependent));
    }
    task_done.notify_all();
  }
};

// Never destroyed, since its threads outlive the interpreter.
Scheduler& scheduler = *new Scheduler;

// Not every binding of torch releases the GIL, and the plugin's probe must be able to answer.
struct WithoutGil {
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() {
    if (state) PyEval_RestoreThread(state);
  }
};

bool block(const Tasks& tasks, std::optional<Clock::duration> patience) {
  auto all_done = [&] {
    return std::ranges::all_of(tasks, [](auto& t) { return t->done.load(); });
  };
  auto is_over = [&] { return scheduler.lost || all_done(); };
  if (!is_over()) {
    initialize();
    WithoutGil without_gil;
    std::unique_lock lock(scheduler.mutex);
    if (patience) {
      scheduler.task_done.wait_for(lock, *patience, is_over);
    } else {
      auto self = scheduler.blocked.insert(PyThread_get_thread_ident()).first;
      scheduler.task_done.wait(lock, is_over);
      scheduler.blocked.erase(self);
    }
  }
  // Read first: a task that fails loses the device before it counts as done.
  bool done = all_done();
  check_not_lost();
  return done;
}

}  // namespace

std::shared_ptr<Task> launch(Kind kind, c10::DeviceIndex device, const Tasks& after,
                             std::function<void()> body) {
  initialize();
  check_not_lost();
  auto task = std::make_shared<Task>();
  task->kind = kind;
  task->device = device;
  task->body = std::move(body);
  std::lock_guard lock(scheduler.mutex);
  scheduler.unfinished.insert(task);
  scheduler.queued_kernels += kind == Kind::kKernel;
  for (auto& earlier : unfinished(after)) {
    earlier->dependents.push_back(task);
    ++task->awaited;
  }
  if (task->awaited == 0) scheduler.make_ready(task);
  return task;
}

Tasks unfinished(Tasks tasks) {
  std::erase_if(tasks, [](auto& task) { return task->done.load(); });
  return tasks;
}

Tasks unfinished_on(c10::DeviceIndex device) {
  std::lock_guard lock(scheduler.mutex);
  Tasks found(scheduler.unfinished.begin(), scheduler.unfinished.end());
  std::erase_if(found, [&](auto& task) { return task->device != device; });
  return found;
}

bool has_kernel(const Tasks& tasks) {
  return std::ranges::any_of(tasks, [](auto& task) { return task->kind == Kind::kKernel; });
}

size_t queued_kernels() {
  std::lock_guard lock(scheduler.mutex);
  return scheduler.queued_kernels;
}

Clock::time_point finish_time(const Task& task) { return task.finished; }

void wait(const Tasks& tasks) { block(tasks, std::nullopt); }

bool wait_for(const Tasks& tasks, Clock::duration patience) { return block(tasks, patience); }

std::vector<unsigned long> blocked_threads() {
  std::lock_guard lock(scheduler.mutex);
  if (scheduler.runnable_kernels > 0) return {};
  return {scheduler.blocked.begin(), scheduler.blocked.end()};
}

void lose_device(const std::string& cause) {
  std::lock_guard lock(scheduler.mutex);
  if (scheduler.lost) return;
  scheduler.cause = cause;
  scheduler.lost = true;
  scheduler.task_done.notify_all();
}

void check_not_lost() { TORCH_CHECK(!scheduler.lost, device_label(), " error: ", scheduler.cause); }

}  // namespace sim
