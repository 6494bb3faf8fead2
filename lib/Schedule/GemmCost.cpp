// Enumerates and ranks the schedules of the GEMM family. Costs are in cycles.
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Schedule/PackedTile.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;
using llvm::formatv;

namespace kgen {
namespace {

double real(int64_t value) { return static_cast<double>(value); }

double softMax(std::initializer_list<double> terms, double sharpness) {
  double sum = 0;
  for (double term : terms)
    sum += std::pow(term, sharpness);
  return std::pow(sum, 1 / sharpness);
}

class GemmSearch {
public:
  GemmSearch(const Problems &problems, const Settings &settings, const Schedule &given,
             Contest &contest)
      : problems(problems), gemm(problems[0]->structure.gemm), needs(gemm), settings(settings),
        target(settings.target), given(given), contest(contest) {
    depth = countOf(gemm.k);
    height = countOf(gemm.m);
    hasPieces = batchBoundOf(*problems[0]) != nullptr;
    if (needs.packed && target.hasTensorCopy) {
      decodeCost = Decoding::of(*needs.packed) ? 1 : settings.costs.decodeOneByOne;
      for (const Access &load : loadsBehind(gemm.sums[0]->getOperand(0)))
        if (int64_t terms =
                plateauOf(load.op->getResult(0), orderFor(gemm.a, gemm.k), problems[0]->free);
            terms >= 16)
          scalesPerTerm += 2 / real(terms);
    }
    if (!gemm.groups.empty()) {
      Value product = productOf(gemm.sums[0], problems[0]->free)->getResult(0);
      for (Operation *op : sliceOf({gemm.sums[0]}, [&](Value v) { return v == product; }))
        if (isa<kg::LoadOp>(op))
          scalePlateau =
              std::gcd(scalePlateau,
                       plateauOf(op->getResult(0), orderFor(gemm.b[0], gemm.n), problems[0]->free));
    }
    for (Value operand : {gemm.a, gemm.b[0]})
      if (isGathered(gemm, operand, orderFor(operand, gemm.k)))
        for (const Access &list : loadsBehind(operand))
          gathers |= list.op != operand.getDefiningOp() &&
                     !subtract(problems[0]->free.of(list.subscripts), gemm.batch).empty();
    if (gemm.isRanged())
      depth = typicalLengthOf(gemm.sums[0], problems[0]->free).value_or(depth);
    for (const auto &problem : problems) {
      const Gemm &own = problem->structure.gemm;
      sums = std::max(sums, std::ssize(own.b));
      double operations = 0;
      for (Operation *op : sliceOf(problem->structure.stores, [](Value v) {
             return v.getDefiningOp<kg::ReduceOp>() != nullptr;
           }))
        if (op->getNumResults() == 0 ||
            problem->free.of(op->getResult(0)).size() == problem->structure.kept.size())
          operations += instructionsFor(op) * (isCostly(op) ? settings.costs.epilogueCostly : 1);
      epilogue = std::max(epilogue, operations / real(std::ssize(own.b)));
      hasLongFunctions |= llvm::any_of(*problem->nest.getBody(),
                                       llvm::IsaPred<math::PowFOp, math::SinOp, math::CosOp>);
      for (const Access &access : accessesOf(problem->nest)) {
        traffic += real(access.bytes());
        Axes moving =
            access.isIrregular() ? problem->free.of(access.subscripts) : access.memoryOrder();
        bool rows = !intersect(moving, own.m).empty(), columns = !intersect(moving, own.n).empty();
        if (!access.writes() && rows && columns)
          tileLoads.push_back({countOf(intersect(moving, own.n)), std::ssize(own.b)});
        addsToSums |= !access.writes() && rows && columns && access.type().getElementBytes() == 4 &&
                      isInout(kg::rootOf(access.tensor));
        scatters |= access.writes() && access.isIrregular();
        secondBytes += !rows && columns ? real(access.bytes()) : 0;
      }
    }
  }

