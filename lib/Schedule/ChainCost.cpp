// Searches the schedules of a chain. Costs are in cycles.
#include "kgen/Schedule/Chain.h"

#include <cmath>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

/// The instructions that one multiprocessor issues in a cycle.
constexpr double IssueRate = 128;
/// Splitting fills a GPU that has few tiles. It is not worth much workspace.
constexpr int64_t MostPartialBytes = 16 << 20;

double real(int64_t value) { return static_cast<double>(value); }

class ChainSearch {
public:
  ChainSearch(Problem &problem, const Settings &settings, const Schedule &given, Contest &contest)
      : problem(problem), chain(problem.structure.chain), settings(settings),
        target(settings.target), c(settings.costs), given(given), contest(contest) {
    auto varies = [&](Value value, ArrayRef<Value> axes) {
      return value && !intersect(problem.free.of(value), axes).empty();
    };
    isMasked = varies(chain.start(), chain.m) || varies(chain.end(), chain.m);
    for (Operation *op : chain.sliceAfterScores()) {
      if (!varies(op->getResult(0), chain.k) || !varies(op->getResult(0), chain.m))
        continue;
      isMasked |= isa<arith::CmpIOp>(op);
      if (!isa<kg::AxisOp, arith::CmpIOp, arith::IndexCastOp, arith::SelectOp>(op))
        instructions += instructionsFor(op);
    }
    for (const Access &load : loadsBehind(chain.firsts[0].b))
      if (load.isIrregular())
        isGathered = true;
  }

  void run() {
    for (Kind kind : {Kind::Wgmma, Kind::Mma, Kind::Mfma, Kind::Wmma})
      if (given.kind ? given.kind == kind
                     : chainInstructionFor(kind, chain.elementType(), target) &&
                           llvm::all_of(given.fields(), [&](Field f) { return hasField(kind, f); }))
        search(kind);
  }

private:
  SmallVector<int64_t> splitChoices() const {
    if (settings.batchInvariant)
      return {1};
    // Few choices for dynamic sizes, so that they lead to few kernels.
    bool isStatic = extentOf(problem.nest.getContext(), unite(chain.rows, chain.k)).isStatic();
    return given.choices(Field::SK, isStatic ? SmallVector<int64_t>{1, 2, 4, 8, 16, 32, 64}
                                             : SmallVector<int64_t>{1, 4, 16, 64});
  }

  void search(Kind kind) {
    Schedule s = given;
    s.kind = kind;
    bool isWgmma = kind == Kind::Wgmma;
    if (!chainInstructionFor(kind, chain.elementType(), target))
      return contest.refuse(refusalOf(chain, s, target));
    if (settings.batchInvariant && (isWgmma || given[Field::SK] > 1))
      return contest.refuse("a batch_invariant chain takes neither wgmma nor SK");
    for (auto [field, value] : {std::pair{Field::BN, chainLayout(problem, s)[NDim].tile()},
                                {Field::GM, isWgmma ? 1 : 8},
                                {Field::Stages, isWgmma ? 2 : 1},
                                {Field::Pack, 1},
                                {Field::CL, 1},
                                {Field::EU, 0},
                                {Field::Tile, 16}})
      if (hasField(kind, field))
        s.set(field, given.lookup(field).value_or(value));
    // The keys in a step decide the order of the sums.
    SmallVector<int64_t> depths = {128, 64, 32};
    if (settings.batchInvariant)
      depths = {32};
    // With few rows, memory sets the pace. One depth then serves all lengths, in fewer kernels.
    kg::SizeAttr height = extentOf(problem.nest.getContext(), chain.m);
    bool takesFirst = !settings.batchInvariant && height.isStatic() && height.getFactor() <= 16 &&
                      !extentOf(problem.nest.getContext(), chain.k).isStatic();
    if (takesFirst)
      depths = {64, 32};
    for (int64_t rows : given.choices(Field::BM, {192, 128, 64, 32, 16}))
      for (int64_t warps :
           given.choices(Field::Warps, {rows / 16, std::max<int64_t>(rows / 32, 1)}))
        for (int64_t depth : given.choices(Field::BK, depths)) {
          s.set(Field::BM, rows), s.set(Field::Warps, warps), s.set(Field::BK, depth);
          if (isWgmma)
            s.set(Field::PP, given.lookup(Field::PP).value_or(
                                 warps > 4 && ChainBlock(chain, s, target).overlaps));
          if (consider(s) && takesFirst)
            break;
        }
  }

  /// Whether the schedule is possible.
  bool consider(Schedule s) {
    Refusal refusal = refusalOf(chain, s, target);
    Layout layout = refusal.empty() ? chainLayout(problem, s) : Layout();
    if (refusal.empty() && s.kind == Kind::Wgmma && operandBoxes(chain, layout).empty())
      refusal = "wgmma needs operands that TMA can load: not computed or gathered, "
                "contiguous along the head, and aligned to 16 bytes";
    if (!refusal.empty()) {
      contest.refuse(refusal);
      return false;
    }
    for (int64_t splits : splitChoices()) {
      if (splits > 1 && !given.lookup(Field::SK) &&
          4 * countOf(chain.rows) * splits * (countOf(chain.n) + countOf(chain.d)) >
              MostPartialBytes)
        break;
      s.set(Field::SK, splits);
      hasWgmma |= s.kind == Kind::Wgmma && countOf(chain.m) >= 64;
      contest.offer(s, costOf(s, layout) *
                           (hasWgmma && s.kind != Kind::Wgmma ? c.chainTotalFragments : 1));
    }
    return true;
  }

