// Builds the program of one thread, with index arithmetic that simplifies as it goes.
#pragma once

#include "kgen/Analysis/Axes.h"
#include "kgen/Analysis/Multiples.h"
#include "kgen/Dialect/Simt.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kgen {

class Builder;

/// `base + offset`. Keeping the constant apart is what lets the elements of one vector share their
/// divisions, their mask and their address. Division, remainder and `<` are unsigned.
struct Index {
  operator Value() const; // NOLINT(google-explicit-constructor)
  bool isConstant() const { return !base; }

  Builder *builder = nullptr;
  Value base;
  int64_t offset = 0;
};

Index operator+(Index a, Index b);
Index operator-(Index a, Index b);
Index operator*(Index a, Index b);
Index operator/(Index a, Index b);
Index operator%(Index a, Index b);
Index operator^(Index a, Index b);
Value operator<(Index a, Index b);
Index operator+(Index a, int64_t b);
Index operator*(Index a, int64_t b);
Index operator/(Index a, int64_t b);
Index operator%(Index a, int64_t b);
Value operator<(Index a, int64_t b);
Index minimum(Index a, Index b);
Index divideCeil(Index a, int64_t b);
/// The lowest digit of `number` in base `radix`; `number` keeps the others.
Index takeDigit(Index &number, Index radix);

class Builder : public mlir::ImplicitLocOpBuilder {
public:
  using Values = SmallVector<Value>;

  /// Appends to `body`, before its terminator.
  Builder(mlir::Location loc, mlir::Block &body);

  template <class Op, class... Arguments> Op emit(Arguments &&...arguments) {
    return Op::create(*this, std::forward<Arguments>(arguments)...);
  }
  /// The result of an op that may be folded, or replaced by an equal one that is in scope.
  template <class Op, class... Arguments> Value pure(Arguments &&...arguments) {
    return intern(emit<Op>(std::forward<Arguments>(arguments)...));
  }
  Value intern(Operation *op);
  bool isInScope(Value value) const;

  Value constant(mlir::TypedAttr value);
  /// A constant of an integer or float type.
  Value number(Type type, double value);
  Value boolean(bool value) { return constant(getBoolAttr(value)); }
  Index index(int64_t value) { return {this, {}, value}; }
  Index index(Value value);
  /// Promises that an index is less than `limit`.
  Index bounded(Value value, int64_t limit);
  int64_t multipleOf(Index index);
  /// The largest value that an index can have, if that is known.
  std::optional<int64_t> largestOf(Index index) const;
  /// `op` applied to two bases, noting the largest result if one is given.
  template <class Op>
  Index combine(Value a, Value b, std::optional<int64_t> largest = std::nullopt) {
    Value result = pure<Op>(a, b);
    return largest ? bounded(result, *largest + 1) : index(result);
  }

  Value both(Value a, Value b) { return pure<mlir::arith::AndIOp>(a, b); }
  Value select(Value condition, Value yes, Value no) {
    return pure<mlir::arith::SelectOp>(condition, yes, no);
  }
  Value equal(Index a, Index b) {
    return pure<mlir::arith::CmpIOp>(mlir::arith::CmpIPredicate::eq, Value(a), Value(b));
  }
  Value isZero(Index a) { return equal(a, index(0)); }

  void when(Value condition, llvm::function_ref<void()> body,
            llvm::function_ref<void()> otherwise = nullptr);
  /// `usual`, or what `rare` gives if `condition` holds. Other threads pay only for a branch.
  Values replaceIf(Value condition, ValueRange usual, llvm::function_ref<Values()> rare);
  /// A loop whose body maps carried values to their next values. Returns the last ones.
  Values loop(Index from, Index to, Index step, ValueRange carried,
              llvm::function_ref<Values(Index, ValueRange)> body);
  void loop(Index from, Index to, Index step, llvm::function_ref<void(Index)> body);

  /// Reserves shared memory for the life of the block.
  Value allocateShared(Type element, int64_t count, int64_t alignment = 16);
  /// Notes that memory which another pass has placed reaches up to byte `end`.
  void reachShared(int64_t end) { mostShared = std::max(mostShared, end); }
  /// Starts again from the first byte, for code that runs in other blocks.
  void releaseShared() { shared = 0; }
  int64_t sharedBytes() const { return mostShared; }
  Value advance(Value pointer, Index offset) { return pure<simt::AdvanceOp>(pointer, offset); }
  /// A load of memory that does not change for as long as the result is in scope.
  Value loadInvariant(Value pointer, Index offset, Value live);
  Value load(Value pointer, Index offset, Value live);
  void store(Value value, Value pointer, Index offset, Value live);

private:
  struct SameOp : llvm::DenseMapInfo<Operation *> {
    static unsigned getHashValue(const Operation *op);
    static bool isEqual(const Operation *a, const Operation *b);
  };

  mlir::Block &entry;
  llvm::DenseSet<Operation *, SameOp> seen;
  llvm::DenseMap<mlir::Attribute, Value> constants;
  llvm::DenseMap<Value, int64_t> largest;
  Multiples multiples;
  int64_t shared = 0, mostShared = 0;
};

} // namespace kgen
