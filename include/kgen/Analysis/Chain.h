// Chains of GEMMs: reductions over the results of GEMMs, which therefore need not be stored.
//
// The words are attention's, but nothing here depends on that:
//
//   scores[m, k] = sum(d: a[m, d] * b[k, d])           one or two *first* GEMMs
//   total[m]     = sum(k: f(scores))                   sums, maxima and minima of rows
//   out[m, n]    = sum(k: T(g(scores)) * v[k, n])      up to two *second* GEMMs
//
// A block owns some rows m, and loops over tiles of the *keys* k. The axes d and n are short enough
// to fit one tile. A sum may use a `kg.weight` of the maximum that the same loop finds.
//
// A chain is *deep* if it has only one GEMM, and that one's d is long. It then runs as an ordinary
// GEMM whose epilogue reduces the rows of each tile, and a second launch joins the tiles.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

inline bool isScores(Operation *op) { return op && op->hasAttr(kg::ScoresKey); }
inline bool isChained(Operation *op) { return op && op->hasAttr(kg::ChainedKey); }

/// Whether the result of an elementwise op is proportional to this operand, rounding apart.
bool passesScale(mlir::OpOperand &use);

struct Chain {
  /// One GEMM. `b` varies along the keys, and not along the rows.
  struct Link {
    Value a, b;
    kg::ReduceOp sum;
    /// What a first GEMM sums over, or the columns of a second one.
    Axes own;
  };

  /// The most columns that the accumulators of the second GEMMs may have together.
  static constexpr int64_t Widest = 256;

  /// The chain that `op` would end, marked or not. If there is none, though `op` reduces the
  /// results of a GEMM, `why` gets the reason.
  static std::optional<Chain> match(Operation *op, FreeAxes &free, Refusal *why = nullptr);
  /// The one chain that the marked reductions among `ops` make.
  static std::optional<Chain> of(ArrayRef<Operation *> ops, FreeAxes &free);
  /// Adds `other`, if it has scores in common and one kernel can run both.
  bool absorb(const Chain &other, FreeAxes &free);

  /// Those over the keys, with the running maximum first.
  SmallVector<kg::ReduceOp> reductions() const;
  /// The reductions, and all that they depend on but the scores, in block order.
  SmallVector<Operation *> sliceAfterScores() const;
  bool includes(ArrayRef<Operation *> ops) const;
  bool canStore(ArrayRef<Value> domain) const;
  /// Whether a sum must be repaired when the running maximum grows.
  bool isWeighted(kg::ReduceOp sum) const;
  /// Null unless there is a `weight`.
  kg::ReduceOp top() const;
  /// Of the keys; null if there is none.
  Value start() const { return startAlong(reductions().front(), k.front()); }
  Value end() const { return endAlong(reductions().front(), k.front()); }
  bool isDeep() const;
  bool isBounded() const { return start() || end(); }
  /// That of every operand.
  Type elementType() const;

  SmallVector<Link, 2> firsts, seconds;
  SmallVector<kg::ReduceOp> ofRows;
  kg::WeightOp weight;
  /// `rows` are the axes that the reductions of rows keep, and `m` those of them that no `b` has.
  /// Each link's own axes are `n` or `d`, which may be empty; those of `seconds[0]` are `n`.
  Axes rows, m, k, n, d;
};

} // namespace kgen