  void run() {
    for (Kind kind : {Kind::Wgmma, Kind::Mma, Kind::Mfma, Kind::Wmma, Kind::Fma}) {
      if (given.kind ? given.kind != kind : contest.best.has_value())
        continue;
      // If no kind is given, a field that this kind lacks asks for another kind.
      if (!given.kind &&
          !llvm::all_of(given.fields(), [&](Field field) { return hasField(kind, field); }))
        continue;
      // Fields that no matrix instruction can take are a mistake, not a request for multiply-adds.
      if (!given.kind && kind == Kind::Fma && !contest.refusal.empty())
        continue;
      for (int64_t size :
           kind == Kind::Mfma ? given.choices(Field::Tile, {16}) : SmallVector<int64_t>{0}) {
        Schedule base = given;
        base.kind = kind;
        base.set(Field::Tile, size ? std::optional(size) : std::nullopt);
        const MatrixInstruction *instruction = instructionFor(gemm, settings, base);
        if (instruction && kind == Kind::Wgmma)
          offerWarpgroups(base, *instruction);
        else if (instruction)
          offerWarps(base, *instruction);
        else if (given.kind)
          contest.refuse(formatv("{0} has no {1}{2} for {3} times {4}", target.name, nameOf(kind),
                                 size ? std::to_string(size) : "",
                                 nameOf(*kg::toDType(storageTypeOf(gemm.a))),
                                 nameOf(*kg::toDType(storageTypeOf(gemm.b[0])))));
      }
    }
  }

private:
  /// Split-K needs a single nest, and changes the order of the sum with the number of rows.
  SmallVector<int64_t> splits(int64_t tiles, int64_t steps) {
    SmallVector<int64_t> choices = {1};
    if (problems.size() == 1 && !settings.batchInvariant && !gemm.isRanged() && !hasPieces)
      for (int64_t split : {2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64})
        if (tiles * split <= 2 * int64_t{target.multiprocessors} &&
            steps >= (decodeCost > 0 ? 2 : 4) * split)
          choices.push_back(split);
    return given.choices(Field::SK, choices);
  }

  /// K steps of 128 bytes, or of the `others`. Split-K and fp8's promotion make the order of the
  /// sum depend on the K step.
  SmallVector<int64_t> depths(int64_t bytes, ArrayRef<int64_t> others) const {
    SmallVector<int64_t> choices = {128 / bytes};
    if (!settings.batchInvariant || (bytes != 1 && given.lookup(Field::SK) <= 1))
      for (int64_t other : others)
        choices.push_back(other / bytes);
    return given.choices(Field::BK, choices);
  }

  /// Output tiles, before any split.
  int64_t tilesOf(const Schedule &s) {
    if (!layouts.contains(*s.kind))
      for (const auto &problem : problems) {
        Layout layout = gemmLayout(*problem, s);
        // Pieces of rows may be as many as the rows, but most are full.
        int64_t unneeded = hasPieces ? std::max<int64_t>(height * 3 / 4, 1) : 1;
        layouts[*s.kind].push_back({divideCeilSigned(countOf(layout[BatchDim].axes), unneeded),
                                    countOf(layout[MDim].axes), countOf(layout[NDim].axes),
                                    std::ssize(problem->structure.gemm.b)});
      }
    int64_t tiles = 0;
    for (auto [batch, m, n, parts] : layouts[*s.kind])
      tiles += batch * divideCeilSigned(m, s[Field::BM] * s[Field::CL]) * s[Field::CL] *
               divideCeilSigned(n * parts, s[Field::BN]);
    return std::max<int64_t>(tiles, 1);
  }

  double splitCost(const Schedule &s) const {
    if (s[Field::SK] == 1)
      return 0;
    const CostConstants &c = settings.costs;
    return c.splitLaunch +
           real(s[Field::SK] * countOf(problems[0]->structure.kept) * sums) * 8 / c.splitRate;
  }

