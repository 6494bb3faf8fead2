// The arithmetic of reductions, apart from who does which part.
//
// A *state* (see `stateOf`) sums up some elements, and one element is a state too. An *accumulator*
// takes in states one after the other, and is then sealed into a state again. The same two steps
// serve a thread's own elements, the lanes of a warp, and the shares of blocks.
//
// For `mean` and `var`, an accumulator sums deviations from the first mean that it sees. Squares of
// data near 100 with a spread of 0.01 would cancel; squares of its deviations do not. An outlier
// can become that shift only for the few states of one accumulator.
#pragma once

#include "kgen/Lowering/Builder.h"

namespace kgen {

using State = SmallVector<Value, 4>;

class Reducer {
public:
  Reducer(Builder &builder, kg::Reduction kind, Type operand)
      : b(&builder), kind(kind), type(operand) {}

  /// `position` is asked for by `argmax` only.
  State element(Value value, llvm::function_ref<Value()> position) const;
  State emptyAccumulator() const;
  /// `first` tells, at run time if need be, whether the accumulator is still empty.
  State absorb(State accumulator, const State &state, Value live, Value first) const;
  State seal(const State &accumulator) const;
  /// Every lane gets the state of its aligned team of `lanes`, a power of two.
  State acrossLanes(const State &state, Index lane, int64_t lanes) const;
  /// `wanted` is this reducer's kind, or `mean` for a variance.
  Value result(const State &state, kg::Reduction wanted) const;

private:
  bool isMoment() const { return kind == kg::Reduction::Mean || kind == kg::Reduction::Var; }
  Value finiteOrZero(Value value) const;
  Value quotient(Value a, Value count) const;
  State deviations(const State &state, Value shift, Value live) const;
  State join(const State &a, const State &c) const;

  Builder *b;
  kg::Reduction kind;
  Type type;
};

} // namespace kgen