  double costOf(const Schedule &s, const Layout &layout) const {
    ChainBlock block(chain, s, target);
    bool isWgmma = s.kind == Kind::Wgmma;
    double resident = real(block.resident), sums = real(block.sums);
    double bm = real(s[Field::BM]), bk = real(s[Field::BK]), warps = real(s[Field::Warps]),
           threads = warps * target.lanes, stepBytes = 2 * bk * (resident + sums);
    int64_t splits = s[Field::SK], entries = layout[BatchDim].blockCount();
    int64_t tiles = entries * layout[MDim].blockCount() * splits;
    double steps = real(divideCeilSigned(countOf(chain.k), s[Field::BK]));
    // Half of the keys are taken to be hidden, but for those of the steps that the edge crosses.
    if (isMasked) {
      int64_t rows = layout[MDim].blockCount(), visited = 0;
      for (int64_t row = 1, stride = std::max<int64_t>(rows / 64, 1); row <= rows; row += stride)
        visited += stride * divideCeilSigned(countOf(chain.k) -
                                                 std::clamp<int64_t>(countOf(layout[MDim].axes) -
                                                                         row * s[Field::BM],
                                                                     0, countOf(chain.k)),
                                             s[Field::BK]);
      steps = std::min(steps, real(visited) / real(std::max<int64_t>(rows, 1)));
    }
    steps = std::max(splits > 1 ? std::ceil(steps / real(splits)) : steps, 1.0);
    double perUnit = real(divideCeilSigned(tiles, target.multiprocessors));
    double blocks =
        isWgmma
            ? 1
            : std::clamp(std::floor(std::min(
                             {target.registersPerMultiprocessor / (real(block.registers) * threads),
                              target.sharedBytesPerBlock / real(block.sharedBytes), perUnit})),
                         1.0, 8.0);

    // Each of the four schedulers has a matrix unit of its own, which only its warps use.
    double used = std::min(warps * blocks, 4.0) / 4;
    double multiply = bm * bk * (resident + sums) /
                      (isWgmma ? c.chainRateWgmma : c.chainRateFragments * target.matrixSpeed) /
                      used;
    double shared = (isWgmma ? warps / 4 * (stepBytes + 128 * resident)
                             : warps * stepBytes + 2 * bm * resident) /
                    c.chainRateShared;
    double matrix = std::max(multiply, shared);
    double perLoad = c.chainIssueLoad + c.chainIssueGather * isGathered;
    double scalar =
        (bm * bk * instructions * c.chainIssueScore + (isWgmma ? 0 : stepBytes / 16 * perLoad)) /
        (IssueRate * std::min(warps * blocks * c.chainIssueWarpShare / 4, 1.0));
    // One scheduler's warps hide each other's scalar work and latency.
    double partners = std::max(warps * blocks / 4, 1.0);
    double exposed = partners == 1                ? 1
                     : isWgmma && !block.overlaps ? c.chainStepInOrderShare
                                                  : c.chainStepExposedShare;
    double step = std::max({matrix, scalar, stepBytes / c.chainRatePort}) +
                  std::min(matrix, scalar) * exposed +
                  (isWgmma ? c.chainStepWgmma : c.chainStepFragments / blocks) +
                  (isWgmma || layout[MDim].blockCount() > 1 ? 0 : c.chainStepStreaming / blocks);
    double time = perUnit * (steps * step + (isWgmma ? c.chainTileWgmma * partners
                                                     : c.chainTileFragments / blocks));
    double bandwidth = target.bytesPerCycle * target.multiprocessors * c.chainRateMemory;
    double memory = real(entries * countOf(chain.k)) * stepBytes / bk / bandwidth;
    double merge = splits == 1 ? 0
                               : c.chainMergeLaunch + c.chainMergeSplit * real(splits) +
                                     8 * real(countOf(chain.rows) * splits) * sums / bandwidth;
    return (std::max(time, memory) + c.chainTotalExposedShare * std::min(time, memory)) *
               (block.registers > block.room ? c.chainTotalSpill : 1) +
           merge;
  }

  Problem &problem;
  const Chain &chain;
  const Settings &settings;
  const Target &target;
  const CostConstants &c;
  const Schedule &given;
  Contest &contest;
  /// For each score.
  double instructions = 0;
  bool isGathered = false, hasWgmma = false;
  /// Whether a row's place decides which keys it sees, as under a causal mask.
  bool isMasked = false;
};

} // namespace

void offerChain(Problem &problem, const Settings &settings, const Schedule &given,
                Contest &contest) {
  ChainSearch(problem, settings, given, contest).run();
}

} // namespace kgen
