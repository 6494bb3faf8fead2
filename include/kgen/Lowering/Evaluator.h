// Computes the values of a nest at the points that a thread is given.
//
// Every family distributes its points in its own way, and then asks here. A value is computed once
// for all points that agree on the dimensions it varies along, so a broadcast operand stays in a
// register with no further effort, and so does a row between two sweeps.
#pragma once

#include "kgen/Lowering/Kernel.h"
#include "kgen/Lowering/Reducer.h"

#include <map>

namespace kgen {

/// A position along flattened axes.
struct Coordinate {
  Axes axes;
  Index at;
  /// False past the end.
  Value live;
  /// The axes may have no points at all, so even an access that does not move along them is masked.
  bool mayBeEmpty = false;
};

/// Where an axis is in two coordinates, the later one counts.
using Point = SmallVector<Coordinate, 0>;

Point extend(Point point, Coordinate coordinate);

class Evaluator {
public:
  struct Place {
    Value pointer;
    Index offset;
    Value live;
    /// False if a gathered subscript is out of range.
    Value found;
  };

  Evaluator(Kernel &kernel, FreeAxes &free) : kernel(kernel), b(kernel.b), free(free) {}

  Value at(Value value, const Point &point);
  /// Registers a function that gives a reduction's result. A reduction with none becomes a loop in
  /// the thread that needs it.
  void provide(Value value, std::function<Value(const Point &)> source) {
    provided[value] = std::move(source);
  }

  /// The element of `tensor` that the subscripts name at a point.
  Place locate(Value tensor, ValueRange subscripts, const Point &point);
  /// The same for one partial of a split reduction, in one field of its state.
  Place locatePartial(Value field, ValueRange subscripts, const Point &point, Index partial);

  /// Carries out `kg.store`s at each point where `allowed`. All loads come first, so that they are
  /// in flight together, and so that an output may be an input's memory.
  void store(ArrayRef<Operation *> stores, ArrayRef<Point> points, Value allowed);

  /// The loads that `roots` need outside reductions, and that depend on no reduction. If
  /// `independentOnly`, only those of tensors that the previous kernel does not write.
  SmallVector<Value> loadsOf(ValueRange roots, bool independentOnly = false);
  /// The parts of `roots` that do not vary along `axes`.
  SmallVector<Value> invariantsOf(ValueRange roots, ArrayRef<Value> axes);
  void evaluate(ArrayRef<Value> values, ArrayRef<Point> points);
  /// Prefetches into L2 what `roots` will load at `points`, where the addresses depend on no data.
  void prefetchToL2(ValueRange roots, ArrayRef<Point> points);
  /// Drops the values that vary along `axes` and are cheap to compute again. The loaded elements
  /// stay, as narrow as they were in memory.
  void forgetAlong(kg::NestOp nest, ArrayRef<Value> axes);

  /// A bound at a point, brought within its flattened axes.
  Index clampedBound(Value bound, ArrayRef<Value> axes, const Point &point);
  Value isBelow(Value bound, Value axis, const Point &point) {
    return positionAlong(axis, point) < clampedBound(bound, axis, point);
  }
  /// Where a sweep of `reduce` over flattened `axes` ends, given a bound on the outermost.
  Index limitOf(kg::ReduceOp reduce, ArrayRef<Value> axes, const Point &point);
  /// Where that sweep begins, which is never past its end.
  Index beginningOf(kg::ReduceOp reduce, ArrayRef<Value> axes, const Point &point);
  /// Masks a swept coordinate of a point with the bounds on its inner axes.
  void applyBounds(kg::ReduceOp reduce, Point &point, size_t coordinate);
  /// The reducer for a `kg.reduce` or `kg.merge`.
  Reducer reducerOf(Operation *op);
  /// The state of the one element of `reduce` at a point.
  State elementOf(kg::ReduceOp reduce, const Reducer &reducer, const Point &point);

  /// Folds `count` states, or if there are `lanes` to share the work, those from `lane` on in steps
  /// of `lanes`. `fetch` gives the state at a position, masked by its second argument, and may
  /// narrow that.
  State fold(const Reducer &reducer, Index count, Index lane, int64_t lanes,
             llvm::function_ref<State(Index, Value &)> fetch,
             int64_t mostUnrolled = UsuallyUnrolled);

private:
  static constexpr int64_t UsuallyUnrolled = 16;

  Value compute(Operation *op, const Point &point);
  Index positionAlong(Value axis, const Point &point);
  Value load(kg::LoadOp op, const Point &point);
  Value reduceSerially(kg::ReduceOp op, const Point &point);
  Value mergeSerially(kg::MergeOp op, const Point &point);
  SmallVector<Value> frontier(ValueRange roots, llvm::function_ref<bool(Value)> wanted);

  Kernel &kernel;
  Builder &b;
  FreeAxes &free;
  Ranges ranges;
  llvm::DenseMap<Value, std::function<Value(const Point &)>> provided;
  std::map<std::vector<intptr_t>, Value> computed;
  llvm::DenseSet<Value> forgotten;
  /// The pointer, the base of the offset, and the sector from there.
  llvm::DenseSet<std::tuple<Value, Value, int64_t>> prefetched;
};

/// The operands of ops, which are the roots of what they need.
SmallVector<Value> operandsOf(ArrayRef<Operation *> ops);

} // namespace kgen
