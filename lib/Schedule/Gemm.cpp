// The layouts and limits of the GEMM family.
#include "kgen/Schedule/Gemm.h"

#include "kgen/Analysis/Needed.h"

#include <numeric>

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

/// Those of `axes` that move a computed subscript of the load `operand` by a constant step.
Axes shiftedAxesOf(Value operand, ArrayRef<Value> axes) {
  std::optional<Access> load = Access::of(operand);
  return load ? subtract(intersect(axes, load->walkingOrder()), load->axes()) : Axes();
}

/// A TMA box can span a break in `operand`'s strides only if whole steps of the outer axis fit in a
/// tile. Moves the axes outside any other break from `axes` to `batch`.
void peelOuterAxes(Value operand, Axes &axes, Axes &batch) {
  std::optional<Access> load = Access::of(operand);
  // An im2col box runs on over any break.
  if (!shiftedAxesOf(operand, axes).empty())
    return;
  for (size_t i = axes.size(); load && i-- > 1;) {
    ArrayRef<Value> inner = ArrayRef(axes).drop_front(i), wider = ArrayRef(axes).drop_front(i - 1);
    kg::SizeAttr extent = extentOf(operand.getContext(), inner);
    if (runsOf(*load, wider).size() > std::max<size_t>(runsOf(*load, inner).size(), 1) &&
        !(extent.isStatic() && llvm::isPowerOf2_64(extent.getFactor()))) {
      batch.append(axes.begin(), axes.begin() + i);
      axes = Axes(inner);
      return;
    }
  }
}

/// A K step is unrolled, and more FMAs than this would not fit in the instruction cache.
int64_t depthOf(const Schedule &schedule) {
  return schedule.kind == Kind::Fma ? std::min<int64_t>(schedule[Field::BK], 32)
                                    : schedule[Field::BK];
}

/// Each lane takes runs of four rows and columns, if the tile has that much for every warp.
const MatrixInstruction *fmaFor(const Gemm &gemm, const Target &target, const Schedule &s) {
  DType type = *kg::toDType(gemm.a.getType());
  auto find = [&](int columns) {
    return MatrixInstruction::find(target, MatrixInstruction::Form::Scalar, type, type, false,
                                   columns);
  };
  const MatrixInstruction *wide = find(32);
  int64_t count = s[Field::BM] / wide->m * (s[Field::BN] / wide->n);
  return count >= s[Field::Warps] && s[Field::BN] >= wide->n * std::ssize(gemm.b) ? wide : find(8);
}

/// The loads that give an operand its values, without those that only give subscripts.
SmallVector<Access> sourcesOf(Value operand) {
  SmallVector<Access> loads = loadsBehind(operand);
  DenseSet<Operation *> indices;
  for (const Access &load : loads)
    for (Value subscript : load.subscripts)
      for (const Access &index : loadsBehind(subscript))
        indices.insert(index.op);
  llvm::erase_if(loads, [&](const Access &load) { return indices.contains(load.op); });
  return loads;
}

} // namespace

Axes orderFor(Value operand, ArrayRef<Value> axes) {
  if (std::optional<Packed> packed = Packed::of(operand)) {
    Axes within = intersect(axes, packed->within);
    return unite(sortLike(*Access::of(packed->words.getOperation()), subtract(axes, within)),
                 within);
  }
  SmallVector<Access> loads = sourcesOf(operand);
  return loads.empty() ? Axes(axes) : sortLike(largestOf(loads), axes);
}

Refusal checkShared(int64_t bytes, const Target &target) {
  if (bytes <= target.sharedBytesPerBlock)
    return {};
  return formatv("it needs {0} bytes of shared memory; {1} has {2}", bytes, target.name,
                 target.sharedBytesPerBlock);
}

MatrixInstruction::Form formOf(Kind kind) {
  using Form = MatrixInstruction::Form;
  return kind == Kind::Wgmma  ? Form::Warpgroup
         : kind == Kind::Mma  ? Form::Warp
         : kind == Kind::Wmma ? Form::Wmma
                              : Form::Wave;
}

