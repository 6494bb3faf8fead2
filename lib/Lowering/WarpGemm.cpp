// Distributes products to warps: mma.sync, mfma, or plain multiply-adds.
//
// Both operands pass through shared memory as rows of BK elements, whatever their layout or origin,
// in 16-byte chunks whose order depends on the row. A operand that is contiguous along M or N is
// turned over in registers on the way.
#include "kgen/Lowering/Gemm.h"
#include "kgen/Lowering/Scalars.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

/// One operand's rows of the tile in shared memory.
struct Operand {
  Value value;
  GemmDim dim;
  Value memory;
  int64_t firstRow, rows, rowsPerBuffer;
  /// The block of elements that a thread moves at once.
  int64_t blockRows = 1, blockDepth = 1;
  bool isDirect = false;
};

/// An element on its way to shared memory.
struct Staged {
  Value value, memory;
  Index offset;
  Value live;
};

class WarpLowering {
public:
  WarpLowering(Kernel &kernel, Problem &problem, Index block)
      : kernel(kernel), b(kernel.b), problem(problem), gemm(problem.structure.gemm),
        layout(layoutOf(problem.nest)), shape(gemm, kernel.settings, kernel.schedule),
        instruction(shape.instruction), evaluator(kernel, problem.free),
        tile(locateTile(kernel, layout, block, b.index(0))), depth(layout[KDim].tile()),
        perChunk(16 / bytesOf(instruction.a)), lane(kernel.thread % kernel.lanes) {
    Index warp = kernel.thread / kernel.lanes;
    counts = {layout[MDim].tile() / shape.warpsM / shape.stepM,
              layout[NDim].tile() / shape.warpsN / shape.stepN};
    corner[1] = takeDigit(warp, b.index(shape.warpsN)) * (counts[1] * shape.stepN);
    corner[0] = takeDigit(warp, b.index(shape.warpsM)) * (counts[0] * shape.stepM);
    stores = b.isZero(warp);
  }

  void run() {
    addOperands(gemm.a, MDim);
    addOperands(gemm.b, NDim);
    int64_t perSum =
        counts[0] * counts[1] * instruction.resultsPerLane(static_cast<int>(kernel.lanes));
    accumulators = b.emit<simt::RegistersOp>(
        b.getType<simt::RegistersType>(perSum * std::ssize(gemm.b), gemm.a.getType()));
    // Left to itself, ptxas spills a few registers to make room for one more block.
    kernel.lowered->setAttr(simt::MinBlocksKey, b.getI64IntegerAttr(1));
    kernel.waitForPredecessor();
    shape.buffers > 1 ? runRing() : runSingleBuffer();

    Epilogue epilogue(kernel, problem, layout, tile, accumulators, perSum);
    for (int64_t i = 0; i < counts[0]; ++i) {
      SmallVector<Epilogue::Element> elements;
      for (int64_t j = 0; j < counts[1]; ++j)
        for (int r = 0; r < instruction.resultsPerLane(static_cast<int>(kernel.lanes)); ++r) {
          Index row = placeOf(instruction.resultRow, lane, r),
                column = placeOf(instruction.resultColumn, lane, r);
          if (shape.swapped)
            std::swap(row, column);
          elements.push_back({corner[0] + row + i * shape.stepM,
                              corner[1] + column + j * shape.stepN, positionOf(0, i, j) + r});
        }
      epilogue.store(problem.structure.stores, elements, stores);
    }
  }

private:
  int64_t positionOf(int64_t sum, int64_t i, int64_t j) const {
    return ((sum * counts[0] + i) * counts[1] + j) *
           instruction.resultsPerLane(static_cast<int>(kernel.lanes));
  }

