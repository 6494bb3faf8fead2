#include "Overlap.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/MathExtras.h"

#include <numeric>

namespace kgen {
namespace {

/// Decides whether sum(i: step[i] * x[i]) can equal a total, with each x[i] in [0, most[i]].
class BoundedSum {
public:
  void add(int64_t step, int64_t most) {
    step = std::abs(step);
    if (step == 0 || most == 0)
      return;
    auto *same = llvm::find_if(terms, [&](const Term &term) { return term.step <= step; });
    if (same != terms.end() && same->step == step)
      same->most += most;
    else
      terms.insert(same, {step, most});
  }

  bool canReach(int64_t total) {
    int64_t reach = 0, divisor = 0;
    for (Term &term : llvm::reverse(terms)) {
      term.restReach = reach;
      reach += term.step * term.most;
      term.divisor = divisor = std::gcd(divisor, term.step);
    }
    return total >= 0 && total <= reach && search(0, total);
  }

private:
  struct Term {
    int64_t step, most;
    /// The most that the smaller terms add up to.
    int64_t restReach = 0;
    /// Divides every sum of this term and the smaller ones.
    int64_t divisor = 1;
  };

  bool search(size_t index, int64_t total) {
    if (index == terms.size())
      return total == 0;
    const Term &term = terms[index];
    if (total % term.divisor != 0)
      return false;
    int64_t fewest = total > term.restReach ? (total - term.restReach - 1) / term.step + 1 : 0;
    for (int64_t x = std::min(term.most, total / term.step); x >= fewest; --x)
      if (--patience < 0 || search(index + 1, total - x * term.step))
        return true;
    return false;
  }

  /// By falling step.
  llvm::SmallVector<Term, 12> terms;
  int patience = 1 << 16;
};

bool isEmpty(const TensorSpec &tensor) { return llvm::is_contained(tensor.shape, 0); }

} // namespace

ByteRange byteRangeOf(const TensorSpec &tensor) {
  if (isEmpty(tensor))
    return {};
  // Far more than any machine addresses, and small enough that sums of ranges cannot overflow.
  constexpr int64_t Limit = int64_t{1} << 56;
  int64_t bytes = bytesOf(tensor.type);
  ByteRange range{0, bytes};
  for (auto [size, stride] : llvm::zip_equal(tensor.shape, tensor.strides)) {
    int64_t reach = 0;
    if (llvm::MulOverflow(size - 1, stride, reach) || reach > Limit || reach < -Limit ||
        range.end - range.begin > Limit)
      throw ValueError("a tensor with an axis of size " + std::to_string(size) + " and stride " +
                       std::to_string(stride) + " does not fit in memory");
    (reach < 0 ? range.begin : range.end) += reach * bytes;
  }
  return range;
}

bool overlap(const TensorSpec &a, const TensorSpec &b, int64_t distance) {
  if (isEmpty(a) || isEmpty(b))
    return false;
  BoundedSum sum;
  for (const TensorSpec *tensor : {&a, &b}) {
    int64_t bytes = bytesOf(tensor->type);
    sum.add(1, bytes - 1);
    for (auto [size, stride] : llvm::zip_equal(tensor->shape, tensor->strides))
      if (size > 1)
        sum.add(stride * bytes, size - 1);
  }
  return sum.canReach(distance + byteRangeOf(b).end - 1 - byteRangeOf(a).begin);
}

bool overlapsItself(const TensorSpec &tensor) {
  if (isEmpty(tensor))
    return false;
  // Two distinct indices first differ on some axis, by 1 or more, and on the later ones by any
  // amount of either sign.
  for (size_t first = 0; first < tensor.shape.size(); ++first) {
    if (tensor.shape[first] == 1)
      continue;
    BoundedSum sum;
    sum.add(tensor.strides[first], tensor.shape[first] - 2);
    int64_t total = -std::abs(tensor.strides[first]);
    for (size_t axis = first + 1; axis < tensor.shape.size(); ++axis) {
      sum.add(tensor.strides[axis], 2 * (tensor.shape[axis] - 1));
      total += std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
    }
    if (sum.canReach(total))
      return true;
  }
  return false;
}

bool haveSameLayout(const TensorSpec &a, const TensorSpec &b) {
  if (a.type != b.type || a.shape != b.shape)
    return false;
  for (size_t axis = 0; axis < a.shape.size(); ++axis)
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis])
      return false;
  return true;
}

} // namespace kgen
