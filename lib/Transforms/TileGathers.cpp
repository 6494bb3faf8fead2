// Lets TMA and cp.async load a GEMM's gathered operands: an expert's weights, or a token's rows.
#include "Sort.h"
#include "kgen/Analysis/Packed.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

#include <limits>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_TILEGATHERS
#include "kgen/Passes.h.inc"

namespace {

using gradient::NestBuilder;

/// A piece is up to 2^7 neighbouring rows that pick the same operand: one tile's worth.
constexpr int64_t PieceBits = 7;

/// Cuts the rows of a GEMM into pieces, and makes those its batch. Rows along one axis keep their
/// order. Those along several, such as each token's top k, are sorted by their keys first.
class Pieces {
public:
  Pieces(kg::NestOp nest, const Pick &pick)
      : nest(nest), group(nest->getParentOp()), rows(pick.gemm.m), operand(pick.gemm.a),
        key(pick.key), length(extentOf(nest.getContext(), rows)) {}

  void run() {
    if (rows.size() > 1)
      sortRows();
    auto table = [&](StringRef name) {
      Value made = allocate(name, IntegerType::get(nest.getContext(), 32), length);
      made.getDefiningOp()->setAttr(kg::InoutKey, UnitAttr::get(nest.getContext()));
      return made;
    };
    // For each row, where its run starts and the number of its piece, from 1. For each piece, its
    // first row.
    Value starts = table("starts"), numbers = table("numbers"), firsts = table("firsts");
    findStarts(starts);
    numberPieces(starts, numbers, firsts);
    rebuild(numbers, firsts);
    nest.erase();
    if (cast<kg::GroupOp>(group).getNests().empty())
      group->erase();
  }

private:
  NestBuilder addKernel() {
    OpBuilder builder(group);
    builder.setInsertionPointToEnd(kg::GroupOp::create(builder, nest.getLoc()).getBody());
    return NestBuilder(kg::NestOp::create(builder, nest.getLoc()));
  }
  Value allocate(StringRef name, Type element, ArrayRef<kg::SizeAttr> shape) {
    return temporaryBefore(first ? first : group, nest.getLoc(), element, shape, name,
                           "a GEMM finds the runs of rows that pick the same operand");
  }
  IRMapping rowAt(Number place) const {
    IRMapping copies;
    if (sort)
      sort->mapTo(place, rows, copies);
    else
      copies.map(rows[0], place.value);
    return copies;
  }
  Value keyAt(Number place) const {
    IRMapping copies = rowAt(place);
    return copyAt(*place.nest, key, copies);
  }
  static Number scan(kg::Reduction kind, Number term, Value axis) {
    return {term.nest, term.nest->make<kg::ScanOp>(kind, term.value, axis, Value(), int64_t{0},
                                                   false, false, false)};
  }
  /// `value` where `condition` holds, and elsewhere a subscript that is out of range.
  static Value orNowhere(Value condition, Number value) {
    return value.nest->make<arith::SelectOp>(condition, value.value, value.constant(-1).value);
  }

  void sortRows() {
    NestBuilder next = addKernel();
    first = next.nest->getParentOp();
    IRMapping copies;
    Number own = numberOf(next, copyInto(next, key, copies));
    auto make = [&](StringRef name, Type element, ArrayRef<kg::SizeAttr> shape) {
      return allocate(name, element, shape);
    };
    sort.emplace(own.with<arith::MaxSIOp>(own.constant(-1))
                         .with<arith::MinSIOp>(own.constant(Sort::Nowhere - 1)) +
                     1,
                 llvm::map_to_vector(rows, [&](Value row) { return copies.lookup(row); }), make);
    sort->run([&] { return addKernel(); }, make);
  }

  void findStarts(Value starts) {
    NestBuilder next = addKernel();
    Value axis = next.axesOf(starts)[0];
    Number row = numberOf(next, axis, 32);
    Value differs = next.make<arith::CmpIOp>(arith::CmpIPredicate::ne, keyAt(row), keyAt(row + -1));
    next.store(scan(kg::Reduction::Max, row.onlyIf(differs), axis).value, starts, axis);
  }

  void numberPieces(Value starts, Value numbers, Value firsts) {
    NestBuilder next = addKernel();
    Value axis = next.axesOf(starts)[0];
    Number row = numberOf(next, axis, 32), place = row - Number{&next, next.load(starts, axis)};
    Value isFirst = next.equal((place >> PieceBits << PieceBits).value, place.value);
    Number number = scan(kg::Reduction::Sum, row.constant(1).onlyIf(isFirst), axis);
    next.store(number.value, numbers, axis);
    next.store(row.value, firsts, orNowhere(isFirst, number + -1));
  }

  /// Gathered rows past a piece's end become zeros, which take no bandwidth and little power.
  static void skipOtherRows(NestBuilder &next, Value rows, Value member, Value isMember) {
    auto load = rows.getDefiningOp<kg::LoadOp>();
    if (!load)
      return;
    FreeAxes free;
    for (OpOperand &subscript : load.getSubscriptsMutable())
      if (llvm::any_of(loadsBehind(subscript.get()), [&](const Access &list) {
            return llvm::is_contained(free.of(list.subscripts), member);
          })) {
        OpBuilder::InsertionGuard guard(next.builder);
        next.builder.setInsertionPoint(load);
        return subscript.set(orNowhere(isMember, {&next, subscript.get()}));
      }
  }