  Refusal checkSplit(const Schedule &s) const {
    if (s[Field::SK] == 1)
      return {};
    if (problems.size() > 1)
      return "SK must be 1 when several GEMMs share a launch";
    if (gemm.isRanged() || hasPieces)
      return "SK must be 1 when each tile has its own rows or range of terms";
    // A split with no step would scale or decode what lies past the end.
    return (decodeCost > 0 || !gemm.groups.empty()) && s[Field::SK] * s[Field::BK] > depth
               ? "SK must leave each split a whole step"
               : "";
  }

  Refusal checkWidth(const Schedule &s) const {
    for (const auto &problem : problems)
      if (int64_t unit = 8 * std::ssize(problem->structure.gemm.b); s[Field::BN] % unit != 0)
        return formatv("BN must be a multiple of {0}", unit);
    return {};
  }

  Refusal checkBoxes(const Schedule &s, const WarpgroupGemm &shape) {
    for (const auto &problem : problems) {
      const Gemm &own = problem->structure.gemm;
      Layout layout = gemmLayout(*problem, s);
      SmallVector<Box> boxes = operandBoxes(own, layout, shape.swizzle, s[Field::CL]);
      if (boxes.empty() && s[Field::CL] > 1 && isGathered(own, own.b[0], layout[KDim].axes))
        return "CL must be 1, since cp.async cannot multicast a gathered operand";
      if (boxes.empty() || (Packed::of(own.a) && problems.size() > 1) ||
          !llvm::all_of(boxes, [](const Box &box) { return box.isAddressable(); }))
        return "wgmma needs operands that TMA can fetch in such tiles: plain loads, not empty, "
               "contiguous along one axis and 16-byte aligned along the others";
      int64_t gathered = 0;
      for (auto [index, box] : llvm::enumerate(boxes))
        gathered += box.isGathered() ? layout[index == 0 ? MDim : NDim].tile() : 0;
      if (gathered > WarpgroupGemm::MostGathered)
        return formatv("a tile would gather {0} rows; wgmma's producer has registers for {1}",
                       gathered, WarpgroupGemm::MostGathered);
      for (const Box &box : llvm::drop_begin(boxes))
        if (box.transposed != boxes[1].transposed)
          return "wgmma needs the GEMMs that share an operand to have their other operands "
                 "contiguous along the same axis";
    }
    return {};
  }

