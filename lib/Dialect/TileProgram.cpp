// Tile programs as a whole: building them, and what they must agree on with their nest and kernel.
#include "kgen/Dialect/Tile.h"

using namespace mlir;

namespace kgen::tile {
namespace {

using enum TileLayout::Source;

int64_t threadsOf(Operation *op) {
  auto threads = op->getParentOfType<func::FuncOp>()->getAttrOfType<IntegerAttr>(kg::ThreadsKey);
  return threads ? threads.getInt() : 0;
}

SmallVector<RingOp, 1> ringsAround(Operation *op) {
  auto group = op->getParentOfType<kg::GroupOp>();
  return group ? llvm::to_vector<1>(group.getOps<RingOp>()) : SmallVector<RingOp, 1>();
}

/// A layout is either for the lanes and warps of a matrix instruction, or for the threads of a
/// transfer.
LogicalResult verifySpread(Operation *op, LayoutAttr attribute, bool isTransfer,
                           const Target &target) {
  if (!attribute)
    return success();
  const TileLayout &layout = attribute.getValue();
  int64_t lanes = layout.sizeOf(Lane), used = layout.sizeOf(Thread) * lanes * layout.sizeOf(Warp);
  if (used > threadsOf(op) || (isTransfer ? used != layout.sizeOf(Thread)
                                          : lanes != target.lanes || layout.sizeOf(Thread) != 1))
    return op->emitOpError() << "has a layout for other threads than the kernel's " << threadsOf(op)
                             << ", in warps of " << target.lanes;
  return success();
}

/// A transfer's value must be the operand that its side and its row of the buffer stand for. A
/// chain has no `kg.gemm`; its group's verifier checks that.
template <class Op>
LogicalResult verifyOperand(Op op, kg::GemmOp gemm, Value buffer, uint64_t row) {
  if (!gemm || holdsWords(buffer))
    return success();
  ValueRange operands = op.getSide() == Side::A ? gemm->getOperands().take_front() : gemm.getB();
  size_t index = row * operands.size() / cast<SharedType>(buffer.getType()).getRows();
  if (op.getSide() > Side::B || index >= operands.size() || operands[index] != op.getValue())
    return op.emitOpError("moves another value than the kg.gemm has in this place");
  return success();
}

LogicalResult verifyMember(Operation *op, Role role, kg::GemmOp gemm, const Target &target) {
  bool isSignal =
      isa<simt::SimtDialect>(op->getDialect()) && op->getNumOperands() + op->getNumResults() == 0;
  if ((!isa<TileDialect>(op->getDialect()) && !isSignal) ||
      isa<BufferOp, RingOp, KeysOp, ProgramOp>(op) ||
      (gemm && isa<MapOp, RescaleOp, ConvertOp, ClearOp, FinishOp>(op)) ||
      (!gemm && isa<DecodeOp>(op)))
    return op->emitOpError("cannot be in a tile.program");
  bool produces = isa<AcquireOp, TmaOp, ArriveOp>(op) || (isa<CopyOp>(op) && role != Role::All),
       consumes = isa<AwaitOp, ReleaseOp, AwaitTurnOp, PassTurnOp>(op);
  if (!isa<LoopOp, YieldOp>(op) &&
      (produces != (role == Role::Producer) || (consumes && role != Role::Consumer) ||
       (isa<StageOp, FetchOp>(op) && role != Role::All)))
    return op->emitOpError() << "cannot be in a program with the role " << stringifyRole(role);
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    if (operand.getType().isIndex() &&
        (operand.getDefiningOp() || !isa<LoopOp>(operand.getParentBlock()->getParentOp())))
      return op->emitOpError("must take its step from a tile.loop");
    bool accumulates = isa<PinOp, PromoteOp, StoreOp, MapOp, RescaleOp, ConvertOp>(op) ||
                       (isa<MmaOp>(op) && index == 2);
    if (isa<RegistersType>(operand.getType()) &&
        accumulates != (operand.getDefiningOp<AccumulatorOp>() != nullptr))
      return op->emitOpError("mixes up accumulators and other tiles");
    if (isa<SharedType, RingType>(operand.getType()) && !operand.getDefiningOp())
      return op->emitOpError("needs a tile.buffer or a tile.ring, not an argument");
  }
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case<StageOp, TmaOp>(
          [&](auto each) { return verifyOperand(each, gemm, each.getBuffer(), each.getRow()); })
      .Case([&](CopyOp copy) -> LogicalResult {
        if (role == Role::Producer && (!gemm || op->getBlock()->getOps<ArriveOp>().empty() ||
                                       copy.getLayout().getValue().sizeOf(Thread) > 128))
          return op->emitOpError("needs one warpgroup, and a GEMM's step with a tile.arrive");
        return success(succeeded(verifySpread(op, copy.getLayout(), true, target)) &&
                       succeeded(verifyOperand(copy, gemm, copy.getBuffer(), copy.getRow())));
      })
      .Case([&](PutOp put) {
        return verifyOperand(put.getTile().getDefiningOp<FetchOp>(), gemm, put.getBuffer(),
                             put.getRow());
      })
      .Case([&](FetchOp fetch) -> LogicalResult {
        if (fetch->use_empty() || !llvm::all_of(fetch->getUsers(), llvm::IsaPred<PutOp>))
          return op->emitOpError("must be used, and only by tile.put");
        return verifySpread(op, fetch.getType().getLayout(), true, target);
      })
      .Case<ReadOp, DecodeOp, AccumulatorOp>(
          [&](auto each) { return verifySpread(op, each.getType().getLayout(), false, target); })
      .Case([&](StoreOp store) -> LogicalResult {
        if (!gemm && store.getBuffers().empty())
          return success();
        if (gemm && !llvm::equal(store.getSums(), gemm.getSums()))
          return op->emitOpError("needs the sums of the kg.gemm");
        if (role == Role::Consumer
                ? !llvm::equal(store.getBuffers().getTypes(),
                               llvm::map_to_vector(storeMapsOf(op->getParentOfType<kg::NestOp>()),
                                                   stagingTypeOf))
                : !store.getBuffers().empty())
          return op->emitOpError(
              "needs a buffer in the shape of each tensor map's box, and only in a consumer");
        return success();
      })
      .Default(success());
}

bool overlap(BufferOp x, BufferOp y) {
  auto startOf = [](BufferOp op, uint64_t stage) {
    return static_cast<int64_t>(op.getOffset().value_or(0) + stage * op.getPitch());
  };
  for (uint64_t i = 0; i < x.getStages(); ++i)
    for (uint64_t j = 0; j < y.getStages(); ++j)
      if (startOf(x, i) < startOf(y, j) + bytesOf(y.getType()) &&
          startOf(y, j) < startOf(x, i) + bytesOf(x.getType()))
        return true;
  return false;
}

LogicalResult verifyEnd(Operation *op, int64_t end) {
  if (Target target = kg::targetOf(op); end > target.sharedBytesPerBlock)
    return op->emitOpError() << "reaches byte " << end << " of shared memory; " << target.name
                             << " has " << target.sharedBytesPerBlock;
  return success();
}

} // namespace

