#include "EpilogueStatistics.h"

#include "Statements.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Schedule/Gemm.h"

using namespace mlir;

namespace kgen {
namespace {

using gradient::NestBuilder;
using kg::Reduction;

constexpr StringLiteral Reason = "a GEMM's epilogue starts the reductions of its result";

/// Whether the access walks all of its temporary in the order of `axes`, with no gap.
bool isDense(const Access &access, ArrayRef<Value> axes) {
  auto root = kg::rootOf(access.tensor).getDefiningOp<kg::AllocOp>();
  SmallVector<Run> runs = runsOf(access, axes);
  if (!root || isInout(root) || access.isIrregular() || runs.size() != 1 || !runs[0].stride.is(1))
    return false;
  auto all = kg::SizeAttr::get(root.getContext(), 1);
  for (kg::SizeAttr extent : root.getType().getShape())
    all = all * extent;
  return all == runs[0].extent;
}

/// The one load of which `reduce` takes an elementwise function, or null.
kg::LoadOp onlyLoadOf(kg::ReduceOp reduce) {
  kg::LoadOp found;
  bool isPure = true;
  SmallVector<Operation *> slice = sliceOf(reduce.getOperation(), [&](Value value) {
    auto load = value.getDefiningOp<kg::LoadOp>();
    if (load)
      isPure &= std::exchange(found, load) == nullptr || found == load;
    return load || llvm::is_contained(reduce.getAxes(), value);
  });
  for (Operation *op : llvm::drop_end(slice))
    isPure &=
        !isa<kg::AxisOp, kg::ReduceOp>(op) && llvm::none_of(op->getOperands(), [&](Value operand) {
          return llvm::is_contained(reduce.getAxes(), operand) ||
                 (operand.getDefiningOp<kg::LoadOp>() && operand.getDefiningOp() != found);
        });
  return isPure ? found : nullptr;
}

/// `axes` flattened and divided by `length`.
Value blockAlong(NestBuilder &nest, ArrayRef<Value> axes, int64_t length) {
  Number flat = numberOf(nest, axes.front(), 32);
  for (Value axis : axes.drop_front())
    flat = flat * Number{&nest, nest.lengthOf(axis, 32)} + numberOf(nest, axis, 32);
  return (flat >> llvm::Log2_64(length)).value;
}

} // namespace

std::optional<EpilogueStatistics>
EpilogueStatistics::match(Problem &writer, const Schedule &schedule, Problem &reader) {
  const Structure &next = reader.structure;
  if (writer.structure.family != Family::Gemm || writer.structure.reducesRows() ||
      !canPool(schedule) || next.family != Family::Reduce || !next.stacked.empty())
    return std::nullopt;
  EpilogueStatistics found{&writer, &reader};
  for (Operation *op : next.major) {
    auto reduce = dyn_cast<kg::ReduceOp>(op);
    kg::LoadOp load = reduce ? onlyLoadOf(reduce) : nullptr;
    if (!load || (found.load && found.load != load) || !reduce.getType().isF32() ||
        !reduce.getBounds().empty() || needsResidue(reduce) ||
        !sameSet(reader.free.of(load.getResult()), unite(next.kept, Axes(reduce.getAxes()))))
      return std::nullopt;
    found.load = load;
  }
  auto wide = llvm::filter_to_vector(next.stores, [&](Operation *store) {
    return !sameSet(reader.free.domainOf(store), next.kept);
  });
  if (llvm::any_of(wide, [&](Operation *store) {
        return !sameSet(reader.free.domainOf(store), reader.free.domainOf(wide[0]));
      }))
    return std::nullopt;

  Layout layout = gemmLayout(writer, schedule);
  found.storedRows = unite(layout[BatchDim].axes, layout[MDim].axes);
  found.storedColumns = layout[NDim].axes;
  for (auto store : writer.nest.getOps<kg::StoreOp>())
    if (kg::rootOf(store.getTensor()) == kg::rootOf(found.load.getTensor()))
      found.store = store;
  Access load = *Access::of(found.load.getOperation());
  found.rows = load.memoryOrder();
  if (!found.store || !isDense(load, found.rows) || countOf(found.rows) > INT32_MAX ||
      !isDense(*Access::of(found.store.getOperation()),
               unite(found.storedRows, found.storedColumns)) ||
      multipleOf(layout[MDim].axes) % PooledRows != 0)
    return std::nullopt;

  MLIRContext *context = writer.nest.getContext();
  kg::SizeAttr width = extentOf(context, found.storedColumns);
  while (!found.rows.empty() && extentOf(context, found.columns) != width)
    found.columns.insert(found.columns.begin(), found.rows.pop_back_val());
  auto sweptOf = [&](ArrayRef<Value> axes) {
    size_t count = 0;
    while (count < axes.size() && !llvm::is_contained(next.kept, axes[axes.size() - count - 1]))
      ++count;
    return count;
  };
  found.sweptRows = sweptOf(found.rows);
  found.sweptColumns = sweptOf(found.columns);
  if (multipleOf(ArrayRef(found.rows).take_back(found.sweptRows)) % PooledRows != 0)
    return std::nullopt;
  return found;
}

void EpilogueStatistics::apply() {
  const Structure &next = reader->structure;
  Operation *first = writer->nest->getParentOp(), *last = reader->nest->getParentOp();
  MLIRContext *context = first->getContext();
  Location loc = next.major[0]->getLoc();
  OpBuilder outside(last);
  auto between = kg::GroupOp::create(outside, loc);
  outside.setInsertionPointToEnd(between.getBody());
  NestBuilder merging(kg::NestOp::create(outside, loc)), epilogue(writer->nest);
  epilogue.loc = loc;

  // The blocks are laid out as the matrix is.
  bool pairs = multipleOf(ArrayRef(columns).take_back(sweptColumns)) % PooledColumns == 0;
  int64_t width = pairs ? PooledColumns : 1;
  IRMapping inMerging, inEpilogue;
  for (Value axis : unite(next.kept, rows))
    copyInto(merging, axis, inMerging);
  Axes blocks;
  SmallVector<kg::SizeAttr> matrix;
  for (auto [axes, swept, length] : {std::tuple{ArrayRef(rows), sweptRows, PooledRows},
                                     {ArrayRef(columns), sweptColumns, width}}) {
    size_t start = blocks.size();
    for (Value axis : axes.drop_back(swept))
      blocks.push_back(copyInto(merging, axis, inMerging));
    blocks.push_back(
        merging.axis("block", quotientOf(first, extentOf(context, axes.take_back(swept)), length)));
    matrix.push_back(extentOf(context, ArrayRef(blocks).drop_front(start)));
  }
  Axes swept = subtract(
      blocks, llvm::map_to_vector(next.kept, [&](Value axis) { return inMerging.lookup(axis); }));

  Type real = outside.getF32Type();
  inEpilogue.map(load, epilogue.builder.createOrFold<kg::RoundOp>(
                           loc, store.getValue(), store.getTensor().getType().getElementType()));
  SmallVector<Value> place = {blockAlong(epilogue, storedRows, PooledRows),
                              blockAlong(epilogue, storedColumns, width)};
  DenseMap<std::pair<Value, Reduction>, Value> pooled;
  auto pool = [&](Value value, Reduction kind) {
    Value &result = pooled[{value, kind}];
    if (result)
      return result;
    Value partials = temporaryBefore(first, loc, real, shapeOf(blocks), "partials", Reason);
    outside.setInsertionPoint(first);
    Value flat = kg::ViewOp::create(outside, loc, kg::TensorType::getDense(real, matrix), partials,
                                    outside.getArrayAttr({}));
    epilogue.store(epilogue.make<kg::PoolOp>(kind, copyInto(epilogue, value, inEpilogue),
                                             ValueRange(storedRows), PooledRows,
                                             ValueRange(storedColumns), width),
                   flat, place);
    return result = merging.load(partials, blocks);
  };
  auto merge = [&](Reduction kind, Value value) {
    return merging.make<kg::ReduceOp>(kind, value, ValueRange(swept), ValueRange(), ValueRange());
  };
  for (Operation *op : next.major) {
    auto reduce = cast<kg::ReduceOp>(op);
    Reduction kind = reduce.getKind();
    Value own = pool(reduce.getValue(), kind);
    inMerging.map(reduce, kind != Reduction::Var
                              ? merge(kind, own)
                              : merging.add(merge(Reduction::Mean, own),
                                            merge(kind, pool(reduce.getValue(), Reduction::Mean))));
  }

  // What follows from the reductions with no further axes is computed once, as a norm's scale is.
  Axes kept = intersect(unite(unite(rows, columns), next.kept), next.kept);
  auto copied = [&](ValueRange values) {
    return llvm::map_to_vector(values, [&](Value v) { return copyInto(merging, v, inMerging); });
  };
  llvm::SetVector<Operation *> narrow(next.major.begin(), next.major.end());
  for (size_t i = 0; i < narrow.size(); ++i)
    for (Operation *user : narrow[i]->getUsers())
      if (user->getNumResults() == 1 && user->getResult(0).getType().isF32() &&
          sameSet(reader->free.of(user->getResult(0)), kept))
        narrow.insert(user);
  for (Operation *op : next.stores)
    if (sameSet(reader->free.domainOf(op), kept)) {
      copied(op->getOperands());
      merging.builder.clone(*op, inMerging);
      op->erase();
    }
  SmallVector<Operation *> needed = sliceOf(
      storesOf(reader->nest), [&](Value value) { return narrow.contains(value.getDefiningOp()); });
  for (Value axis : llvm::reverse(kept))
    if (Operation *front = &reader->nest.getBody()->front(); front != axis.getDefiningOp())
      axis.getDefiningOp()->moveBefore(front);
  for (Operation *op : narrow) {
    auto isNeeded = [&](OpOperand &use) { return llvm::is_contained(needed, use.getOwner()); };
    if (llvm::none_of(op->getUses(), isNeeded))
      continue;
    Value result = temporaryBefore(between, loc, real, shapeOf(kept), "statistic", Reason);
    merging.store(copyInto(merging, op->getResult(0), inMerging), result, copied(kept));
    op->getResult(0).replaceUsesWithIf(before(op).load(result, kept), isNeeded);
  }
  eraseDeadOps(merging.nest);
  eraseDeadOps(reader->nest);
  if (storesOf(reader->nest).empty())
    last->erase();
}

} // namespace kgen