  void offerWarpgroups(Schedule s, const MatrixInstruction &instruction) {
    struct Arrangement {
      int64_t rows, warps, pingPong, depth;
    };
    SmallVector<Arrangement> arrangements;
    SmallVector<int64_t> others = {256};
    if (decodeCost > 0)
      others.push_back(512);
    else if (gemm.groupSize() * bytesOf(instruction.a) % 128 != 0)
      others = {32 * int64_t{bytesOf(instruction.a)}};
    auto warpsFor = [&](int64_t rows) -> SmallVector<int64_t> {
      if (decodeCost > 0 && rows > 128)
        return {rows / 16};
      return rows == 64   ? SmallVector<int64_t>{4, 8}
             : rows % 128 ? SmallVector<int64_t>{8, 4}
                          : SmallVector<int64_t>{8};
    };
    for (int64_t rows : given.choices(Field::BM, {128, 64, 256}))
      for (int64_t warps : given.choices(Field::Warps, warpsFor(rows)))
        for (int64_t pingPong : given.choices(Field::PP, {0, 1}))
          for (int64_t bk : depths(bytesOf(instruction.a), others))
            arrangements.push_back({rows, warps, pingPong, bk});
    SmallVector<int64_t> widths = llvm::to_vector(
        llvm::map_range(llvm::seq<int64_t>(0, 16), [](int64_t i) { return 256 - 16 * i; }));
    if (decodeCost > 0)
      widths.push_back(8);

    // Boxes take longer to check than costs to work out, so only would-be winners are checked.
    std::vector<std::pair<double, Schedule>> ranked;
    for (auto [rows, warps, pingPong, bk] : arrangements)
      for (int64_t columns : given.choices(Field::BN, widths))
        for (int64_t cluster : given.choices(Field::CL, {1, 2})) {
          for (auto [field, value] : {std::pair{Field::BM, rows},
                                      {Field::BN, columns},
                                      {Field::BK, bk},
                                      {Field::Warps, warps},
                                      {Field::PP, pingPong},
                                      {Field::CL, cluster},
                                      {Field::Stages, 2}})
            s.set(field, value);
          s.set(Field::GM,
                given.lookup(Field::GM).value_or(std::clamp<int64_t>(8 * columns / rows, 8, 16)));
          WarpgroupGemm trial(instruction, gemm, needs, settings, s);
          int64_t room = (target.sharedBytesPerBlock - trial.fixedBytes) / trial.stageBytes;
          // Decoding is slower than memory, and the more loads start together, the later the first
          // lands.
          if (trial.decodes)
            room = std::min(room, std::max<int64_t>(std::llround(settings.costs.decodeBytesAhead /
                                                                 real(trial.stageBytes)),
                                                    3));
          s.set(Field::Stages,
                given.lookup(Field::Stages).value_or(std::clamp<int64_t>(room, 2, 16)));
          WarpgroupGemm shape(instruction, gemm, needs, settings, s);
          int64_t tiles = tilesOf(s), steps = divideCeilSigned(depth, s[Field::BK]);
          for (int64_t split : splits(tiles, steps)) {
            s.set(Field::SK, split);
            if (Refusal refusal = shape.refusal.empty() ? checkSplit(s) : shape.refusal;
                !refusal.empty())
              contest.refuse(refusal);
            else
              ranked.emplace_back(
                  warpgroupCycles(s, shape, tiles * split, divideCeilSigned(steps, split)), s);
          }
        }
    llvm::stable_sort(ranked, llvm::less_first());
    Refusal unfetchable;
    for (auto &[cost, candidate] : ranked) {
      Refusal refusal = checkWidth(candidate);
      if (refusal.empty())
        unfetchable = refusal =
            checkBoxes(candidate, WarpgroupGemm(instruction, gemm, needs, settings, candidate));
      // A width that the user did not ask for is not the cause.
      else if (unfetchable.empty())
        unfetchable = refusal;
      if (refusal.empty())
        contest.offer(candidate, cost);
      if (contest.best && !contest.wantsAll)
        return;
    }
    if (!ranked.empty() || !given.kind)
      contest.refusal = given.kind || given.lookup(Field::CL) || given.lookup(Field::PP)
                            ? (ranked.empty() ? contest.refusal : unfetchable)
                            : "";
  }

