// Picks each GEMM's matrix instruction, and lays its tiles out for that instruction.
#include "Selection.h"
#include "kgen/Schedule/PackedTile.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_SELECTMMA
#include "kgen/Passes.h.inc"

namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;
using Form = MatrixInstruction::Form;

/// Spreads the digits of `dimension` from stride `run` on, to make room for `count` runs side by
/// side.
TileLayout spreadOut(TileLayout layout, TileLayout::Dimension dimension, int64_t run,
                     int64_t count) {
  for (TileLayout::Digit &digit : layout.digits)
    if (digit.dimension == dimension && digit.stride >= run)
      digit.stride *= count;
  return layout;
}

/// Both operands may take the terms in another order. This gives each lane neighbouring ones, which
/// it can read at once.
TileLayout withTermsInOneRun(TileLayout fragment) {
  int64_t stride = 1;
  for (TileLayout::Source source : {Register, Lane})
    for (TileLayout::Digit &digit : fragment.digits)
      if (digit.source == source && digit.dimension == Columns)
        digit.stride = std::exchange(stride, stride * digit.radix);
  return fragment;
}

/// Rotates the pieces of `unit` elements in lines of `width`, so that the same piece of consecutive
/// lines falls in different banks. All the banks hold `banks` elements.
TileLayout::Swizzle swizzleFor(int64_t width, int64_t unit, int64_t banks) {
  int64_t count = std::min(width, banks) / unit;
  return count > 1 ? TileLayout::Swizzle{unit, std::max(width, banks), count}
                   : TileLayout::Swizzle{};
}

class Selector {
public:
  Selector(tile::MmaOp op, Problem &problem, const MatrixInstruction &instruction,
           const Schedule &schedule)
      : op(op), b(op.getLoc(), op), gemm(problem.structure.gemm), stores(problem.structure.stores),
        layout(layoutOf(problem.nest)), instruction(instruction), settings(op), schedule(schedule),
        bytes(bytesOf(instruction.a)), depth(layout[KDim].tile()) {}

  /// wgmma reads the tiles where the producer has put them.
  LogicalResult selectOnBuffers() {
    std::optional<PackedTile> packed = PackedTile::of(gemm, layout);
    WarpgroupGemm shape(instruction, gemm, settings, schedule);
    for (int side : {0, 1}) {
      bool hasWords = packed && side == 0;
      auto load = hasWords ? packed->packed.words : operandsOf(side)[0].getDefiningOp<kg::LoadOp>();
      if (!load || (!load.getMap() && !isGathered(gemm, load, layout[KDim].axes)))
        return op.emitOpError(
            "needs operands that are loads through tensor maps, or gathered rows");
      kg::SideAttr inner = load.getMap() ? load.getMap().getType().getSides().front() : nullptr;
      kg::TensorType tensor = load.getTensor().getType();
      int64_t rowBytes = inner ? inner.getLength() * tensor.getElementBytes() : shape.swizzle;
      int64_t rows = hasWords ? packed->layout[MDim].tile() : heightOf(side),
              columns = hasWords ? packed->layout[KDim].tile() : depth;
      op.getOperand(side).setType(b.getType<tile::SharedType>(
          rows, columns, tensor.getElementType(),
          b.getAttr<tile::LayoutAttr>(boxLayout(rows, columns, tensor.getElementBytes(), rowBytes,
                                                inner && inner.getRole() != kg::Role::K))));
    }
    int64_t groups = heightOf(0) / shape.rowsPerGroup;
    TileLayout sums = warpgroupLayout(instruction, heightOf(0), heightOf(1), groups);
    setAccumulator(packed ? withPairedRows(sums) : sums);
    op.setInstruction(instruction.name);
    if (packed)
      decode(packed->packed.words, shape.tableBytes, std::min<int64_t>(depth / shape.partials, 64),
             groups);
    return success();
  }

  /// Stages the words in place of A. Each slice is decoded while the one before is multiplied.
  void decode(kg::LoadOp words, int64_t tableBytes, int64_t slice, int64_t groups) {
    Value table;
    if (tableBytes > 0) {
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPointAfterValue(op.getB());
      table = tile::BufferOp::create(
          b, b.getType<tile::SharedType>(Decoding::TableRows, tableBytes / Decoding::TableRows / 4,
                                         b.getI32Type(), tile::LayoutAttr()));
    }
    for (auto stage : op->getBlock()->getOps<tile::StageOp>())
      if (stage.getBuffer() == op.getA())
        stage.getValueMutable().assign(words);
    auto type = b.getType<tile::RegistersType>(
        heightOf(0), slice, elementOf(0),
        b.getAttr<tile::LayoutAttr>(
            withPairedRows(warpgroupLayout(instruction, heightOf(0), slice, groups))));
    for (int64_t column = 0; column < depth; column += slice) {
      Value decoded =
          tile::DecodeOp::create(b, type, gemm.a, op.getA(), op.getStep(), table, column);
      auto copy = cast<tile::MmaOp>(b.clone(*op));
      copy.getAMutable().assign(decoded);
      copy.setColumn(column);
    }
    op.erase();
  }

