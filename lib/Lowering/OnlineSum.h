// A sum of exponentials that runs in the same loop as the maximum that it waits for.
//
// This is the rule of `kgen-online-reductions`, within one thread. If f is linear with the slope
// `rate`, then for the thread's own maximum `top`:
//
//   sum(exp(f(x))) = sum(exp(rate * (x - top))) * exp(f(top))
//
// Only the last factor needs the whole row's maximum. So a softmax of rows that do not fit in
// registers reads them twice and not three times, and a logsumexp once.
#pragma once

#include "kgen/Lowering/Evaluator.h"

namespace kgen {

struct OnlineSum {
  /// Empty unless `op` is such a sum, for a maximum among `earlier`.
  static std::optional<OnlineSum> match(Operation *op, ArrayRef<Operation *> earlier,
                                        FreeAxes &free);

  /// The total after a step that has moved the thread's maximum from `before` to `after`.
  Value absorb(Evaluator &evaluator, Builder &b, Value total, Value before, Value after,
               ArrayRef<Point> points) const;
  /// The thread's part of the sum, at any of its points. `evaluator` knows the row's maximum.
  Value finish(Evaluator evaluator, Builder &b, Value total, Value top, const Point &point) const;

  /// The maximum's place in `earlier`, and its operand.
  size_t maximum;
  Value x;
  Operation *power;
  /// In the base of `power`.
  double rate;
};

} // namespace kgen