  /// The terms are the limits of the tensor cores, shared memory, L2 and latency. Their weights
  /// are in Costs.def.
  double warpgroupCycles(const Schedule &s, const WarpgroupGemm &shape, int64_t tiles,
                         int64_t steps) const {
    const CostConstants &c = settings.costs;
    double bm = real(s[Field::BM]), bn = real(s[Field::BN]), rows = std::min(bm, real(height));
    double slices =
        shape.decodes ? real(s[Field::BK]) / 64 : real(shape.stageBytes) / (bm + bn) / 128;
    int64_t units = target.persistentBlocks(s[Field::CL]);
    double waves = real(divideCeilSigned(tiles, units)), active = real(std::min(tiles, units));
    // The number of tiles is then only an estimate.
    if (hasPieces)
      waves = std::max(real(tiles) / real(units), 1.0);
    bool alone = shape.rowsPerGroup == s[Field::BM];

    // For each 128 bytes of K. While one warpgroup promotes its fp8 accumulators, only another can
    // multiply.
    double multiply = bm * bn / 32 *
                      (!shape.promotes ? 1
                       : alone         ? c.wgmmaLoopPromoteAlone
                                       : c.wgmmaLoopPromote);
    double shared = c.wgmmaLoopShared * (bm / 64 * (64 + bn) + rows + bn);
    double fetched = rows + bn / real(s[Field::CL]);
    double fetch =
        128 * std::max(fetched * active / c.wgmmaLoopL2Rate, (rows + bn) / c.wgmmaLoopPortRate);
    double latency = c.wgmmaLoopLatency / real(s[Field::Stages] - 1) / slices;
    double missing = height > s[Field::BM] ? real(llvm::mod(-height, s[Field::BM])) : 0;
    double serial =
        c.wgmmaLoopBarrier / slices + c.wgmmaLoopSerial + c.wgmmaLoopMissingRow * missing / waves;
    double step = slices * (softMax({multiply, shared, fetch, latency, serial}, c.wgmmaLoopNorm) +
                            c.wgmmaLoopFetchedRow * fetched);
    step += gathers ? slices * c.wgmmaLoopGather : 0;
    // A tile that straddles blocks of scales needs more of them. A thread has a quarter of the
    // columns.
    if (int64_t columns = s[Field::BN] / sums; scalePlateau > 0)
      step += c.wgmmaLoopScale * bn /
              real(std::max<int64_t>(std::gcd(scalePlateau, columns & -columns), 4));
    if (shape.decodes)
      step = decodingCycles(s, shape, active);

    // Split-K's partials are twice as wide, and a ragged width is staged in narrower pieces.
    double storing = s[Field::SK] > 1 || scatters      ? c.wgmmaStorePartial
                     : s[Field::BN] % (32 * sums) == 0 ? c.wgmmaStoreElement
                                                       : c.wgmmaStoreRagged;
    double store = c.wgmmaStoreFixed +
                   bm * bn * (storing + epilogue) / 128 * (alone ? c.wgmmaStoreAloneShare : 1);
    // All blocks then wait for DRAM at about the same time.
    store += addsToSums ? 8 * bm * bn / target.bytesPerCycle : 0;
    double loop =
        real(steps) * step * (s[Field::Stages] < 4 - shape.decodes ? c.wgmmaLoopFewStages : 1);
    // Each row of such a load takes a cycle of the port that feeds the tensor cores too.
    for (auto [period, parts] : tileLoads) {
      int64_t columns = s[Field::BN] / parts;
      loop += bm * real(period > 0 && columns % period == 0 ? period : columns) /
              c.wgmmaStoreLoadRate / real(std::ssize(problems));
    }
    // So does each row of a store that is too ragged for TMA, or that scatters parts of cache
    // lines.
    loop += !needs.stagesStores || s[Field::BN] % (scatters ? 64 : 16 * sums) == 0
                ? 0
                : bm * bn / real(sums) / c.wgmmaStoreDirectRate;
    // A chip with idle multiprocessors runs at a higher clock.
    waves -= c.wgmmaTotalBoostShare * (waves - std::max(real(tiles) / real(units), 1.0));
    double time =
        s[Field::PP] ? waves * std::max(loop, (loop + store) / 2) + store : waves * (loop + store);
    double memory =
        (traffic +
         (height > s[Field::BM] * s[Field::CL] ? c.wgmmaMemoryRereadShare * secondBytes : 0)) /
        (c.wgmmaMemoryRate * target.bytesPerCycle * target.multiprocessors);
    // L2 fetches 256 bytes at a time, so splits with shorter K steps fetch the same bytes twice.
    memory *= s[Field::SK] > 1 && slices < 2 && height <= s[Field::BM] ? c.wgmmaMemoryShortStep : 1;
    double room = hasLongFunctions                      ? c.wgmmaRegsFunctions
                  : std::ssize(tileLoads) == addsToSums ? c.wgmmaRegsPlain
                                                        : c.wgmmaRegsLoads;
    double spills =
        real(shape.accumulators) > room && !shape.promotes && !shape.decodes ? c.wgmmaRegsSpill : 1;
    // Each scale is held for the coming steps, and loaded for those after them.
    if (shape.decodes && shape.groups > 2 &&
        real(shape.accumulators) + 2 * scalesPerTerm * real(s[Field::BK]) > real(shape.room))
      spills = c.wgmmaRegsSpill;
    // Ping-pong hides no epilogue if each block has only one tile.
    if (s[Field::PP] && tiles <= units)
      time *= c.wgmmaTotalLonePingPong;
    return softMax({time, memory}, c.wgmmaTotalNorm) * spills + splitCost(s) +
           (s[Field::CL] > 1 ? c.wgmmaTotalCluster : 0);
  }

