// Whether two tensors share memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace sim {

// The bytes that a tensor covers.
struct Region {
  struct Repeat {
    int64_t count, step;
    auto operator<=>(const Repeat&) const = default;
  };

  int64_t start;
  // The length of each unbroken run, and how it is repeated, the widest step last.
  int64_t run;
  std::vector<Repeat> repeats = {};

  static Region of(const at::Tensor& tensor);
  static Region of_bytes(const void* address, size_t bytes);
  int64_t end() const;
  int64_t size() const;
  bool overlaps(const Region& other) const;
  bool contains(const Region& other) const;
  // Of a sample of its bytes, which is all of them up to 16 KiB.
  size_t checksum() const;
  auto operator<=>(const Region&) const = default;
};

}  // namespace sim
