// The Python lines that led to a launch. Each launch takes them, so this runs no Python code.
#pragma once

#include <Python.h>

#include <memory>
#include <string>
#include <vector>

namespace sim {

struct Line {
  // Kept alive for good.
  PyCodeObject* code;
  int offset;

  auto operator<=>(const Line&) const = default;
};

// Innermost first.
using Lines = std::vector<Line>;

// A stack ends at a file that begins with one of `runners`. On autograd's threads it goes on with
// that of the thread which waits in `backward_function`. With the GIL held.
void bound_stacks(std::vector<std::string> runners, std::string backward_function);
Lines python_lines();
bool is_in_backward_pass();

// An object that any thread may drop, with the GIL or without.
using Label = std::shared_ptr<PyObject>;
// With the GIL held.
Label label_of(PyObject* object);

}  // namespace sim
