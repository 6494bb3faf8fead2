// Verifiers of the tile ops.
#include "kgen/Dialect/Tile.h"

using namespace mlir;

#define GET_OP_CLASSES
#include "kgen/TileOps.cpp.inc"

namespace kgen::tile {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;
using Position = TileLayout::Position<int64_t>;

/// What both kinds of tile have.
struct Shape {
  explicit Shape(Value tile) {
    auto read = [&](auto type) {
      rows = type.getRows(), columns = type.getColumns(), element = type.getElementType(),
      layout = type.getLayout();
    };
    llvm::TypeSwitch<Type>(tile.getType()).Case<SharedType, RegistersType>(read);
  }
  int64_t bytes() const { return element.getIntOrFloatBitWidth() / 8; }

  int64_t rows = 0, columns = 0;
  Type element;
  LayoutAttr layout;
};

/// The extent that the nest's `kg.tile` ops give a tile along a dimension; 0 if there is none.
int64_t extentAlong(Operation *op, kg::Role role) {
  if (auto nest = op->getParentOfType<kg::NestOp>())
    for (auto tile : nest.getOps<kg::TileOp>())
      if (tile.getRole() == role)
        return static_cast<int64_t>(tile.getVector());
  return 0;
}

int64_t rowsOf(Operation *op, Side side) { return extentAlong(op, rolesOf(side)[Rows]); }
int64_t columnsOf(Operation *op, Side side) { return extentAlong(op, rolesOf(side)[Columns]); }

LogicalResult verifyFit(Operation *op, int64_t rows, int64_t columns, Value buffer, int64_t row) {
  Shape shape(buffer);
  if (rows == 0 || columns != shape.columns || row % rows != 0 || row + rows > shape.rows)
    return op->emitOpError() << "cannot put a tile of " << rows << " x " << columns << " at row "
                             << row << " of this buffer";
  return success();
}

template <class Op> LogicalResult verifyTransfer(Op op) {
  if (holdsWords(op.getBuffer()))
    return success();
  return verifyFit(op, rowsOf(op, op.getSide()), columnsOf(op, op.getSide()), op.getBuffer(),
                   op.getRow());
}

/// The load that a copy engine carries out unchanged.
template <class Op> kg::LoadOp plainLoadOf(Op op) {
  auto load = op.getValue().template getDefiningOp<kg::LoadOp>();
  Shape buffer(op.getBuffer());
  return load && buffer.layout && load.getTensor().getType().getElementType() == buffer.element
             ? load
             : kg::LoadOp();
}

/// Records where an instruction's rows, columns or terms lie in a tile, and notices a disagreement.
class Agreement {
public:
  void note(int64_t inInstruction, int64_t inTile) {
    holds &= places.try_emplace(inInstruction, inTile).first->second == inTile;
  }
  bool holds = true;

private:
  DenseMap<int64_t, int64_t> places;
};

/// Whether the instruction, given registers from `first` on of each tile, multiplies elements that
/// belong together. It may take rows, columns and terms in any order, if all three agree on it.
bool agrees(const MatrixInstruction &instruction, std::array<const TileLayout *, 3> tiles,
            std::array<int64_t, 3> first, int64_t warp) {
  std::array<Agreement, 3> along;
  auto &[m, n, k] = along;
  std::array<std::array<Agreement *, 2>, 3> meanings = {{{&m, &k}, {&n, &k}, {&m, &n}}};
  std::array<TileLayout, 3> own = {instruction.operandLayout(0), instruction.operandLayout(1),
                                   instruction.resultLayout()};
  for (size_t i = 0; i < own.size(); ++i)
    for (int64_t lane = 0; lane < own[i].sizeOf(Lane); ++lane)
      for (int64_t reg = 0; reg < own[i].sizeOf(Register); ++reg) {
        Position expected = own[i].positionOf(Lane, lane) + own[i].positionOf(Register, reg);
        Position found = tiles[i]->positionOf(Lane, lane) +
                         tiles[i]->positionOf(Register, first[i] + reg) +
                         tiles[i]->positionOf(Warp, warp);
        for (size_t dimension : {Rows, Columns})
          meanings[i][dimension]->note(expected[dimension], found[dimension]);
      }
  return m.holds && n.holds && k.holds;
}

bool suitsFragments(MmaOp op, const MatrixInstruction &instruction) {
  std::array tiles = {&layoutOf(op.getA()), &layoutOf(op.getB()), &layoutOf(op.getAccumulator())};
  std::optional<InstructionGrid> grid =
      InstructionGrid::of(instruction, *tiles[0], *tiles[1], *tiles[2], Shape(op.getA()).columns);
  if (!grid)
    return false;
  // Positions are sums of digits, so the corners of the grid speak for the rest.
  int64_t lastWarp = tiles[2]->sizeOf(Warp) - 1;
  for (auto [i, j, part, warp] : {std::array<int64_t, 4>{},
                                  {grid->rows - 1, 0, grid->parts - 1, lastWarp / 2},
                                  {0, grid->columns - 1, 0, lastWarp}})
    if (!agrees(instruction, tiles, grid->registersOf(i, j, part), warp))
      return false;
  return true;
}

bool suitsBuffers(MmaOp op, const MatrixInstruction &instruction) {
  Shape result(op.getAccumulator());
  const TileLayout &layout = result.layout.getValue();
  auto expected = [&](int64_t columns, int64_t groups) {
    TileLayout plain = warpgroupLayout(instruction, result.rows, columns, groups);
    return op.getA().getDefiningOp<DecodeOp>() ? withPairedRows(plain) : plain;
  };
  return (op.getStep() || op.getLate()) &&
         layout == expected(result.columns, std::max<int64_t>(layout.sizeOf(Warp) / 4, 1)) &&
         llvm::all_of(std::array{op.getA(), op.getB()}, [&](Value buffer) {
           Shape shape(buffer);
           const TileLayout &own = shape.layout.getValue();
           if (isa<RegistersType>(buffer.getType()))
             return shape.bytes() == 2 && shape.rows == 16 * layout.sizeOf(Warp) &&
                    own == expected(shape.columns, shape.rows / 64);
           return own == boxLayout(shape.rows, shape.columns, shape.bytes(), own.swizzle.count * 16,
                                   contiguousDimensionOf(buffer) == Rows);
         });
}

/// Whether `sums` are for all of a tile's `rows`, or for each warpgroup's 64 from `row` on.
bool isSlabOf(const Shape &sums, int64_t rows, uint64_t row) {
  if (sums.rows == rows)
    return row == 0;
  return sums.layout && sums.rows == 16 * sums.layout.getValue().sizeOf(Warp) &&
         rows % sums.rows == 0 && row % 64 == 0 && std::cmp_less(row / 64, rows / sums.rows);
}

} // namespace

