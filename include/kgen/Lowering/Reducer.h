// The arithmetic of reductions, apart from who does which part.
//
// A *state* (see `stateOf`) summarizes some elements, and one element is a state too. An
// *accumulator* takes in states one after the other, and is then sealed into a state again. The
// same two steps serve a thread's own elements, the lanes of a warp, and the partials of blocks.
//
// For `mean` and `var`, an accumulator sums deviations from a *shift*: the first mean that it sees.
// Squares of data near 100 with a spread of 0.01 would cancel; squares of its deviations do not. An
// outlier would make a poor shift for many states, so those take the median of three. Several
// outliers defeat that, so an accumulator that takes many more moves its shift to the mean so far.
//
// Deviations from a shift may overflow where those from the mean would not. A `mean` scales them
// down if the shift is huge. A `var` can overflow after a small shift too, so a step whose sum is
// not finite is done again, with all its deviations scaled down.
#pragma once

#include "kgen/Analysis/Range.h"
#include "kgen/Lowering/Builder.h"

namespace kgen {

using State = SmallVector<Value, 4>;

class Reducer {
public:
  Reducer(Builder &builder, kg::Reduction kind, Type operand, Hazards hazards)
      : b(&builder), kind(kind), type(operand), hazards(hazards) {}

  /// `position` is asked for by `argmax` only.
  State element(Value value, llvm::function_ref<Value()> position) const;
  State emptyAccumulator() const;
  /// `first` tells, at run time if need be, whether the accumulator is still empty.
  /// `typical` then takes the state's place as the shift.
  State absorb(State accumulator, const State &state, Value live, Value first,
               Value typical = {}) const;
  /// For `mean` and `var`, the median of the first three states that `fetch` gives with their
  /// masks.
  Value typicalOf(llvm::function_ref<std::pair<State, Value>(size_t)> fetch) const;
  /// Whether an accumulator that takes `count` states needs `recenter`.
  bool isLong(Index count) const;
  /// The same accumulator, with the mean so far as its shift.
  State recenter(State accumulator) const;
  State seal(State accumulator) const;
  /// Whether the step that sealed `state` must be done again by `scaledDown()`.
  Value overflowed(const State &state) const;
  Reducer scaledDown() const;
  /// `state`, or `again` where that has overflowed.
  State repair(const State &state, const State &again) const;
  /// What `step` gives with this reducer, repaired. If `branches`, the repair runs only at need.
  State guard(llvm::function_ref<State(const Reducer &)> step, bool branches) const;
  /// Every lane of the `warp` gets the state of its aligned team of `lanes`, a power of two.
  State acrossLanes(const State &state, Index lane, int64_t lanes, int64_t warp) const;
  /// `wanted` is this reducer's kind, or `mean` for a variance.
  Value result(const State &state, kg::Reduction wanted) const;

private:
  bool isMoment() const { return kind == kg::Reduction::Mean || kind == kg::Reduction::Var; }
  bool isScaled() const { return hazards.overflow && (kind == kg::Reduction::Mean || isRepair); }
  /// A moment's accumulator starts with this many sums.
  size_t sumCount() const { return kind == kg::Reduction::Mean ? 2 : 3; }
  Value real(double value) const { return b->number(type, value); }
  Value isZero(Value count) const;
  Value isBelow(Value value, double size) const;
  /// The scale of deviations from a mean, and that mean as a shift: finite, and scaled.
  State shiftFor(Value mean) const;
  Value quotient(Value a, Value count) const;
  /// Adds a state to the sums of deviations from `shift`.
  State deviate(State sums, const State &state, ArrayRef<Value> shift, Value live) const;
  State exchange(State state, int64_t lanes) const;
  State momentAcross(const State &state, Index lane, int64_t lanes) const;
  State join(const State &a, const State &c) const;

  Builder *b;
  kg::Reduction kind;
  Type type;
  Hazards hazards;
  bool isRepair = false;
};

} // namespace kgen