void startProgram(ImplicitLocOpBuilder &b, Role role) {
  b.setInsertionPointToEnd(&ProgramOp::create(b, role).getRegion().emplaceBlock());
}

LoopOp buildLoop(ImplicitLocOpBuilder &b, Steps steps, int64_t peeled, ValueRange first,
                 function_ref<SmallVector<Value>(Value, ValueRange)> body) {
  auto loop = LoopOp::create(b, first.getTypes(), steps, peeled, first);
  OpBuilder::InsertionGuard guard(b);
  Block *block = b.createBlock(&loop.getRegion());
  Value step = block->addArgument(b.getIndexType(), b.getLoc());
  for (Type type : first.getTypes())
    block->addArgument(type, b.getLoc());
  YieldOp::create(b, body(step, block->getArguments().drop_front()));
  return loop;
}

SmallVector<Value> storeMapsOf(kg::NestOp nest) {
  llvm::SetVector<Value> maps;
  for (auto store : nest.getOps<kg::StoreOp>())
    if (store.getMap())
      maps.insert(store.getMap());
  return {maps.begin(), maps.end()};
}

SharedType stagingTypeOf(Value map) {
  auto type = cast<kg::TensorMapType>(map.getType());
  auto stores = llvm::filter_to_vector(map.getUsers(), llvm::IsaPred<kg::StoreOp>);
  kg::TensorType tensor = cast<kg::StoreOp>(stores[0]).getTensor().getType();
  int64_t rows = type.lengthAlong(kg::Role::M),
          columns = type.lengthAlong(kg::Role::N) * std::ssize(stores),
          bytes = tensor.getElementBytes();
  return SharedType::get(
      map.getContext(), rows, columns, tensor.getElementType(),
      LayoutAttr::get(map.getContext(), boxLayout(rows, columns, bytes, columns * bytes, false)));
}