bool holdsWords(Value buffer) { return llvm::any_of(buffer.getUsers(), llvm::IsaPred<DecodeOp>); }

LogicalResult LoopOp::verifyRegions() {
  auto yield = dyn_cast<YieldOp>(getBody()->back());
  TypeRange arguments = ValueRange(getBody()->getArguments()).getTypes();
  if (!yield || arguments.empty() || !arguments.front().isIndex() ||
      !llvm::equal(arguments.drop_front(), getFirst().getTypes()) ||
      !llvm::equal(yield.getOperandTypes(), getFirst().getTypes()) ||
      !llvm::equal(getResultTypes(), getFirst().getTypes()))
    return emitOpError("needs a body that takes the step and the loop's tiles, and yields those");
  return success();
}

LogicalResult StageOp::verify() { return verifyTransfer(*this); }

LogicalResult CopyOp::verify() {
  const TileLayout &layout = getLayout().getValue();
  Shape buffer(getBuffer());
  if (!plainLoadOf(*this) || getPiece() >= getPieces())
    return emitOpError("needs a load of the buffer's type, and one of its pieces");
  if (auto program = (*this)->getParentOfType<ProgramOp>();
      program && program.getRole() == Role::Producer && !plainLoadOf(*this).getPadded())
    return emitOpError("needs a load that cannot read NaN");
  if (!layout.covers(rowsOf(*this, getSide()), buffer.columns) ||
      layout.runAlong(contiguousDimensionOf(getBuffer())) * buffer.bytes() != 16)
    return emitOpError("needs a layout that covers its tile in runs of 16 bytes");
  return verifyTransfer(*this);
}