  /// For a step, at whose end the tensor cores run dry.
  double decodingCycles(const Schedule &s, const WarpgroupGemm &shape, double active) const {
    const CostConstants &c = settings.costs;
    double bn = real(s[Field::BN]), bk = real(s[Field::BK]);
    double groups = real(s[Field::BM]) / 64;
    double decode = c.decodeTerm * decodeCost * bk * (groups > 2 ? c.decodeManyWarps : 1) +
                    (shape.promotes ? c.decodePromote * real(shape.partials) * bn : 0);
    double multiply = std::max(bn, c.decodeLeastWidth) * bk / 32;
    double fetch =
        (real(shape.firstBytes) + 2 * bn * bk / real(s[Field::CL])) * active / c.wgmmaLoopL2Rate;
    return softMax({groups * decode, groups * multiply, fetch}, c.wgmmaLoopNorm) + c.decodeLatency;
  }

  void offerWarps(Schedule s, const MatrixInstruction &instruction) {
    int64_t bytes = bytesOf(instruction.a);
    if (instruction.isAmd())
      s.set(Field::EU, given.lookup(Field::EU).value_or(0));
    s.set(Field::GM, given.lookup(Field::GM).value_or(8));
    SmallVector<int64_t> widths = {128, 256, 64, 32, 16};
    for (int64_t &width : widths)
      width = sums == 3 ? width * 3 / 4 : width;
    // On AMD a lane reads 16 bytes at once, if the K step has them.
    int64_t held = bytes * instruction.operandLayout(1).sizeOf(TileLayout::Register);
    int64_t pack = instruction.isAmd() ? std::max<int64_t>(16 / held, 1) : 1;
    // Without cp.async, NVIDIA's best is two buffers and the registers, and AMD's is one buffer.
    SmallVector<int64_t> pipelines = {2, 3, 4};
    if (!target.hasAsyncCopy)
      pipelines = {target.backend == Backend::Cuda ? 3 : 2};

    for (int64_t rows : given.choices(Field::BM, {128, 256, 64, 32, 16}))
      for (int64_t columns : given.choices(Field::BN, widths))
        for (int64_t bk :
             depths(bytes, s.kind == Kind::Fma ? ArrayRef<int64_t>{64, 32} : ArrayRef<int64_t>{64}))
          for (int64_t warps : given.choices(Field::Warps, {4, 8}))
            for (int64_t stages : given.choices(Field::Stages, pipelines)) {
              for (auto [field, value] :
                   {std::pair{Field::BM, rows},
                    {Field::BN, columns},
                    {Field::BK, bk},
                    {Field::Warps, warps},
                    {Field::Stages, stages},
                    {Field::Pack,
                     given.lookup(Field::Pack)
                         .value_or(std::clamp<int64_t>(
                             std::gcd(bk, gemm.groupSize()) / instruction.k, 1, pack))}})
                s.set(field, value);
              offerSplits(s);
            }
  }

  WarpGemm shapeOf(const Gemm &own, const Schedule &s) const {
    return {*instructionFor(own, settings, s), own, settings, s};
  }

  void offerSplits(Schedule s) {
    for (const auto &problem : problems)
      if (Refusal refusal = shapeOf(problem->structure.gemm, s).refusal; !refusal.empty())
        return contest.refuse(refusal);
    WarpGemm shape = shapeOf(gemm, s);
    int64_t tiles = tilesOf(s), steps = divideCeilSigned(depth, shape.depth);
    for (int64_t split : splits(tiles, steps)) {
      s.set(Field::SK, split);
      if (Refusal refusal = checkSplit(s); !refusal.empty())
        contest.refuse(refusal);
      else
        contest.offer(s, warpCycles(s, shape, tiles * split, divideCeilSigned(steps, split)));
    }
  }