LogicalResult ProgramOp::verifyRegions() {
  Block &nest = *(*this)->getBlock();
  auto gemms = nest.getOps<kg::GemmOp>();
  bool isChain = gemms.empty() && llvm::hasSingleElement(nest.getOps<KeysOp>());
  if ((!isChain && !llvm::hasSingleElement(gemms)) ||
      llvm::count_if(nest.getOps<kg::TileOp>(), [](kg::TileOp tile) {
        return tile.getRole() >= kg::Role::Batch;
      }) != 4 + isChain)
    return emitOpError("needs a kg.gemm, and a kg.tile for each of batch, m, n and k; or for a "
                       "chain a tile.keys, and d too");
  auto roles =
      llvm::map_to_vector(nest.getOps<ProgramOp>(), [](ProgramOp op) { return op.getRole(); });
  if (roles != (ringsAround(*this).empty() ? decltype(roles){Role::All}
                                           : decltype(roles){Role::Producer, Role::Consumer}))
    return emitOpError(
        "must be its nest's only program, or with a tile.ring a producer and then a consumer");
  if (!isChain && llvm::range_size(getOps<StoreOp>()) != (getRole() == Role::Producer ? 0 : 1))
    return emitOpError("needs one tile.store, or none in a producer");
  for (auto accumulator : getOps<AccumulatorOp>())
    if (llvm::none_of(accumulator->getUsers(), llvm::IsaPred<MmaOp, PromoteOp>))
      return accumulator.emitOpError("has nothing added to it");
  Target target = kg::targetOf(*this);
  kg::GemmOp gemm = isChain ? kg::GemmOp() : *gemms.begin();
  return failure(getRegion()
                     .walk([&](Operation *op) {
                       return WalkResult(verifyMember(op, getRole(), gemm, target));
                     })
                     .wasInterrupted());
}

int64_t BufferOp::getEnd() {
  return static_cast<int64_t>(getOffset().value_or(0) + (getStages() - 1) * getPitch()) +
         bytesOf(getType());
}

LogicalResult BufferOp::verify() {
  SmallVector<RingOp, 1> rings = ringsAround(*this);
  if (!rings.empty() && getPerWarp() && getStages() != 8 * rings[0].getGroups())
    return emitOpError("needs two stages for each warp");
  if (LayoutAttr layout = getType().getLayout()) {
    // cp.async, ldmatrix and vector accesses move 16 bytes at a time.
    const auto &[digits, swizzle] = layout.getValue();
    int64_t bits = getType().getElementType().getIntOrFloatBitWidth();
    if (digits[0].stride != 1 || digits[0].radix * bits % 128 != 0 ||
        (swizzle.count > 1 && swizzle.unit * bits < 128))
      return emitOpError(
          "has a layout that is not contiguous, or whose swizzle breaks up runs of 16 bytes");
  }
  if (!getOffset())
    return success();
  uint64_t offset = getOffset().value_or(0), alignment = rings.empty() ? 16 : 1024;
  if (offset >= 1U << 30 || offset % alignment != 0 || getPitch() % alignment != 0 ||
      static_cast<int64_t>(getPitch()) < bytesOf(getType()))
    return emitOpError() << "needs an offset and a pitch that are multiples of " << alignment
                         << ", and stages that do not overlap";
  if (failed(verifyEnd(*this, getEnd())))
    return failure();
  for (auto other : (*this)->getBlock()->getOps<BufferOp>())
    if (other->isBeforeInBlock(*this) && other.getOffset() &&
        !(getPerWarp() && other.getPerWarp()) && overlap(*this, other))
      return emitOpError("overlaps another buffer");
  if (!rings.empty() && rings[0].getOffset().value_or(getEnd()) < static_cast<uint64_t>(getEnd()))
    return emitOpError("must end before the ring's mbarriers");
  return success();
}

int64_t RingOp::getEnd() {
  return static_cast<int64_t>(getOffset().value_or(0) +
                              16 * (getStages() + llvm::divideCeil(getGroups(), 2)));
}

LogicalResult RingOp::verify() {
  if (static_cast<int64_t>(getGroups() + 1) * 128 != threadsOf(*this) || getGroups() > 4 ||
      (getPingPong() && (getGroups() != 2 || getTurns())))
    return emitOpError("needs all but one of the kernel's warpgroups, and two for ping_pong");
  for (RingOp other : ringsAround(*this))
    if (other != *this && other.getOffset() && getOffset() && other.getOffset() <= getOffset() &&
        getOffset() < static_cast<uint64_t>(other.getEnd()))
      return emitOpError("overlaps another ring");
  if (getOffset().value_or(0) % 16 != 0 || getOffset().value_or(0) >= 1U << 30)
    return emitOpError("needs an offset that is a multiple of 16");
  return verifyEnd(*this, getEnd());
}

} // namespace kgen::tile