const MatrixInstruction *instructionFor(const Gemm &gemm, const Settings &settings,
                                        const Schedule &schedule) {
  using Form = MatrixInstruction::Form;
  if (schedule.kind == Kind::Fma)
    return fmaFor(gemm, settings.target, schedule);
  Form form = formOf(schedule.kind.value_or(Kind::Mfma));
  DType a = *kg::toDType(storageTypeOf(gemm.a)), b = *kg::toDType(storageTypeOf(gemm.b[0]));
  // tf32 holds both kinds of 16-bit float exactly.
  bool mixed = a != b && bytesOf(a) == 2 && bytesOf(b) == 2 && form != Form::Warpgroup;
  bool tf32 = mixed || (settings.tf32 && a == DType::F32);
  if (mixed)
    a = b = DType::F32;
  return MatrixInstruction::find(settings.target, form, a, b, tf32,
                                 static_cast<int>(schedule[Field::Tile]));
}

bool runsAlong(Value operand, ArrayRef<Value> rows) {
  SmallVector<Access> loads = sourcesOf(operand);
  Axes order = loads.empty() ? Axes() : largestOf(loads).walkingOrder();
  return !order.empty() && llvm::is_contained(rows, order.back());
}

bool isCopyable(Value operand, Type element, ArrayRef<Value> axes) {
  auto op = operand.getDefiningOp<kg::LoadOp>();
  if (!op)
    return false;
  Access load = *Access::of(operand);
  if (load.type().getElementType() != element ||
      vectorWidth(load, axes) * load.type().getElementBytes() != 16)
    return false;
  if (!load.isIrregular())
    return true;
  // A vector that is out of range is filled as a whole, so all of it must be in or out.
  FreeAxes free;
  kg::SizeAttr run = runsOf(load, axes).front().extent;
  Axes inner;
  while (extentOf(op.getContext(), inner) != run)
    inner.push_back(axes[axes.size() - inner.size() - 1]);
  return llvm::all_of(load.subscripts, [&](Value subscript) {
    return subscript.getType().isIndex() ? llvm::count(load.subscripts, subscript) == 1
                                         : intersect(free.of(subscript), inner).empty();
  });
}

bool isGathered(const Gemm &gemm, Value operand, ArrayRef<Value> depth) {
  auto load = operand.getDefiningOp<kg::LoadOp>();
  if (!load || gemm.isRanged())
    return false;
  FreeAxes free;
  bool isListed = false;
  for (Value subscript : load.getSubscripts()) {
    if (subscript.getType().isIndex())
      continue;
    if (!intersect(free.of(subscript), depth).empty())
      return false;
    isListed |=
        !loadsBehind(subscript).empty() && !subtract(free.of(subscript), gemm.batch).empty();
  }
  return isListed && isCopyable(operand, storageTypeOf(operand), depth);
}

bool hasInstruction(DType a, DType b, const Target &target) {
  using enum MatrixInstruction::Form;
  return llvm::any_of(std::array{Warp, Wave, Wmma}, [&](MatrixInstruction::Form form) {
    return MatrixInstruction::find(target, form, a, b, a == DType::F32, 16) != nullptr;
  });
}

bool hasNarrowInstruction(const Gemm &gemm, const Target &target) {
  DType a = *kg::toDType(storageTypeOf(gemm.a)), b = *kg::toDType(storageTypeOf(gemm.b[0]));
  return bytesOf(a) < 4 && hasInstruction(a, b, target);
}