  /// Registers for each word of an operand's tile on its way to shared memory. cp.async takes none.
  /// An operand takes more if it must be transposed, and most if it comes one element at a time.
  double stagingOf(int side, const Schedule &s, const WarpGemm &shape) {
    auto [known, isNew] = staging.try_emplace({*s.kind, side, shape.buffers > 1}, 0);
    if (!isNew)
      return known->second;
    Value operand = side ? gemm.b[0] : gemm.a;
    const Axes &rows = side ? gemm.n : gemm.m;
    bool alongRows = runsAlong(operand, rows), turns = shape.isTransposed(alongRows) != alongRows;
    std::optional<Access> load = Access::of(operand);
    Axes axes = load ? sortLike(*load, alongRows ? rows : gemm.k) : Axes();
    if (target.hasAsyncCopy && shape.buffers > 1 && !turns &&
        isCopyable(operand, kg::toType(operand.getContext(), shape.instruction.operandType(side)),
                   axes))
      return 0;
    const CostConstants &c = settings.costs;
    return known->second = !load || vectorWidth(*load, axes) == 1 ? c.warpRegsScalarWord
                           : turns && alongRows                   ? c.warpRegsTransposedWord
                                                                  : 1;
  }

  double registersOf(const Schedule &s, const WarpGemm &shape, double staged) const {
    const CostConstants &c = settings.costs;
    const MatrixInstruction &instruction = shape.instruction;
    int64_t bytes = bytesOf(instruction.a), elements = 0;
    for (int side : {0, 1})
      elements += shape.repeats[side] * (side ? sums : 1) * shape.parts *
                  instruction.operandLayout(side).sizeOf(TileLayout::Register);
    // With several buffers, the next fragments are read while these are multiplied.
    double fragments = real(elements * bytes) / 4 * (shape.buffers > 1 ? 2 : 1);
    int64_t promoted = shape.promotes ? shape.accumulators * shape.depth / instruction.k : 0;
    bool isIntegerFma = s.kind == Kind::Fma && isInteger(instruction.a);
    double windowed = 0;
    for (int side : {0, 1})
      if (auto load = (side ? gemm.b[0] : gemm.a).getDefiningOp<kg::LoadOp>();
          load && load.getPadded())
        windowed += real(s[side ? Field::BN : Field::BM] * shape.depth * bytes) / 16;
    return c.warpRegsWindow * windowed / real(s[Field::Warps] * target.lanes) + c.warpRegsFixed +
           c.warpRegsPromotion * real(promoted) +
           (isIntegerFma ? c.warpRegsIntegerSum * real(shape.accumulators) : 0) +
           c.warpRegsNest * real(std::ssize(problems) - 1) + real(shape.accumulators) + fragments +
           staged / 4 / real(s[Field::Warps] * target.lanes) +
           (instruction.takesFp8() ? c.warpRegsFp8 : 0);
  }

