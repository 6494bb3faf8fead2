// Tells a difference that cancels by design from one that cancels by chance.
//
// `exp(x) - 1` and `x - tanh(x)` lose their leading bits for all small x, so an error in a term
// shows in the result. `x * cos - y * sin` does so only where unrelated data happens to agree.
#pragma once

#include "kgen/Analysis/Axes.h"

#include "llvm/ADT/SparseBitVector.h"

namespace kgen {

/// The loads, scalar arguments, axes and reductions that values are computed from. Remembers its
/// answers, so an op must not change them after it has been asked about.
class Sources {
public:
  /// Whether `value` depends on some data that `other` does not.
  bool bringsMore(Value value, Value other);

private:
  const llvm::SparseBitVector<> &of(Value value);

  llvm::DenseMap<Value, llvm::SparseBitVector<>> known;
  unsigned count = 0;
};

} // namespace kgen