bool isFetchable(const Access &operand, ArrayRef<Value> rows, ArrayRef<Value> depth) {
  kg::TensorType type = operand.type();
  kg::Symbols symbols(operand.op);
  SmallVector<Run> alongDepth = runsOf(operand, depth),
                   alongRows = runsOf(operand, sortLike(operand, rows));
  auto isContiguous = [](ArrayRef<Run> runs) { return runs.size() == 1 && runs[0].stride.is(1); };
  bool direct = isContiguous(alongDepth);
  if (operand.isIrregular() || type.getAlignment() < 16 || type.getRank() > 5 ||
      alongDepth.size() != 1 ||
      (!direct && (type.getElementBytes() != 2 || !isContiguous(alongRows))))
    return false;
  return llvm::all_of(
      llvm::zip(operand.subscripts, type.getStrides(), type.getShape()), [&](auto each) {
        auto [subscript, stride, extent] = each;
        bool isTiled = llvm::is_contained(unite(rows, depth), subscript);
        return extent.is(1) || llvm::is_contained(direct ? depth : rows, subscript) ||
               (symbols.valueOf(stride) >= isTiled &&
                symbols.multipleOf(stride) * type.getElementBytes() % 16 == 0);
      });
}

Layout gemmLayout(Problem &problem, const Schedule &schedule) {
  const Gemm &gemm = problem.structure.gemm;
  Axes batch = gemm.batch, m = orderFor(gemm.a, gemm.m), n = orderFor(gemm.b[0], gemm.n);
  if (schedule.kind == Kind::Wgmma) {
    peelOuterAxes(gemm.a, m, batch);
    peelOuterAxes(gemm.b[0], n, batch);
  }
  // A window's taps go outside its channels, which are what it has side by side in memory.
  Axes k = Settings(problem.nest).batchInvariant ? gemm.k : orderFor(gemm.b[0], gemm.k);
  if (!Settings(problem.nest).batchInvariant && runsAlong(gemm.a, k) &&
      !shiftedAxesOf(gemm.a, m).empty() &&
      shiftedAxesOf(gemm.a, orderFor(gemm.a, k).back()).empty())
    k = unite(shiftedAxesOf(gemm.a, k), k);
  k = unite(intersect(k, gemm.groups), k);
  return {
      {.role = kg::Role::Batch, .axes = batch},
      {.role = kg::Role::M, .axes = m, .vector = schedule[Field::BM]},
      {.role = kg::Role::N, .axes = n, .vector = schedule[Field::BN] / std::ssize(gemm.b)},
      {.role = kg::Role::K, .axes = k, .blocks = schedule[Field::SK], .vector = depthOf(schedule)}};
}

int64_t tileCountOf(const Layout &layout, const Schedule &schedule) {
  return layout[BatchDim].blockCount() * layout[NDim].blockCount() * layout[KDim].blockCount() *
         static_cast<int64_t>(llvm::alignTo(layout[MDim].blockCount(), schedule[Field::CL]));
}

Value batchBoundOf(Problem &problem) {
  std::optional<Need> need = markedNeedOf(problem.structure.stores);
  return need && problem.structure.family == Family::Gemm &&
                 problem.structure.gemm.batch == Axes{need->axis} &&
                 problem.free.of(need->bound).empty() &&
                 llvm::hasSingleElement(problem.nest->getBlock()->getOps<kg::NestOp>())
             ? need->bound
             : Value();
}

int64_t partialsPerRow(const Gemm &gemm, const Settings &settings, const Schedule &schedule) {
  int64_t tiles = llvm::divideCeilSigned(countOf(gemm.n), schedule[Field::BN]);
  if (schedule.kind == Kind::Wgmma)
    return tiles;
  return tiles *
         WarpGemm(*instructionFor(gemm, settings, schedule), gemm, settings, schedule).warps[1];
}