  void rebuild(Value numbers, Value firsts) {
    NestBuilder next = addKernel();
    next.nest->setAttrs(nest->getAttrDictionary());
    // Each row may be a piece of its own, but the kernel stops at the last piece.
    Value piece = next.axis("piece", length),
          member = next.axis("member", kg::SizeAttr::get(nest.getContext(), 1 << PieceBits));
    Number start{&next, next.load(firsts, piece)}, place = start + numberOf(next, member, 32);
    Number count = (numberOf(next, next.make<kg::ExtentOp>(length), 32) + -1).in(numbers);
    Value isMember =
        next.equal(next.load(numbers, place.value), (numberOf(next, piece, 32) + 1).value);
    IRMapping copies = rowAt(place);
    Value target = orNowhere(isMember, {&next, copies.lookup(rows[0])});
    copies.map(key, keyAt(start));
    if (Settings(group).target.hasTensorCopy)
      skipOtherRows(next, copyAt(next, operand, copies), member, isMember);
    for (auto store : nest.getOps<kg::StoreOp>()) {
      auto subscripts = llvm::map_to_vector(store.getSubscripts(), [&](Value subscript) {
        return subscript == rows[0] ? target : copyAt(next, subscript, copies);
      });
      next.store(
          next.make<kg::NeededOp>(copyAt(next, store.getValue(), copies), piece, count.value),
          store.getTensor(), subscripts);
    }
  }

  kg::NestOp nest;
  /// The nest's group, and the sort's first.
  Operation *group, *first = nullptr;
  Axes rows;
  Value operand, key;
  kg::SizeAttr length;
  std::optional<Sort> sort;
};

/// The pick of a nest that would be a GEMM but for that.
std::optional<Pick> pickOf(kg::NestOp nest) {
  Problem problem(nest);
  const Structure &structure = problem.structure;
  std::optional<Pick> all = Pick::matchAll(structure.major, problem.free);
  // A tile also loads rows of other pieces, which those may be storing.
  auto isPlain = [&](Operation *op) {
    Access store = *Access::of(op);
    return sameSet(problem.free.domainOf(op), structure.kept) && !store.isIrregular() &&
           llvm::none_of(nest.getOps<kg::LoadOp>(), [&](kg::LoadOp load) {
             return kg::rootOf(load.getTensor()) == kg::rootOf(store.tensor);
           });
  };
  return all && llvm::all_of(structure.stores, isPlain) && nest.getOps<kg::NeededOp>().empty()
             ? all
             : std::nullopt;
}

/// TMA and cp.async read 0 out of range. Where an operand or one of its rows is, the sums become
/// NaN afterwards.
void padOperands(kg::NestOp nest) {
  Problem problem(nest);
  const Gemm &gemm = problem.structure.gemm;
  if (problem.structure.family != Family::Gemm || problem.structure.reducesRows() ||
      gemm.isRanged() || countOf(gemm.k) == 0)
    return;
  for (auto [second, sum] : llvm::zip(gemm.b, gemm.sums))
    for (Value operand : {gemm.a, second}) {
      std::optional<Packed> packed = Packed::of(operand);
      auto load = packed ? packed->words : operand.getDefiningOp<kg::LoadOp>();
      if (!load || load.getPadded())
        continue;
      auto computed = llvm::filter_to_vector(llvm::seq(load.getSubscripts().size()), [&](size_t i) {
        return !load.getSubscripts()[i].getType().isIndex();
      });
      auto varies = [&](size_t i) {
        return !subtract(problem.free.of(load.getSubscripts()[i]), gemm.batch).empty();
      };
      if (computed.empty() ||
          (llvm::any_of(computed, varies) && !isGathered(gemm, operand, orderFor(operand, gemm.k))))
        continue;
      if (!load.getType().isF32()) {
        load.setPadded(true);
        continue;
      }
      NestBuilder after = before(sum);
      auto padded = cast<kg::LoadOp>(OpBuilder(load).clone(*load));
      padded.setPadded(true);
      productOf(sum, problem.free)->replaceUsesOfWith(load, padded);
      after.builder.setInsertionPointAfter(sum);
      for (size_t i : computed) {
        Value extent = after.make<kg::ExtentOp>(load.getTensor().getType().getShape()[i]);
        Value isInside = after.make<arith::CmpIOp>(arith::CmpIPredicate::ult,
                                                   after.toInteger(load.getSubscripts()[i], 64),
                                                   after.toInteger(extent, 64));
        Value nan = after.make<arith::ConstantOp>(
            after.builder.getF32FloatAttr(std::numeric_limits<float>::quiet_NaN()));
        Value result = after.make<arith::SelectOp>(isInside, sum->getResult(0), nan);
        sum->getResult(0).replaceAllUsesExcept(result, result.getDefiningOp());
        after.builder.setInsertionPointAfter(sum);
      }
    }
  eraseDeadOps(nest);
}

struct TileGathers : impl::TileGathersBase<TileGathers> {
  void runOnOperation() override {
    Settings settings(getOperation());
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    SmallVector<kg::NestOp> nests;
    getOperation().walk([&](kg::NestOp nest) { nests.push_back(nest); });
    for (kg::NestOp nest : nests)
      if (std::optional<Pick> pick = settings.batchInvariant ? std::nullopt : pickOf(nest))
        Pieces(nest, *pick).run();
    if (settings.target.hasTensorCopy)
      getOperation().walk(padOperands);
  }
};

} // namespace
} // namespace kgen
