#include "regions.h"

#include <algorithm>
#include <span>
#include <string_view>

namespace sim {
namespace {

// A region, or one repetition within it.
struct Span {
  int64_t start, run;
  std::span<const Region::Repeat> repeats;

  int64_t end() const {
    int64_t last = start;
    for (auto [count, step] : repeats) last += (count - 1) * step;
    return last + run;
  }

  bool overlaps(const Span& other) const {
    if (end() <= other.start || other.end() <= start) return false;
    if (repeats.empty()) return other.repeats.empty() || other.overlaps(*this);
    auto [count, step] = repeats.back();
    if (other.repeats.empty() || other.repeats.back().step != step) {
      return inner().overlaps_if_repeated(count, step, other);
    }
    // Only how many steps apart two repetitions are then matters, as for a matrix's columns.
    int64_t more = other.repeats.back().count - 1;
    Span first = inner();
    first.start -= more * step;
    return first.overlaps_if_repeated(count + more, step, other.inner());
  }

  Span inner() const { return {start, run, repeats.first(repeats.size() - 1)}; }

  bool overlaps_if_repeated(int64_t count, int64_t step, const Span& other) const {
    int64_t gap = other.start - end();
    int64_t last = std::min(count - 1, (other.end() - 1 - start) / step);
    for (int64_t i = gap < 0 ? 0 : gap / step + 1; i <= last; ++i) {
      if (Span{start + i * step, run, repeats}.overlaps(other)) return true;
    }
    return false;
  }
};

Span span_of(const Region& region) { return {region.start, region.run, region.repeats}; }

}  // namespace

Region Region::of(const at::Tensor& tensor) {
  int64_t width = tensor.itemsize();
  Region region = of_bytes(tensor.storage().data(), width);
  region.start += tensor.storage_offset() * width;
  if (tensor.is_non_overlapping_and_dense()) {
    region.run *= tensor.numel();
    return region;
  }
  std::vector<Repeat> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    Repeat repeat{tensor.size(dim), tensor.stride(dim) * width};
    if (repeat.count > 1 && repeat.step > 0) dimensions.push_back(repeat);
  }
  std::ranges::sort(dimensions, {}, &Repeat::step);
  for (Repeat repeat : dimensions) {
    if (region.repeats.empty() && repeat.step <= region.run) {
      region.run += (repeat.count - 1) * repeat.step;
    } else {
      region.repeats.push_back(repeat);
    }
  }
  return region;
}

Region Region::of_bytes(const void* address, size_t bytes) {
  return {reinterpret_cast<int64_t>(address), static_cast<int64_t>(bytes)};
}

int64_t Region::end() const { return span_of(*this).end(); }

int64_t Region::size() const {
  int64_t bytes = run;
  for (auto& repeat : repeats) bytes *= repeat.count;
  return bytes;
}

bool Region::overlaps(const Region& other) const {
  return *this == other || span_of(*this).overlaps(span_of(other));
}

bool Region::contains(const Region& other) const {
  return *this == other || (repeats.empty() && start <= other.start && other.end() <= end());
}

size_t Region::checksum() const {
  constexpr int64_t kPiece = 256, kMostPieces = 64;
  int64_t pieces_in_run = (run + kPiece - 1) / kPiece, pieces = pieces_in_run;
  for (auto& repeat : repeats) pieces *= repeat.count;
  size_t sum = 0;
  for (int64_t taken = std::min(pieces, kMostPieces), i = 0; i < taken; ++i) {
    int64_t piece = i * pieces / taken, within = piece % pieces_in_run * kPiece;
    int64_t address = start + within, rest = piece / pieces_in_run;
    for (auto [count, step] : repeats) address += std::exchange(rest, rest / count) % count * step;
    std::string_view bytes(reinterpret_cast<const char*>(address), std::min(kPiece, run - within));
    sum = sum * 31 + std::hash<std::string_view>()(bytes);
  }
  return sum;
}

}  // namespace sim