WarpGemm::WarpGemm(const MatrixInstruction &instruction, const Gemm &gemm, const Settings &settings,
                   const Schedule &s)
    : instruction(instruction), depth(depthOf(s)),
      promotes(!gemm.groups.empty() || (instruction.takesFp8() && settings.target.hasShortFp8Sums &&
                                        !settings.fastAccumulate)) {
  const Target &target = settings.target;
  int64_t sums = std::ssize(gemm.b);
  // ldmatrix reads 32 bytes of K, which is two of Turing's instructions.
  if (instruction.form == MatrixInstruction::Form::Warp)
    parts = 32 / bytesOf(instruction.a) / instruction.k;
  else if (instruction.isAmd())
    parts = s[Field::Pack];
  // With cp.async, every stage is a buffer. Without, one stage is the registers.
  int64_t stages = s[Field::Stages] == 0 ? 2 : s[Field::Stages];
  buffers = target.hasAsyncCopy ? stages : std::max<int64_t>(stages - 1, 1);
  prefetches = stages > 1;
  int64_t bm = s[Field::BM], bn = s[Field::BN] / sums, bytes = bytesOf(instruction.a),
          count = s[Field::Warps];
  int64_t stepM = instruction.extentOf(0), stepN = instruction.extentOf(1);
  sharedBytes = buffers * (bm + s[Field::BN]) * depth * bytes;

  // Each doubling goes to the longer side, which keeps fragment loads fewest.
  auto &[warpsM, warpsN] = warps;
  while (warpsM * warpsN * 2 <= count) {
    bool canM = bm / warpsM >= 2 * stepM, canN = bn / warpsN >= 2 * stepN;
    if (!canM && !canN)
      break;
    (canM && (!canN || bm / warpsM >= s[Field::BN] / warpsN) ? warpsM : warpsN) *= 2;
  }
  repeats = {bm / warpsM / stepM, bn / warpsN / stepN};
  accumulators = bm * s[Field::BN] / (warpsM * warpsN * target.lanes);
  int64_t registers = std::min<int64_t>(target.registersPerMultiprocessor / (count * target.lanes),
                                        8 * target.lanes);

  if (!llvm::isPowerOf2_64(bm) || !llvm::isPowerOf2_64(bn) || bn * sums != s[Field::BN] ||
      !llvm::isPowerOf2_64(s[Field::BK]) || !llvm::isPowerOf2_64(count) ||
      !llvm::isPowerOf2_64(s[Field::Pack]))
    refusal = formatv("BM, BN{0}, BK, nW and kP must be powers of two",
                      sums > 1 ? formatv(" / {0}", sums).str() : "");
  else if (bm < stepM || bn < stepN)
    refusal = formatv("the tile must be at least {0} x {1}", stepM, stepN * sums);
  else if (int64_t least = std::max(instruction.k * parts, 16 / bytes); depth < least)
    refusal = formatv("BK must be at least {0}", least);
  else if (gemm.groupSize() % (instruction.k * parts) != 0)
    refusal = formatv("kP is {0}, which would mix groups of {1} terms", parts, gemm.groupSize());
  else if (parts > 1 &&
           instruction.operandLayout(1).sizeOf(TileLayout::Register) * parts * bytes > 16)
    refusal = formatv("kP is {0}, but a lane reads at most 16 bytes at once", parts);
  else if (count * target.lanes > 1024)
    refusal = formatv("a block would have {0} threads; the limit is 1024", count * target.lanes);
  else if (accumulators > registers)
    refusal = formatv("a thread would hold {0} accumulators; it has {1} registers", accumulators,
                      registers);
  else
    refusal = checkShared(sharedBytes, target);
}

bool WarpGemm::isTransposed(bool inGlobalMemory) const {
  using Form = MatrixInstruction::Form;
  return instruction.form == Form::Scalar ||
         (inGlobalMemory && instruction.form == Form::Warp && bytesOf(instruction.a) > 1);
}

WarpgroupGemm::Needs::Needs(const Gemm &gemm) : packed(Packed::of(gemm.a)) {
  std::optional<Decoding> decoding = packed ? Decoding::of(*packed) : std::nullopt;
  looksUp = decoding && decoding->lookedUp;
  if (!packed)
    return;
  stagesStores = false;
  for (auto store : gemm.sums[0]->getBlock()->getOps<kg::StoreOp>())
    for (Value axis : gemm.n)
      for (const Run &run : runsOf(*Access::of(store.getOperation()), axis))
        stagesStores |= run.stride.is(1) || run.stride.is(2);
}