  void addOperands(ArrayRef<Value> values, GemmDim dim) {
    int64_t rows = layout[dim].tile(), total = rows * std::ssize(values);
    Type element =
        kg::toType(b.getContext(), (dim == MDim) != shape.swapped ? instruction.a : instruction.b);
    Value memory = b.allocateShared(element, shape.buffers * total * depth);
    for (auto [index, value] : llvm::enumerate(values)) {
      Operand operand{value, dim,   memory, static_cast<int64_t>(index) * rows,
                      rows,  total, 1,      perChunk};
      SmallVector<Access> loads = accessesOf(sliceOf(value.getDefiningOp()));
      Axes order = loads.empty() ? Axes() : largestOf(loads).memoryOrder();
      if (!order.empty() && llvm::is_contained(layout[dim].axes, order.back())) {
        operand.blockRows = std::min(perChunk, rows);
        operand.blockDepth =
            std::clamp(rows * depth / (kernel.threads * operand.blockRows), perChunk / 4, perChunk);
      } else if (std::optional<Access> load = Access::of(value)) {
        operand.isDirect = kernel.settings.target.hasAsyncCopy && shape.buffers > 1 &&
                           !load->isIrregular() && load->type().getElementType() == element &&
                           vectorWidth(*load, layout[KDim].axes) == perChunk;
      }
      operands.push_back(operand);
    }
  }

  /// Lanes that read at the same time must find their chunks in different banks. Those are eight
  /// rows, or two rows of four chunks if neighbouring lanes share a row.
  Index offsetOf(const Operand &operand, Index buffer, Index row, Index k) {
    int64_t chunks = depth / perChunk, span = std::min<int64_t>(chunks, 8);
    row = row + operand.firstRow;
    bool lanesShareRows = instruction.groups() > 1 && instruction.group.divisor == 1;
    Index shuffle = lanesShareRows && span == 8 ? row % 2 * 4 : row / (8 / span) % span;
    return (buffer * operand.rowsPerBuffer + row) * depth + (k / perChunk ^ shuffle) * perChunk +
           k % perChunk;
  }

  /// On AMD a masked load is a branch, and its registers must be cleared first.
  bool avoidsMasks() const { return kernel.settings.target.backend == Backend::Hip; }

  /// Row `within` of the block that starts at row `first` of the tile.
  Coordinate rowOf(const Operand &operand, Index first, int64_t within, Value own) {
    const Axes &axes = layout[operand.dim].axes;
    Index at = tile.origin[operand.dim] + first + within, extent = kernel.extent(axes);
    if (!avoidsMasks())
      return {axes, at, b.both(own, at < extent)};
    // The sums of rows past the end are never stored, so those may repeat the first rows.
    int64_t rest = within % std::gcd(b.multipleOf(extent), operand.blockRows);
    at = at + -rest;
    return {axes, b.index(b.select(at < extent, at, b.index(0))) + rest, b.boolean(true)};
  }

  /// Starts to bring step `step` of both operands to `buffer`. Returns what `put` has left to
  /// write. A step that `isWhole` does not reach the end of the sum.
  SmallVector<Staged> fetch(Index step, Index buffer, bool isWhole = false) {
    const Dim &along = layout[KDim];
    Index first = tile.origin[KDim] + step * (depth * along.blocks),
          end = kernel.extent(along.axes);
    SmallVector<Staged> staged;
    for (const Operand &operand : operands) {
      int64_t across = depth / operand.blockDepth,
              blocks = across * (operand.rows / operand.blockRows);
      Type element = cast<simt::PointerType>(operand.memory.getType()).getElementType();
      std::optional<Access> load = Access::of(operand.value);
      for (int64_t from = 0; from < blocks; from += kernel.threads) {
        Index number = kernel.thread + from;
        Value own = number < blocks;
        for (int64_t i = 0; i < (operand.isDirect ? 1 : operand.blockRows * operand.blockDepth);
             ++i) {
          Index top = number / across * operand.blockRows, row = top + i / operand.blockDepth;
          Index k = number % across * operand.blockDepth + i % operand.blockDepth;
          Index offset = offsetOf(operand, buffer, row, k);
          Point point = {
              {layout[BatchDim].axes, tile.origin[BatchDim], b.boolean(true)},
              rowOf(operand, top, i / operand.blockDepth, own),
              {along.axes, first + k, isWhole ? b.boolean(true) : first + k < end, true}};
          if (operand.isDirect) {
            Evaluator::Place place = evaluator.locate(load->tensor, load->subscripts, point);
            b.when(own, [&] {
              b.emit<simt::CopyAsyncOp>(b.advance(operand.memory, offset),
                                        b.advance(place.pointer, place.offset), place.live);
            });
            continue;
          }
          Value value = evaluator.at(operand.value, point);
          // Past the end of the sum, a plain load is zero already.
          if (!load || load->isIrregular())
            value = b.select(point.back().live, value, b.number(value.getType(), 0));
          staged.push_back({narrow(b, value, element), operand.memory, offset, own});
        }
      }
    }
    if (usesCopies())
      b.emit<simt::CopyCommitOp>();
    return staged;
  }