  /// The others multiply fragments, a slice of the K step at a time.
  LogicalResult selectOnFragments() {
    WarpGemm shape(instruction, gemm, settings, schedule);
    if (!shape.refusal.empty())
      return op.emitOpError() << "cannot use this instruction: " << shape.refusal;
    std::array<bool, 2> transposed = {};
    for (int side : {0, 1})
      transposed[side] = shape.isTransposed(comesAlongRows(side));
    if (!instruction.isSwapped() && !transposed[1])
      interleaved = std::clamp(vectorWidth(largestOf(accessesOf(stores)), layout[NDim].axes) / run,
                               int64_t{1}, shape.repeats[1]);
    for (int side : {0, 1})
      setBuffer(side, transposed[side] ? bufferAlongRows(side) : bufferAlongDepth(side));
    setAccumulator(accumulatorLayout(shape));

    int64_t slice = instruction.k * shape.parts;
    for (int64_t column = 0; column < depth; column += slice) {
      auto read = [&](int side) -> Value {
        auto type = b.getType<tile::RegistersType>(
            heightOf(side), slice, elementOf(side),
            b.getAttr<tile::LayoutAttr>(fragmentLayout(side, shape)));
        return tile::ReadOp::create(b, type, op.getOperand(side), column, op.getStep(), 0,
                                    instruction.form == Form::Warp &&
                                        (bytes == 2 || !transposed[side]));
      };
      Value left = read(0), right = read(1);
      bool scales = !gemm.groups.empty();
      tile::MmaOp::create(b, left, right, op.getAccumulator(), scales ? op.getStep() : Value(),
                          b.getStringAttr(instruction.name), false, shape.promotes, false,
                          scales ? column : 0);
    }
    op.erase();
    return success();
  }

private:
  ArrayRef<Value> operandsOf(int side) const {
    return side ? ArrayRef<Value>(gemm.b) : ArrayRef<Value>(gemm.a);
  }
  /// Of one operand's tile, and of the buffer that holds all those of a side.
  int64_t rowsOf(int side) const { return layout[side ? NDim : MDim].tile(); }
  int64_t heightOf(int side) const { return rowsOf(side) * std::ssize(operandsOf(side)); }
  Type elementOf(int side) { return kg::toType(b.getContext(), instruction.operandType(side)); }
  bool comesAlongRows(int side) const {
    return llvm::all_of(operandsOf(side), [&](Value operand) {
      return runsAlong(operand, layout[side ? NDim : MDim].axes);
    });
  }

  void setBuffer(int side, const TileLayout &addresses) {
    op.getOperand(side).setType(b.getType<tile::SharedType>(
        heightOf(side), depth, elementOf(side), b.getAttr<tile::LayoutAttr>(addresses)));
  }
  void setAccumulator(const TileLayout &registers) {
    op.getAccumulator().setType(b.getType<tile::RegistersType>(
        heightOf(0), heightOf(1), gemm.a.getType(), b.getAttr<tile::LayoutAttr>(registers)));
  }

  TileLayout bufferAlongDepth(int side) const {
    TileLayout buffer{.swizzle = swizzleFor(depth, 16 / bytes, 128 / bytes)};
    // The lanes that transpose a tile write to lines that are eight apart, and short lines would
    // leave those in the same banks.
    if (comesAlongRows(side) && bytes > 1 && depth * bytes < 128)
      buffer.swizzle = swizzleFor(128 / bytes, 16 / bytes, 128 / bytes);
    buffer.add(Address, Columns, depth);
    int64_t placed = 1;
    // The rows of one instruction are neighbours in memory, as the swizzle expects.
    if (side == 1 && interleaved > 1) {
      buffer.add(Address, Rows, run)
          .add(Address, Rows, instruction.n / run, run * interleaved)
          .add(Address, Rows, interleaved, run);
      placed = instruction.n * interleaved;
    }
    return buffer.add(Address, Rows, rowsOf(side) / placed, placed)
        .add(Address, Rows, std::ssize(operandsOf(side)), rowsOf(side));
  }

  TileLayout bufferAlongRows(int side) const {
    int64_t rows = rowsOf(side);
    TileLayout buffer;
    // Four lanes of mma.sync read the same eight rows at neighbouring terms.
    if (instruction.form == Form::Warp)
      buffer.swizzle = swizzleFor(rows, 8, 128 / bytes);
    // The lanes that transpose a row write to lines that are four terms apart.
    else if (!comesAlongRows(side) && depth > 4 && rows >= 8)
      buffer.swizzle = {128 / depth, 4 * rows, depth / 4};
    return buffer.add(Address, Rows, rows)
        .add(Address, Columns, depth)
        .add(Address, Rows, std::ssize(operandsOf(side)), rows);
  }