  double warpCycles(const Schedule &s, const WarpGemm &shape, int64_t tiles, int64_t steps) {
    const CostConstants &c = settings.costs;
    bool isFma = s.kind == Kind::Fma;
    double bm = real(s[Field::BM]), bn = real(s[Field::BN]),
           threads = real(s[Field::Warps] * target.lanes);
    double bytes = real(shape.depth * bytesOf(shape.instruction.a));
    double staged = (bm * stagingOf(0, s, shape) + bn * stagingOf(1, s, shape)) * bytes;
    double registers = registersOf(s, shape, staged);
    bool spills = registers > std::min(250.0, target.registersPerMultiprocessor / threads) ||
                  real(shape.accumulators) > c.warpRegsAccumulators;
    double perUnit = real(divideCeilSigned(tiles, target.multiprocessors));
    double resident = std::clamp(
        std::floor(std::min({target.registersPerMultiprocessor / (registers * threads),
                             real(target.sharedBytesPerBlock) / real(shape.sharedBytes), perUnit})),
        1.0, 8.0);

    double rate = isFma ? c.fmaLoopRate : c.warpLoopRate * target.matrixSpeed;
    double multiply = bm * bn * bytes / rate;
    double shared = (bm * real(shape.warps[1]) + bn * real(shape.warps[0]) + bm + bn) * bytes / 128;
    // A read of single elements takes as long as one of 128 bytes.
    if (isFma && shape.instruction.resultLayout().runAlong(TileLayout::Columns) == 1)
      shared *= 8;
    double fetch = (std::min(bm, real(height)) + bn) * bytes / c.warpLoopPortRate;
    double busy = std::max({multiply, shared, fetch}) +
                  (isFma ? c.fmaLoopShared : c.warpLoopShared) * shared + c.warpLoopFetch * fetch +
                  (isFma ? c.fmaLoopStaged : c.warpLoopStaged) * staged / 128 / resident;
    // A multiprocessor's four schedulers each need another warp to cover one's instruction latency.
    busy *= 1 + (isFma ? c.fmaLoopLone : c.warpLoopLone) * 4 /
                    (resident * real(shape.warps[0] * shape.warps[1]));
    if (isFma)
      busy *= 1 + c.fmaLoopUnrolled * real(shape.accumulators * shape.depth) / 1024;
    // A step's copies start well into it, and are awaited before its last slice.
    double ahead = staged > 0 ? 1 : real(shape.buffers) - 1.6;
    double stall = c.warpLoopBarrier + c.warpLoopLatency / ahead;
    double time = perUnit * (real(steps) * (busy + stall / resident) + c.warpTileFixed / resident +
                             bm * bn * (c.warpTileStore + epilogue) / 128);
    double memory =
        traffic / (c.warpTotalMemoryRate * target.bytesPerCycle * target.multiprocessors);
    return softMax({time, memory}, c.warpTotalNorm) * (spills ? c.warpRegsSpill : 1) + splitCost(s);
  }

  const Problems &problems;
  const Gemm &gemm;
  WarpgroupGemm::Needs needs;
  const Settings &settings;
  const Target &target;
  const Schedule &given;
  Contest &contest;
  int64_t depth = 0, height = 0, sums = 1;
  /// The epilogue's loads that vary along both M and N: after how many columns each repeats, and
  /// among how many GEMMs the tile's columns are shared.
  SmallVector<std::pair<int64_t, int64_t>> tileLoads;
  /// Whether one of them is of a 32-bit tensor that is updated in place.
  bool addsToSums = false;
  /// The columns that share their groups' scales; 0 if all do.
  int64_t scalePlateau = 0;
  /// Whether a tensor says where the batch ends.
  bool hasPieces = false;
  /// Whether a tensor lists an operand's rows.
  bool gathers = false;
  /// Whether a store has computed subscripts, and so cannot use TMA.
  bool scatters = false;
  /// The epilogue calls functions that need many registers.
  bool hasLongFunctions = false;
  /// Instructions per accumulator after the loop, and the bytes that must cross the memory bus.
  double epilogue = 0, traffic = 0;
  /// For a packed first operand, the cost of an element over that in a pair. Otherwise 0.
  double decodeCost = 0;
  /// The scales and zero points of a packed operand that a thread needs for each term.
  double scalesPerTerm = 0;
  /// The bytes that vary along N but not M, as the second operand does.
  double secondBytes = 0;
  /// For each nest: batches, rows, columns and GEMMs.
  std::map<Kind, SmallVector<std::array<int64_t, 4>>> layouts;
  std::map<std::tuple<Kind, int, bool>, double> staging;
};

} // namespace

void offerGemm(const Problems &problems, const Settings &settings, const Schedule &given,
               Contest &contest) {
  GemmSearch(problems, settings, given, contest).run();
}

} // namespace kgen