LogicalResult TmaOp::verify() {
  kg::LoadOp load = plainLoadOf(*this);
  auto ring = getRing().getDefiningOp<RingOp>();
  auto into = getBuffer().getDefiningOp<BufferOp>();
  if (!load || !load.getMap() || !ring || !into || !getStep() != ring.getPerTile())
    return emitOpError("needs a step, and a load of the buffer's type through a tensor map");
  if (!load.getPadded() && !llvm::all_of(load.getSubscripts().getTypes(), llvm::IsaPred<IndexType>))
    return emitOpError("needs a load that cannot read NaN");
  if (into.getStages() != ring.getStages())
    return into.emitOpError("needs as many stages as the ring");
  Shape buffer(getBuffer());
  kg::TensorMapType map = load.getMap().getType();
  for (auto [index, side] : llvm::enumerate(map.getSides()))
    if (side.isWindow() != (map.isIm2col() && index > 0 && index + 1 < map.getSides().size()) ||
        (side.isWindow() && static_cast<size_t>(side.getPlace()) >= load.getSubscripts().size()))
      return emitOpError(
          "needs a window of its load on all the middle sides of its map, or on none");
  bool transposed = contiguousDimensionOf(getBuffer()) == Rows;
  auto [inner, outer] = rolesOf(getSide());
  if (!transposed)
    std::swap(inner, outer);
  int64_t rowBytes = map.lengthAlong(inner) * buffer.bytes(), whole = extentAlong(*this, outer);
  if (holdsWords(getBuffer()))
    whole = transposed ? buffer.columns : buffer.rows;
  kg::ScheduleAttr schedule = (*this)->getParentOfType<kg::GroupOp>().getScheduleAttr();
  int64_t pieces = getSide() == Side::B && schedule ? schedule.getValue()[Field::CL] : 1;
  if (map.getSides().empty() || map.getSides().front().getRole() != inner || rowBytes < 32 ||
      rowBytes > 128 || map.lengthAlong(outer) * pieces != whole ||
      buffer.layout.getValue() !=
          boxLayout(buffer.rows, buffer.columns, buffer.bytes(), rowBytes, transposed))
    return emitOpError("has a tensor map whose boxes do not make up its buffer's layout");
  return verifyTransfer(*this);
}

LogicalResult FetchOp::verify() {
  Shape shape(getResult());
  if (!shape.layout || shape.rows != rowsOf(*this, getSide()) ||
      shape.columns != columnsOf(*this, getSide()))
    return emitOpError("needs a layout, and the extents of the nest's kg.tile ops");
  return success();
}

LogicalResult PutOp::verify() {
  Shape tile(getTile()), buffer(getBuffer());
  if (!getTile().getDefiningOp<FetchOp>() || !buffer.layout || tile.element != buffer.element)
    return emitOpError("needs a fetched tile, and a buffer of its type with a layout");
  return verifyFit(*this, tile.rows, tile.columns, getBuffer(), static_cast<int64_t>(getRow()));
}

LogicalResult ReadOp::verify() {
  Shape tile(getResult()), buffer(getBuffer());
  auto column = static_cast<int64_t>(getColumn());
  if (!tile.layout || !buffer.layout || tile.element != buffer.element ||
      tile.layout.getValue().sizeOf(Register) * tile.bytes() % 4 != 0 || tile.rows != buffer.rows ||
      column % tile.columns != 0 || column + tile.columns > buffer.columns)
    return emitOpError("needs layouts, and must read aligned columns of all the buffer's rows");
  if (!getLdmatrix())
    return success();
  // Four lanes share 16 bytes of a row, a word each.
  TileLayout::Digit quad{Lane, Columns, 4, 4 / std::min<int64_t>(tile.bytes(), 4)};
  const TileLayout &layout = tile.layout.getValue();
  const auto lanes = std::ranges::find(layout.digits, Lane, &TileLayout::Digit::source);
  if (lanes == layout.digits.end() || *lanes != quad || layout.runAlong(Columns) != quad.stride ||
      layout.sizeOf(Register) % (2 * quad.stride) != 0 ||
      (contiguousDimensionOf(getBuffer()) == Rows &&
       (tile.bytes() != 2 || layout.positionOf(Lane, int64_t{31})[Rows] != 7)) ||
      !(kg::targetOf(*this).matrixUnits & (Turing | Mma)))
    return emitOpError("has layouts that ldmatrix cannot give");
  return success();
}

LogicalResult DecodeOp::verify() {
  Shape tile(getResult());
  auto column = static_cast<int64_t>(getColumn());
  if (!tile.layout || !Shape(getBuffer()).layout || tile.rows != rowsOf(*this, Side::A) ||
      tile.bytes() != 2 || tile.layout.getValue().runAlong(Columns) != 2 ||
      column % tile.columns != 0 || column + tile.columns > columnsOf(*this, Side::A))
    return emitOpError("needs layouts, and must give pairs of 16 bits in aligned columns of A");
  return success();
}

