// Which schedule family a nest belongs to.
//
// A short reduction is unrolled inside a thread and counts as elementwise work. The others are
// *major*, and decide the family:
//
//   map          no major reduction; all stores have the same domain
//   GEMM         sums of a[m, k] * b[k, n] that share `a`; stores over exactly (m, n)
//   chain        reductions over the results of GEMMs, which `kgen-form-chains` has marked
//   reduce       major reductions that all keep the same axes; stores over at least those
//                (some may keep further axes, the same for all, that the others then reduce,
//                and some may keep fewer and be repeated: see `ridesAlong`)
//   scan         one `kg.scan` and no major reduction; stores over exactly its points
//   plain        anything else: one thread per stored element, looping over every reduction
#pragma once

#include "kgen/Analysis/Access.h"
#include "kgen/Analysis/Chain.h"

namespace kgen {

enum class Family : uint8_t { Plain, Map, Reduce, Scan, Gemm, Chain };

/// A `kg.reduce` that is too long to unroll, or a `kg.merge` whose partials are contiguous in
/// memory.
bool isMajor(Operation *op);

/// Whether the reduction `op` can be repeated in `host`'s kernel at no cost in memory traffic, like
/// a norm beside a matrix-vector product. It must keep only some of the axes that `host` keeps,
/// reduce the same axes, and read nothing more. `host` may use its result.
bool ridesAlong(Operation *op, Operation *host, FreeAxes &free);

/// For a reduction with a lower bound, about how many terms it has. Ranges that start where a
/// tensor says are taken to share their axis out between them, as the segments of a list do,
/// unless they end at `minimum(end, start + c)`.
std::optional<int64_t> typicalLengthOf(Operation *op, FreeAxes &free);

/// How many times a thread evaluates each op of a slice for one result, as it unrolls the short
/// reductions.
llvm::DenseMap<Operation *, int64_t> unrolledCopiesIn(ArrayRef<Operation *> slice, FreeAxes &free);

/// The multiplication in a sum's term that may be a GEMM's, or null. Scales that stay the same over
/// groups of terms may follow it.
Operation *productOf(kg::ReduceOp sum, FreeAxes &free);

/// One GEMM, or several that have their first operand in common.
struct Gemm {
  /// Whether operands with the free axes `a` and `b` make a GEMM when their product is summed over
  /// `k`.
  static bool fits(ArrayRef<Value> a, ArrayRef<Value> b, ArrayRef<Value> k);
  /// Whether a sum with these kept axes has enough rows for GEMM tiles to pay, even on FMA units.
  static bool hasManyRows(Operation *sum, ArrayRef<Value> m, ArrayRef<Value> n);
  /// Empty unless `op` is a major sum of the product of two operands that each have kept axes of
  /// their own, enough of them for tiles to pay.
  static std::optional<Gemm> match(Operation *op, FreeAxes &free);
  /// The same with any number of rows, and also for a `Pick` of any types.
  static std::optional<Gemm> matchAny(Operation *op, FreeAxes &free);
  /// What a `kg.gemm` says; empty if its sums do not make GEMMs with the same axes and types.
  static std::optional<Gemm> recordedBy(kg::GemmOp op, FreeAxes &free);
  /// Ends the nest with a `kg.gemm`, which later passes read in place of matching again.
  void record(kg::NestOp nest) const;
  /// Adds the sums of `other`, if they have the same axes and types and an operand in common.
  bool absorb(Gemm other);
  void swapOperands();
  /// Whether each batch entry sums a range of its own.
  bool isRanged() const { return !kg::ReduceOp(sums[0]).getBounds().empty(); }
  /// The neighbouring terms that have the same scales, or 0 if there are none.
  int64_t groupSize() const { return groups.empty() ? 0 : countOf(subtract(k, groups)); }
  /// Whether an operand is unpacked from parts of integers.
  bool unpacks() const;

  Value a;
  SmallVector<Value> b;
  SmallVector<kg::ReduceOp> sums;
  Axes batch, m, n, k;
  /// Those of `k` along which the scales of the products vary.
  Axes groups;
};

/// A sum that is no GEMM only because each row picks its own second operand, as in `w[e[m], n, k]`.
struct Pick {
  /// Empty too if the rows are so few that most would pick differently.
  static std::optional<Pick> match(Operation *op, FreeAxes &free);
  /// Empty unless all of `sums` match, and can share a tile.
  static std::optional<Pick> matchAll(ArrayRef<Operation *> sums, FreeAxes &free);

  /// Takes in another with the same key, as `Gemm::absorb` does.
  bool absorb(const Pick &other) { return key == other.key && gemm.absorb(other.gemm); }

  /// What it is for rows with the same key.
  Gemm gemm;
  /// Varies along all of `gemm.m`, though `gemm.a` need not.
  Value key;
};

/// The narrowest type that holds an operand exactly, as far as its last op tells.
Type storageTypeOf(Value factor);

/// A sweep is one pass over `axes`, with the reductions or the stores that it serves. Kept axes are
/// not among `axes`.
struct Sweep {
  Axes axes;
  SmallVector<Operation *> ops;
  /// How many sweeps must finish, one after the other, before this one can start.
  int level = 0;
  /// Its reductions keep the stacked axes too.
  bool isStacked = false;

  bool stores() const { return mlir::isa<kg::StoreOp>(ops.front()); }
  bool merges() const { return mlir::isa<kg::MergeOp>(ops.front()); }
  /// Null along an axis that is swept whole.
  Value boundAlong(Value axis) const;
  Value startAlong(Value axis) const;
};

struct Structure {
  static Structure of(kg::NestOp nest, FreeAxes &free);
  /// The sweeps of a reduce nest by level, with the stores last.
  SmallVector<Sweep> sweeps(FreeAxes &free) const;

  /// Whether it is a GEMM whose epilogue reduces its rows: a deep chain.
  bool reducesRows() const { return family == Family::Gemm && !chain.firsts.empty(); }

  Family family = Family::Plain;
  SmallVector<Operation *> stores, major;
  /// What the major reductions keep; for a map, the domain.
  Axes kept;
  /// The further axes that only some of them keep, and that the others then reduce. Only
  /// `kgen-stack-reductions` makes such nests.
  Axes stacked;
  /// Oriented so that `n` is contiguous in the output where there is a choice.
  Gemm gemm;
  Chain chain;
  kg::ScanOp scan;
};

/// Whether the threads that reduce a row wait for each other before they store. Under the plain
/// schedule they do not: each reduces the whole row by itself.
enum class RowSharing : uint8_t { Shared, Repeated };

/// Whether one kernel may do both, if the tensors of `load` and `store` are the same memory: then
/// each element is read only by the threads that produce it. `stores` are all those of the nest.
bool canOverwrite(kg::LoadOp load, kg::StoreOp store, ArrayRef<Operation *> stores, FreeAxes &free,
                  RowSharing rows);

/// Whether the nest updates a tensor in a way that is safe only with `RowSharing::Shared`.
bool needsSharedRows(kg::NestOp nest, FreeAxes &free);

} // namespace kgen