  /// Adds the digits that repeat the instruction along one side of the tile.
  void repeat(TileLayout &registers, TileLayout::Dimension dimension, int side,
              const WarpGemm &shape) const {
    int64_t inner = side ? interleaved : 1, extent = instruction.extentOf(side);
    registers.add(Register, dimension, inner, run)
        .add(Register, dimension, shape.repeats[side] / inner, extent * inner);
    registers.add(Register, dimension, std::ssize(operandsOf(side)), rowsOf(side));
  }

  /// Warps run along N first. `along` is what each side's warps move along in this tile.
  TileLayout withWarps(TileLayout registers, std::array<TileLayout::Dimension, 2> along,
                       const WarpGemm &shape) const {
    for (int side : {1, 0})
      registers.add(Warp, along[side], shape.warps[side],
                    along[side] == Neither ? 1 : rowsOf(side) / shape.warps[side]);
    return registers;
  }

  TileLayout fragmentLayout(int side, const WarpGemm &shape) const {
    TileLayout fragment = instruction.operandLayout(side);
    fragment.add(Register, Columns, shape.parts, instruction.k);
    if (instruction.isAmd())
      fragment = withTermsInOneRun(fragment);
    fragment = spreadOut(fragment, Rows, run, side ? interleaved : 1);
    repeat(fragment, Rows, side, shape);
    return withWarps(fragment, {side ? Neither : Rows, side ? Rows : Neither}, shape);
  }

  TileLayout accumulatorLayout(const WarpGemm &shape) const {
    TileLayout result = spreadOut(instruction.resultLayout(), Columns, run, interleaved);
    repeat(result, Rows, 0, shape);
    repeat(result, Columns, 1, shape);
    return withWarps(result, {Rows, Columns}, shape);
  }

  tile::MmaOp op;
  ImplicitLocOpBuilder b;
  const Gemm &gemm;
  ArrayRef<Operation *> stores;
  Layout layout;
  const MatrixInstruction &instruction;
  Settings settings;
  const Schedule &schedule;
  int64_t bytes, depth;
  /// One instruction gives a lane a `run` of columns. Which rows of B it multiplies is free, so
  /// several take `interleaved` ones, and together give the lane a run as long as a 16-byte store.
  int64_t run = instruction.resultLayout().runAlong(Columns), interleaved = 1;
};

/// Whether `asked` can stand in for the instruction that the schedule implies.
bool canReplace(const MatrixInstruction &asked, const MatrixInstruction &implied) {
  bool widens = asked.a == DType::F32 && !isInteger(implied.a) && asked.form != Form::Warpgroup;
  return asked.form == implied.form && (widens || (asked.a == implied.a && asked.b == implied.b));
}

LogicalResult select(tile::MmaOp op) {
  auto nest = op->getParentOfType<kg::NestOp>();
  FailureOr<Schedule> schedule = scheduleOf(nest->getParentOfType<kg::GroupOp>());
  if (failed(schedule))
    return failure();
  Problem problem(nest);
  if (problem.structure.family == Family::Chain)
    return selectInChain(op, problem, *schedule);
  if (!op.getA().getDefiningOp<tile::BufferOp>() || !op.getB().getDefiningOp<tile::BufferOp>() ||
      op.getA() == op.getB() || !op.getStep())
    return op.emitOpError("needs a step and two buffers, as kgen-build-tiles gives it");
  const MatrixInstruction *instruction =
      instructionFor(problem.structure.gemm, Settings(op), *schedule);
  if (StringAttr name = op.getInstructionAttr()) {
    const MatrixInstruction *asked = MatrixInstruction::named(name.strref());
    if (!canReplace(*asked, *instruction))
      return op.emitOpError(
          "asks for an instruction that suits neither its schedule's kind nor its operands' types");
    instruction = asked;
  }
  Selector selector(op, problem, *instruction, *schedule);
  return instruction->form == Form::Warpgroup ? selector.selectOnBuffers()
                                              : selector.selectOnFragments();
}

struct SelectMma : impl::SelectMmaBase<SelectMma> {
  void runOnOperation() override {
    SmallVector<tile::MmaOp> open;
    getOperation().walk([&](tile::MmaOp op) {
      if (!op.isSelected())
        open.push_back(op);
    });
    if (!llvm::all_of(open, [](tile::MmaOp op) { return succeeded(select(op)); }))
      signalPassFailure();
  }
};

} // namespace
} // namespace kgen
