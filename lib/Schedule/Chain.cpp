// The layouts and limits of the chain family.
#include "kgen/Schedule/Chain.h"

#include <numeric>

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

using Form = MatrixInstruction::Form;
using Link = Chain::Link;

/// What a thread usually needs beside its tiles, and what it cannot do without.
constexpr int64_t OtherRegisters = 30, FewestOtherRegisters = 24;

/// A head is padded with zeros to whole instructions, and to boxes that TMA loads at full speed.
int64_t widthOf(ArrayRef<Value> axes, const MatrixInstruction &instruction) {
  int64_t count = countOf(axes);
  return static_cast<int64_t>(llvm::alignTo(count, std::max(count > 16 ? 32 : 16, instruction.k)));
}

/// An axis that fills tiles by itself is not flattened with others. That keeps a tile's rows
/// neighbours along it, so a mask hides the same keys from most of them.
void peelRows(const Chain &chain, Axes &m, Axes &batch, bool isInvariant) {
  constexpr int64_t Long = 256;
  m = orderFor(chain.firsts[0].a, chain.m);
  const Value *longest =
      llvm::max_element(m, [](Value a, Value b) { return countOf(a) < countOf(b); });
  if (m.empty() || countOf(*longest) < Long || isInvariant)
    return;
  batch.append(subtract(m, *longest));
  m = {*longest};
}

} // namespace

const MatrixInstruction *chainInstructionFor(Kind kind, Type element, const Target &target) {
  if (!isGemm(kind) || kind == Kind::Fma)
    return nullptr;
  DType type = *kg::toDType(element);
  const MatrixInstruction *found =
      MatrixInstruction::find(target, formOf(kind), type, type, false, 16);
  // RDNA3 wants each operand twice, in lanes that have different results.
  auto isRepeated = [](const TileLayout::Digit &digit) {
    return digit.dimension == TileLayout::Neither;
  };
  return found && llvm::none_of(found->operands[0].digits, isRepeated) ? found : nullptr;
}

bool canRunChains(const Target &target, Type element) {
  return llvm::any_of(std::array{Kind::Mma, Kind::Mfma, Kind::Wmma}, [&](Kind kind) {
    return chainInstructionFor(kind, element, target) != nullptr;
  });
}

GemmDim dimOf(const Chain &chain, const Link &link) {
  return sameSet(link.own, chain.n) ? NDim : DDim;
}

Layout chainLayout(Problem &problem, const Schedule &schedule) {
  const Chain &chain = problem.structure.chain;
  Settings settings(problem.nest);
  const MatrixInstruction &instruction =
      *chainInstructionFor(schedule.kind.value_or(Kind::Mma), chain.elementType(), settings.target);
  Axes batch = orderFor(chain.firsts[0].a, subtract(chain.rows, chain.m)), m;
  peelRows(chain, m, batch, settings.batchInvariant);
  auto ordered = [&](Value operand, ArrayRef<Value> axes) {
    return settings.batchInvariant ? Axes(axes) : orderFor(operand, axes);
  };
  Layout layout = {{.role = kg::Role::Batch, .axes = batch},
                   {.role = kg::Role::M, .axes = m, .vector = schedule[Field::BM]},
                   {.role = kg::Role::N},
                   {.role = kg::Role::K,
                    .axes = ordered(chain.firsts[0].b, chain.k),
                    .blocks = schedule[Field::SK],
                    .vector = schedule[Field::BK]},
                   {.role = kg::Role::D}};
  for (const Link &link : llvm::concat<const Link>(chain.firsts, chain.seconds)) {
    Dim &dim = layout[dimOf(chain, link)];
    dim.axes = ordered(link.b, link.own);
    dim.vector = widthOf(link.own, instruction);
  }
  return layout;
}