  bool usesCopies() const {
    return llvm::any_of(operands, [](const Operand &operand) { return operand.isDirect; });
  }

  void put(ArrayRef<Staged> staged) {
    for (const Staged &element : staged)
      b.store(element.value, element.memory, element.offset, element.live);
  }

  /// Runs `body` on each step, and tells it if the step that is `ahead` of that one is whole.
  void forEachStep(int64_t ahead, function_ref<void(Index, bool)> body) {
    Index whole = b.index(0);
    if (avoidsMasks()) {
      whole = tile.steps - minimum(tile.steps, b.index(ahead + 1));
      b.loop(b.index(0), whole, b.index(1), [&](Index step) { body(step, true); });
    }
    b.loop(whole, tile.steps, b.index(1), [&](Index step) { body(step, false); });
  }

  void runRing() {
    int64_t ahead = shape.buffers - 1;
    for (int64_t step = 0; step < ahead; ++step)
      put(fetch(b.index(step), b.index(step)));
    forEachStep(ahead, [&](Index step, bool isWhole) {
      if (usesCopies())
        b.emit<simt::CopyWaitOp>(ahead - 1);
      b.emit<simt::BarrierOp>();
      SmallVector<Staged> staged = fetch(step + ahead, (step + ahead) % shape.buffers, isWhole);
      multiply(step % shape.buffers);
      put(staged);
    });
    if (usesCopies())
      b.emit<simt::CopyWaitOp>(0);
  }

  void runSingleBuffer() {
    Index only = b.index(0);
    if (shape.prefetches)
      put(fetch(only, only));
    int64_t ahead = shape.prefetches ? 1 : 0;
    forEachStep(ahead, [&](Index step, bool isWhole) {
      // Before the barrier, or the compiler would move the loads down to their use.
      SmallVector<Staged> staged = fetch(step + ahead, only, isWhole);
      if (!shape.prefetches)
        put(staged);
      b.emit<simt::BarrierOp>();
      multiply(only);
      b.emit<simt::BarrierOp>();
      if (shape.prefetches)
        put(staged);
    });
  }

  /// A lane's elements for `Pack` instructions on one stripe of rows: [instruction][element].
  using Fragments = SmallVector<SmallVector<Value>>;

  Fragments readFragments(const Operand &operand, Index buffer, int64_t stripe, Index k) {
    bool first = (operand.dim == MDim) != shape.swapped;
    Digit digit = first ? instruction.rowOfA : instruction.rowOfB;
    int64_t each = instruction.k / instruction.groups(), pack = kernel.schedule[Field::Pack],
            perWord = perChunk / 4;
    Index row = corner[operand.dim == NDim] + placeOf(digit, lane, 0) +
                stripe * (first ? instruction.m : instruction.n);
    k = k + placeOf(instruction.group, lane, 0) * (each * pack);
    // A lane with two rows holds them a word of each in turn.
    Fragments fragments(pack);
    for (int64_t word = 0; word < each * pack; word += perWord)
      for (int64_t r = 0; r < (first ? instruction.rowsPerLane() : 1); ++r)
        for (int64_t e = word; e < word + perWord; ++e)
          fragments[e / each].push_back(
              b.load(operand.memory, offsetOf(operand, buffer, row + r * digit.extent, k + e),
                     b.boolean(true)));
    return fragments;
  }