LogicalResult MmaOp::verify() {
  Shape a(getA()), b(getB()), result(getAccumulator());
  auto decoded = getA().getDefiningOp<DecodeOp>();
  if ((decoded ? decoded.getColumn() != getColumn() : a.columns != b.columns) ||
      !isSlabOf(result, a.rows, getRow()) || b.rows != result.columns ||
      (a.rows != result.rows && !isa<SharedType>(getA().getType())) ||
      !getAccumulator().getDefiningOp<AccumulatorOp>())
    return emitOpError("needs tiles of M x K and N x K, and a tile.accumulator of M x N");
  if (!getInstruction())
    return success();
  const MatrixInstruction *instruction = MatrixInstruction::named(*getInstruction());
  if (!instruction)
    return emitOpError("names an unknown instruction");
  if (Target target = kg::targetOf(*this); !instruction->runsOn(target))
    return emitOpError() << "uses an instruction that " << target.name << " does not have";
  // Until its tiles have layouts, the instruction is a request to kgen-select-mma.
  if (!result.layout)
    return success();
  if (kg::toDType(a.element) != instruction->operandType(0) ||
      kg::toDType(b.element) != instruction->operandType(1) ||
      result.element != kg::computeType(a.element))
    return emitOpError("has other element types than its instruction");
  bool takesBuffers = instruction->form == MatrixInstruction::Form::Warpgroup;
  if (getPromote() && (takesBuffers || !result.element.isF32()))
    return emitOpError("can promote only the f32 sums of fragments");
  if (!a.layout || !b.layout || !result.layout ||
      (isa<SharedType>(getA().getType()) && !takesBuffers) ||
      isa<SharedType>(getB().getType()) != takesBuffers ||
      !(takesBuffers ? suitsBuffers(*this, *instruction) : suitsFragments(*this, *instruction)))
    return emitOpError("has other layouts than its instruction");
  return success();
}

InstructionGrid MmaOp::getGrid() {
  return InstructionGrid::of(*MatrixInstruction::named(getInstructionAttr().strref()),
                             layoutOf(getA()), layoutOf(getB()), layoutOf(getAccumulator()),
                             Shape(getA()).columns)
      .value_or(InstructionGrid());
}

LogicalResult PromoteOp::verify() {
  Shape partial(getPartial()), total(getTotal());
  if (!partial.layout || !total.layout || !partial.element.isF32() || !total.element.isF32() ||
      partial.columns != total.columns || !isSlabOf(partial, total.rows, getRow()) ||
      partial.layout.getValue().sizeOf(Warp) != total.layout.getValue().sizeOf(Warp))
    return emitOpError("needs f32 sums with layouts, of the totals' columns, warps and rows");
  return success();
}

LogicalResult ConvertOp::verify() {
  Shape from(getAccumulator()), to(getResult());
  auto column = static_cast<int64_t>(getColumn());
  if (!getAccumulator().getDefiningOp<AccumulatorOp>() || !from.element.isF32() ||
      to.bytes() != 2 || !isa<FloatType>(to.element) || from.rows != to.rows ||
      column % to.columns != 0 || column + to.columns > from.columns || !from.layout != !to.layout)
    return emitOpError(
        "must round aligned columns of all the rows of a tile.accumulator to 16 bits");
  auto threadsOf = [](const Shape &shape) {
    return llvm::filter_to_vector(
        shape.layout.getValue().digits,
        [](const TileLayout::Digit &digit) { return digit.source != Register; });
  };
  if (to.layout && threadsOf(from) != threadsOf(to))
    return emitOpError("has layouts that would move elements between threads");
  return success();
}

LogicalResult StoreOp::verify() {
  Shape shape(getAccumulator());
  if (!getAccumulator().getDefiningOp<AccumulatorOp>() || shape.rows != rowsOf(*this, Side::A) ||
      (shape.columns != rowsOf(*this, Side::B) * std::ssize(getSums()) &&
       shape.columns != rowsOf(*this, Side::DK)) ||
      llvm::any_of(getSums(), [&](Value sum) {
        return !sum.getDefiningOp<kg::ReduceOp>() || sum.getType() != shape.element;
      }))
    return emitOpError(
        "needs a tile.accumulator with a tile of the nest's extents for each kg.reduce");
  return success();
}

} // namespace kgen::tile