ChainBlock::ChainBlock(const Chain &chain, const Schedule &s, const Target &target) {
  Kind kind = s.kind.value_or(Kind::Mma);
  const MatrixInstruction &instruction = *chainInstructionFor(kind, chain.elementType(), target);
  for (const Link &link : chain.firsts)
    resident += widthOf(link.own, instruction);
  for (const Link &link : chain.seconds)
    sums += widthOf(link.own, instruction);
  int64_t warps = s[Field::Warps], threads = warps * target.lanes, bm = s[Field::BM],
          bk = s[Field::BK], stepBytes = 2 * bk * (resident + sums);
  int64_t weights = bm * bk * std::ssize(chain.seconds) / 2 / threads;
  accumulators = bm * (sums + bk * std::ssize(chain.firsts)) / threads;
  registers = accumulators + OtherRegisters;
  sharedBytes = 2 * bm * resident + s[Field::Stages] * stepBytes;
  if (kind != Kind::Wgmma) {
    // Fragments on their way take about as much as the weights would.
    registers += weights + (target.hasAsyncCopy ? 0 : stepBytes / 8 / threads);
    room = std::min<int64_t>(target.registersPerMultiprocessor / threads, 256);
    return;
  }
  room = consumerRegisters(std::max<int64_t>(warps / 4, 2), Chore::FindsKeys);
  overlaps = registers + weights <= room;
  registers += overlaps ? weights : 0;
  sharedBytes += warps * 2 * WarpgroupGemm::StagingBytes + WarpgroupGemm::BarrierBytes;
  if (sharedBytes + 2 * bm * resident <= target.sharedBytesPerBlock) {
    residentStages = 2;
    sharedBytes += 2 * bm * resident;
  }
}

Refusal refusalOf(const Chain &chain, const Schedule &s, const Target &target) {
  Kind kind = s.kind.value_or(Kind::Plain);
  const MatrixInstruction *instruction = chainInstructionFor(kind, chain.elementType(), target);
  if (!instruction)
    return formatv("{0} cannot run a chain of GEMMs with {1}", target.name, nameOf(kind));
  bool isWgmma = kind == Kind::Wgmma;
  int64_t warps = s[Field::Warps];
  if (int64_t width = widthOf(chain.n, *instruction); s[Field::BN] != width)
    return formatv("BN must be {0}, since a chain's tile has all its columns", width);
  if (s[Field::Pack] != 1 || s[Field::CL] != 1 || s.lookup(Field::Tile).value_or(16) != 16)
    return "a chain takes only kP1, CL1 and mfma16";
  if (int64_t step = std::max(instruction->k, 16); s[Field::BK] % step != 0 || s[Field::BK] > 256)
    return formatv("BK must be a multiple of {0}, up to 256", step);
  if (isWgmma && (warps % 4 != 0 || warps > 12 || s[Field::BM] != 16 * warps))
    return "a chain on wgmma needs nW4, nW8 or nW12, and 16 rows for each warp";
  if (isWgmma && (s[Field::Stages] < 2 || s[Field::GM] != 1 || (s[Field::PP] && warps == 4)))
    return "a chain on wgmma needs GM1, nS of 2 or more, and for PP1 several warpgroups";
  if (!isWgmma && (!llvm::isPowerOf2_64(s[Field::BM]) || !llvm::isPowerOf2_64(s[Field::BK]) ||
                   !llvm::isPowerOf2_64(warps) || s[Field::BM] < 16 * warps))
    return "BM, BK and nW must be powers of two, with 16 rows or more for each warp";
  if (!isWgmma && s[Field::Stages] != 1)
    return "a chain needs nS1: each GEMM runs while the other's operand loads";
  if (warps * target.lanes > 1024)
    return formatv("a block would have {0} threads; the limit is 1024", warps * target.lanes);
  ChainBlock block(chain, s, target);
  if (int64_t most = block.room - (isWgmma ? FewestOtherRegisters : 0); block.accumulators > most)
    return formatv("a thread would hold {0} accumulators; the limit is {1}", block.accumulators,
                   most);
  return checkShared(block.sharedBytes, target);
}

int64_t rowBytesFor(int64_t width) { return std::gcd<int64_t>(2 * width, 128); }

SmallVector<Box> operandBoxes(const Chain &chain, const Layout &layout) {
  SmallVector<Box> boxes;
  auto add = [&](Value operand, GemmDim rows, GemmDim columns) {
    if (llvm::any_of(boxes,
                     [&](Box &box) { return box.accesses[0].op == operand.getDefiningOp(); }))
      return true;
    std::optional<Box> box =
        boxOf(operand, layout, rows, columns, rowBytesFor(layout[columns].tile()));
    if (box && box->isAddressable())
      boxes.push_back(*box);
    return box && box->isAddressable();
  };
  for (const Link &link : chain.firsts)
    if (!add(link.a, MDim, dimOf(chain, link)) || !add(link.b, KDim, dimOf(chain, link)))
      return {};
  for (const Link &link : chain.seconds)
    if (!add(link.b, KDim, dimOf(chain, link)))
      return {};
  return boxes;
}

} // namespace kgen
