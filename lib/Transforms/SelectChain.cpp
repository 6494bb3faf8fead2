// Lays out the tiles of a chain. Warps divide only the rows, and a second GEMM takes its terms in
// the order in which the lanes hold the first one's results. So the scores stay where they are.
#include "Selection.h"

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;
using Form = MatrixInstruction::Form;

class Selector {
public:
  Selector(tile::MmaOp op, const Layout &layout, const MatrixInstruction &instruction,
           int64_t warps)
      : op(op), b(op.getLoc(), op), layout(layout), instruction(instruction), warps(warps),
        rows(op.getAccumulator().getType().getRows()),
        columns(op.getAccumulator().getType().getColumns()),
        weights(op.getA().getDefiningOp<tile::ConvertOp>()) {}

  void run() {
    for (Value operand : {op.getA(), op.getB()})
      for (Operation *user : operand.getUsers())
        if (auto stage = dyn_cast<tile::StageOp>(user))
          layOutBuffer(stage);
    instruction.form == Form::Warpgroup ? selectOnBuffers() : selectOnFragments();
  }

private:
  tile::RegistersType registers(int64_t height, int64_t width, Type element,
                                const TileLayout &spread) {
    return b.getType<tile::RegistersType>(height, width, element,
                                          b.getAttr<tile::LayoutAttr>(spread));
  }
  Type element() { return cast<tile::SharedType>(op.getB().getType()).getElementType(); }

  /// A buffer is contiguous as the operand is in memory, where the instruction can read it so.
  void layOutBuffer(tile::StageOp stage) {
    tile::SharedType type = stage.getBuffer().getType();
    bool transposed = instruction.form == Form::Warpgroup
                          ? weights != nullptr
                          : instruction.form == Form::Warp &&
                                runsAlong(stage.getValue(),
                                          layout[dimOf(tile::rolesOf(stage.getSide())[Rows])].axes);
    int64_t rowBytes = rowBytesFor(transposed ? type.getRows() : type.getColumns());
    stage.getBuffer().setType(b.getType<tile::SharedType>(
        type.getRows(), type.getColumns(), type.getElementType(),
        b.getAttr<tile::LayoutAttr>(
            boxLayout(type.getRows(), type.getColumns(), 2, rowBytes, transposed))));
  }

  void selectOnBuffers() {
    auto spread = [&](int64_t width, Type type) {
      return registers(rows, width, type, warpgroupLayout(instruction, rows, width, warps / 4));
    };
    op.getAccumulator().setType(spread(columns, b.getF32Type()));
    if (weights)
      weights.getResult().setType(spread(weights.getType().getColumns(), element()));
    op.setInstruction(instruction.name);
  }

  /// Repeats one instruction's part over a warp's rows.
  TileLayout overRows(TileLayout part) const {
    return part.add(Register, Rows, rows / warps / instruction.extentOf(0),
                    instruction.extentOf(0));
  }
  TileLayout withWarps(TileLayout part, TileLayout::Dimension along) const {
    return part.add(Warp, along, warps, along == Rows ? rows / warps : 1);
  }

  void selectOnFragments() {
    // ldmatrix reads 16 terms, which is two of Turing's instructions.
    int64_t slice = std::max(instruction.k, 16), width = instruction.extentOf(1);
    TileLayout result = overRows(instruction.resultLayout());
    op.getAccumulator().setType(
        registers(rows, columns, b.getF32Type(),
                  withWarps(result.add(Register, Columns, columns / width, width), Rows)));

    std::array parts = {instruction.operandLayout(0), instruction.operandLayout(1)};
    for (TileLayout &part : parts)
      part.add(Register, Columns, slice / instruction.k, instruction.k);
    // On NVIDIA's chips that order is the instruction's own. On AMD's both operands have one
    // layout.
    if (weights && instruction.isAmd())
      parts[0] = parts[1] = instruction.resultLayout().add(Register, Columns, slice / width, width);
    auto left = registers(rows, slice, element(), withWarps(overRows(parts[0]), Rows));
    auto right =
        registers(columns, slice, element(),
                  withWarps(parts[1].add(Register, Rows, columns / width, width), Neither));

    int64_t depth = cast<tile::SharedType>(op.getB().getType()).getColumns();
    for (int64_t column = 0; column < depth; column += slice) {
      auto read = [&](tile::RegistersType type, Value buffer) -> Value {
        return tile::ReadOp::create(b, type, buffer, column, op.getStep(), 0,
                                    instruction.form == Form::Warp);
      };
      Value a = weights ? tile::ConvertOp::create(b, left, weights.getAccumulator(), column)
                        : read(left, op.getA());
      tile::MmaOp::create(b, a, read(right, op.getB()), op.getAccumulator(), Value(),
                          b.getStringAttr(instruction.name));
    }
    op.erase();
    if (weights && weights->use_empty())
      weights.erase();
  }

  tile::MmaOp op;
  ImplicitLocOpBuilder b;
  const Layout &layout;
  const MatrixInstruction &instruction;
  int64_t warps, rows, columns;
  /// Null in a first GEMM.
  tile::ConvertOp weights;
};

} // namespace

LogicalResult selectInChain(tile::MmaOp op, Problem &problem, const Schedule &schedule) {
  const MatrixInstruction *instruction = chainInstructionFor(
      schedule.kind.value_or(Kind::Mma), problem.structure.chain.elementType(), kg::targetOf(op));
  if (!op.getB().getDefiningOp<tile::BufferOp>() || !op.getStep() ||
      !isa_and_present<tile::BufferOp, tile::ConvertOp>(op.getA().getDefiningOp()))
    return op.emitOpError("needs a step and its operands as kgen-build-tiles gives them");
  if (op.getInstruction().value_or(instruction->name) != instruction->name)
    return op.emitOpError() << "is in a chain, where its schedule allows only "
                            << instruction->name;
  Selector(op, layoutOf(problem.nest), *instruction, schedule[Field::Warps]).run();
  return success();
}

} // namespace kgen