  void multiply(Index buffer) {
    int64_t stride = instruction.k * kernel.schedule[Field::Pack];
    auto slice = [&](Index k) {
      SmallVector<Fragments> rows, columns;
      for (int64_t i = 0; i < counts[0]; ++i)
        rows.push_back(readFragments(operands[0], buffer, i, k));
      for (const Operand &operand : llvm::drop_begin(operands))
        for (int64_t j = 0; j < counts[1]; ++j)
          columns.push_back(readFragments(operand, buffer, j, k));
      // Consecutive instructions use different accumulators, so none waits for the one before.
      for (int64_t part = 0; part < kernel.schedule[Field::Pack]; ++part)
        for (int64_t i = 0; i < counts[0]; ++i)
          for (int64_t j = 0; j < std::ssize(columns); ++j)
            accumulate(positionOf(j / counts[1], i, j % counts[1]), rows[i][part],
                       columns[j][part]);
    };
    if (instruction.name.empty())
      return b.loop(b.index(0), b.index(depth), b.index(stride), slice);
    for (int64_t k = 0; k < depth; k += stride)
      slice(b.index(k));
  }

  void accumulate(int64_t position, ArrayRef<Value> row, ArrayRef<Value> column) {
    if (instruction.name.empty()) {
      Value sum = b.emit<simt::GetOp>(row[0].getType(), accumulators, position);
      sum = sum.getType().isF32()
                ? Value(b.emit<math::FmaOp>(row[0], column[0], sum))
                : Value(b.emit<arith::AddIOp>(sum, b.emit<arith::MulIOp>(row[0], column[0])));
      b.emit<simt::SetOp>(sum, accumulators, position);
      return;
    }
    auto pack = [&](ArrayRef<Value> elements) {
      return b.pure<simt::PackOp>(VectorType::get(std::ssize(elements), elements[0].getType()),
                                  elements);
    };
    Value first = pack(shape.swapped ? column : row), second = pack(shape.swapped ? row : column);
    b.emit<simt::MmaOp>(accumulators, first, second, position, instruction.name);
  }

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const Gemm &gemm;
  Layout layout;
  WarpGemm shape;
  const MatrixInstruction &instruction;
  Evaluator evaluator;
  GemmTile tile;
  int64_t depth, perChunk;
  Index lane;
  /// Along M and N: the warp's first position in the tile, and its instructions per sum.
  std::array<Index, 2> corner;
  std::array<int64_t, 2> counts{};
  /// False for warps that repeat another's work because the tile is small.
  Value stores;
  SmallVector<Operand> operands;
  Value accumulators;
};

/// Blocks are dealt to the dies in turn. This gives each die runs of neighbouring tiles instead,
/// which share their operands in that die's L2.
Index gatherOnDies(Kernel &kernel, Index block, Index count) {
  constexpr int64_t Run = 16;
  int64_t dies = kernel.settings.target.dies, round = dies * Run;
  if (dies == 1)
    return block;
  Index moved = block / round * round + block % dies * Run + block / dies % Run;
  return kernel.b.index(kernel.b.select(block < count / round * round, moved, block));
}

} // namespace

Section lowerWarpGemm(Kernel &kernel, Problem &problem) {
  Index count = tileCount(kernel, layoutOf(problem.nest));
  return {count, [&kernel, &problem, count](Index block) {
            WarpLowering(kernel, problem, gatherOnDies(kernel, block, count)).run();
          }};
}

} // namespace kgen
