#include "lines.h"

#include <frameobject.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace torch::autograd {
// From graph_task.h, which takes seconds to compile.
int get_current_graph_task_id();
}  // namespace torch::autograd

namespace sim {
namespace {

// The GIL guards these three.
auto& runner_files = *new std::vector<std::string>;
auto& backward_name = *new std::string;
auto& is_runner = *new std::unordered_map<PyCodeObject*, bool>;

std::mutex dropped_mutex;
auto& dropped_labels = *new std::vector<PyObject*>;

bool ends_stack(PyCodeObject* code) {
  if (auto found = is_runner.find(code); found != is_runner.end()) return found->second;
  Py_INCREF(code);
  const char* name = PyUnicode_AsUTF8(code->co_filename);
  if (!name) PyErr_Clear();
  std::string_view file = name ? name : "";
  return is_runner[code] =
             std::ranges::any_of(runner_files, [&](auto& each) { return file.starts_with(each); });
}

// Whether it has reached the runner.
bool add_stack(PyThreadState* thread, Lines& lines) {
  for (PyFrameObject* frame = PyThreadState_GetFrame(thread); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    bool is_end = ends_stack(code);
#if PY_VERSION_HEX >= 0x030b0000
    if (!is_end) lines.push_back({code, PyFrame_GetLasti(frame)});
#else
    if (!is_end) lines.push_back({code, frame->f_lasti * 2});
#endif
    PyFrameObject* caller = is_end ? nullptr : PyFrame_GetBack(frame);
    Py_DECREF(code);
    Py_DECREF(frame);
    if (is_end) return true;
    frame = caller;
  }
  return false;
}

// Needs no GIL, for which each kernel of a backward pass would wait while another thread has it.
bool runs_python(PyThreadState* own) {
#if PY_VERSION_HEX >= 0x030f0000
  return own;
#elif PY_VERSION_HEX >= 0x030d0000
  return own && own->current_frame;
#elif PY_VERSION_HEX >= 0x030b0000
  return own && own->cframe->current_frame;
#else
  return own && own->frame;
#endif
}

Lines lines_of_backward_call() {
  PyThreadState* own = PyThreadState_Get();
  for (auto* thread = PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(own)); thread;
       thread = PyThreadState_Next(thread)) {
    Lines lines;
    if (thread == own || !add_stack(thread, lines) || lines.empty()) continue;
    if (!PyUnicode_CompareWithASCIIString(lines[0].code->co_name, backward_name.c_str())) {
      return lines;
    }
  }
  return {};
}

struct WithGil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(state); }
};

}  // namespace

void bound_stacks(std::vector<std::string> runners, std::string backward_function) {
  runner_files = std::move(runners);
  backward_name = std::move(backward_function);
}

bool is_in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

Lines python_lines() {
  Lines lines;
  if (runs_python(PyGILState_GetThisThreadState())) {
    WithGil gil;
    lines.reserve(32);
    if (add_stack(PyThreadState_Get(), lines)) return lines;
  }
  thread_local int known_pass = -1;
  thread_local Lines of_known_pass;
  int pass = torch::autograd::get_current_graph_task_id();
  if (pass < 0) return lines;
  if (std::exchange(known_pass, pass) != pass) {
    WithGil gil;
    of_known_pass = lines_of_backward_call();
  }
  lines.insert(lines.end(), of_known_pass.begin(), of_known_pass.end());
  return lines;
}

Label label_of(PyObject* object) {
  std::unique_lock lock(dropped_mutex);
  auto dropped = std::exchange(dropped_labels, {});
  lock.unlock();
  for (PyObject* each : dropped) Py_DECREF(each);
  Py_INCREF(object);
  return Label(object, [](PyObject* label) {
    std::lock_guard lock(dropped_mutex);
    dropped_labels.push_back(label);
  });
}

}  // namespace sim