WarpgroupGemm::WarpgroupGemm(const MatrixInstruction &instruction, const Gemm &gemm,
                             const Needs &needs, const Settings &settings, const Schedule &s) {
  int64_t bytes = bytesOf(instruction.a), depth = s[Field::BK] * bytes;
  groups = std::max<int64_t>(s[Field::Warps] / 4, 1);
  rowsPerGroup = s[Field::PP] ? s[Field::BM] : s[Field::BM] / groups;
  swizzle = std::min<int64_t>(depth, 128);
  promotes = !gemm.groups.empty() || (instruction.takesFp8() && !settings.fastAccumulate);
  firstBytes = s[Field::BM] * depth;
  stageBytes = static_cast<int64_t>(llvm::alignTo(firstBytes + s[Field::BN] * depth, 1024));
  if (std::optional<Packed> packed = needs.packed) {
    decodes = true;
    tableBytes = needs.looksUp ? Decoding::TableRows * Decoding::TableRowBytes : 0;
    partials = s[Field::BK] / std::gcd(s[Field::BK], gemm.groupSize());
    firstBytes = s[Field::BM] * s[Field::BK] *
                 packed->words.getTensor().getType().getElementBytes() / countOf(packed->within);
    stageBytes = static_cast<int64_t>(llvm::alignTo(firstBytes, 1024) +
                                      llvm::alignTo(s[Field::BN] * depth, 1024));
  }
  int64_t totals = rowsPerGroup * s[Field::BN] / 128;
  room = consumerRegisters(std::max<int64_t>(groups, 2), Chore::None) * 4 / 5;
  if (promotes && !decodes && 2 * totals > room)
    slabs = std::max<int64_t>(rowsPerGroup / 64, 1);
  accumulators =
      totals + (promotes ? totals / slabs * partials : 0) + (decodes ? s[Field::BK] / 4 : 0);
  fixedBytes = (needs.stagesStores ? groups * 4 * 2 * StagingBytes : 0) + tableBytes + BarrierBytes;

  if (s[Field::Warps] != 4 * groups || groups > 4)
    refusal = formatv("nW must be 4, 8, 12 or 16 for wgmma, not {0}", s[Field::Warps]);
  else if (s[Field::PP] && groups != 2)
    refusal = "PP1 needs nW8: two warpgroups take turns";
  else if (rowsPerGroup % 64 != 0 || s[Field::BM] % 64 != 0 || s[Field::BM] > 256)
    refusal = formatv("BM must be a multiple of {0}, up to 256", s[Field::PP] ? 64 : 64 * groups);
  else if (s[Field::BN] % (isInteger(instruction.a) ? 16 : 8) != 0 || s[Field::BN] > 256)
    refusal = formatv("BN must be a multiple of {0}, up to 256", isInteger(instruction.a) ? 16 : 8);
  else if (depth < 32 || !llvm::isPowerOf2_64(depth))
    refusal = formatv("BK must be a power of two, at least {0}", 32 / bytes);
  else if (s[Field::CL] > settings.target.clusterLimit && s[Field::CL] == 2)
    refusal = "CL must be 1, since this device has no room for a cluster";
  else if (s[Field::CL] > 2)
    refusal = formatv("CL must be 1 or 2 for wgmma, not {0}", s[Field::CL]);
  else if (decodes && (rowsPerGroup != 64 || s[Field::BK] < 32))
    refusal = "a packed operand needs 64 rows for each warpgroup, and BK32 or more";
  else if (!decodes && gemm.groupSize() % s[Field::BK] != 0)
    refusal = formatv("BK must divide the {0} terms that share a scale", gemm.groupSize());
  else if (accumulators > room)
    refusal = formatv("a thread would hold {0} accumulators; the limit is {1}", accumulators, room);
  else if (s[Field::Stages] < 2)
    refusal = "nS must be at least 2 for wgmma";
  else
    refusal = checkShared(s[Field::Stages] * stageBytes + fixedBytes, settings.target);
}

} // namespace kgen
