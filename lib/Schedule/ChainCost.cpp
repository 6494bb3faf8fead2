// Searches the schedules of a chain. Costs are in cycles. They come from the units' published rates
// and from instruction counts, and have not been fitted to measurements.
#include "kgen/Schedule/Chain.h"

#include <cmath>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

/// For one multiprocessor and cycle: 16-bit multiply-adds, instructions, and bytes from L2.
constexpr double WgmmaRate = 2048, FragmentRate = 1300, IssueRate = 128, PortRate = 40;
/// A lone warp issues in about half of its scheduler's cycles.
constexpr double WarpIssueShare = 0.5;
/// Instructions to load 16 bytes without TMA, and what a gather adds to them.
constexpr double LoadInstructions = 3, GatherInstructions = 11;
/// For each step, each tile, and the launch that merges splits.
constexpr double StepLatency = 300, TileLatency = 3000, MergeLatency = 4000;
/// Splitting fills a GPU that has few tiles. It is not worth much workspace.
constexpr int64_t MostPartialBytes = 16 << 20;
/// What a thread needs beside its tiles.
constexpr double OtherRegisters = 30;

double real(int64_t value) { return static_cast<double>(value); }

class ChainSearch {
public:
  ChainSearch(Problem &problem, const Settings &settings, const Schedule &given, Contest &contest)
      : problem(problem), chain(problem.structure.chain), settings(settings),
        target(settings.target), given(given), contest(contest) {
    for (Operation *op : chain.sliceAfterScores())
      if (!isa<kg::AxisOp, arith::CmpIOp, arith::IndexCastOp, arith::SelectOp>(op) &&
          !intersect(problem.free.of(op->getResult(0)), chain.k).empty() &&
          !intersect(problem.free.of(op->getResult(0)), chain.m).empty())
        instructions += instructionsFor(op);
    for (const Access &load : loadsBehind(chain.firsts[0].b))
      if (load.isIrregular())
        perLoad = LoadInstructions + GatherInstructions;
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
            s.set(Field::PP, given.lookup(Field::PP).value_or(warps > 4));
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
      contest.offer(s, costOf(s, layout));
    }
    return true;
  }

  double costOf(const Schedule &s, const Layout &layout) const {
    constexpr double Spilling = 3, Exposed = 0.15;
    double resident = 0, sums = 0;
    for (const Chain::Link &link : chain.firsts)
      resident += real(layout[dimOf(chain, link)].tile());
    for (const Chain::Link &link : chain.seconds)
      sums += real(layout[dimOf(chain, link)].tile());
    bool isWgmma = s.kind == Kind::Wgmma;
    double bm = real(s[Field::BM]), bk = real(s[Field::BK]), warps = real(s[Field::Warps]),
           threads = warps * target.lanes, stepBytes = 2 * bk * (resident + sums);
    int64_t splits = s[Field::SK], entries = layout[BatchDim].blockCount();
    int64_t tiles = entries * layout[MDim].blockCount() * splits;
    double steps =
        real(std::max<int64_t>(divideCeilSigned(countOf(chain.k), s[Field::BK] * splits), 1));
    double perUnit = real(divideCeilSigned(tiles, target.multiprocessors));

    // wgmma reads one step's weights while the next one's scores arrive. Fragments and loads that
    // are on their way take about as much.
    double registers =
        bm * (sums + bk * (real(std::ssize(chain.firsts)) + real(std::ssize(chain.seconds)) / 2)) /
            threads +
        OtherRegisters + (target.hasAsyncCopy ? 0 : stepBytes / 8 / threads);
    double room = !isWgmma    ? std::min(255.0, target.registersPerMultiprocessor / threads)
                  : warps > 8 ? 160
                              : 232;
    double blocks =
        isWgmma ? 1
                : std::clamp(
                      std::floor(std::min(
                          {target.registersPerMultiprocessor / (registers * threads),
                           target.sharedBytesPerBlock / (2 * bm * resident + stepBytes), perUnit})),
                      1.0, 8.0);

    // Each of the four schedulers has a matrix unit of its own, which only its warps use.
    double used = std::min(warps * blocks, 4.0) / 4;
    double multiply = bm * bk * (resident + sums) /
                      (isWgmma ? WgmmaRate : FragmentRate * target.matrixSpeed) / used;
    double shared = (isWgmma ? warps / 4 * (stepBytes + 128 * resident)
                             : warps * stepBytes + 2 * bm * resident) /
                    128;
    double matrix = std::max(multiply, shared);
    double scalar = (bm * bk * instructions + (isWgmma ? 0 : stepBytes / 16 * perLoad)) /
                    (IssueRate * std::min(warps * blocks * WarpIssueShare / 4, 1.0));
    // One scheduler's warps hide each other's scalar work and latency.
    double partners = std::max(warps * blocks / 4, 1.0);
    double step = std::max({matrix, scalar, stepBytes / PortRate}) +
                  std::min(matrix, scalar) * (partners > 1 ? Exposed : 1) + StepLatency / partners;
    double time = perUnit * (steps * step + TileLatency / blocks);
    double memory = real(entries * countOf(chain.k)) * stepBytes / bk /
                    (target.bytesPerCycle * target.multiprocessors);
    double merge = splits == 1 ? 0
                               : MergeLatency + 8 * real(countOf(chain.rows) * splits) * sums /
                                                    (target.bytesPerCycle * target.multiprocessors);
    return (std::max(time, memory) + Exposed * std::min(time, memory)) *
               (registers > room ? Spilling : 1) +
           merge;
  }

  Problem &problem;
  const Chain &chain;
  const Settings &settings;
  const Target &target;
  const Schedule &given;
  Contest &contest;
  /// For each score.
  double instructions = 0;
  double perLoad = LoadInstructions;
};

} // namespace

void offerChain(Problem &problem, const Settings &settings, const Schedule &given,
                Contest &contest) {
  ChainSearch(problem, settings, given, contest).run();
}

} // namespace kgen
