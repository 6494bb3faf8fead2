// Gives each group a complete schedule.
#include "EpilogueStatistics.h"
#include "kgen/Analysis/Packed.h"
#include "kgen/Schedule/Chain.h"
#include "kgen/Schedule/Map.h"
#include "kgen/Schedule/Reduce.h"
#include "kgen/Schedule/Scan.h"
#include "kgen/Schedule/Split.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;
using llvm::formatv;

namespace kgen {
#define GEN_PASS_DEF_CHOOSESCHEDULE
#include "kgen/Passes.h.inc"

namespace {

/// The kinds that can run a family, the usual one first.
SmallVector<Kind> kindsFor(Family family) {
  switch (family) {
  case Family::Map:
    return {Kind::Map, Kind::Plain};
  case Family::Reduce:
    return {Kind::Rows, Kind::Columns, Kind::Plain};
  case Family::Scan:
    return {Kind::Rows, Kind::Columns};
  case Family::Gemm:
    return {Kind::Wgmma, Kind::Mma,  Kind::Mfma,    Kind::Wmma,
            Kind::Fma,   Kind::Rows, Kind::Columns, Kind::Plain};
  case Family::Chain:
    return {Kind::Wgmma, Kind::Mma, Kind::Mfma, Kind::Wmma};
  case Family::Plain:
    break;
  }
  return {Kind::Plain};
}

/// The part of `wanted` that means something for `family`.
Schedule restrictTo(Family family, const Schedule &wanted) {
  SmallVector<Kind> kinds = kindsFor(family);
  Schedule kept;
  if (wanted.kind && llvm::is_contained(kinds, *wanted.kind)) {
    kept.kind = wanted.kind;
    kinds = {*wanted.kind};
  } else if (wanted.kind) {
    kinds = {Kind::Plain};
  } else if (family == Family::Gemm) {
    llvm::erase_if(kinds, [](Kind kind) { return !isGemm(kind); });
  }
  for (Field field : wanted.fields())
    if (llvm::any_of(kinds, [&](Kind kind) { return hasField(kind, field); }))
      kept.set(field, wanted.lookup(field));
  return kept;
}

/// The words of `wanted` that `used` lacks.
std::string unusedWords(Schedule wanted, const Schedule &used) {
  if (used.kind == wanted.kind)
    wanted.kind.reset();
  for (Field field : used.fields())
    wanted.set(field, std::nullopt);
  return wanted.str();
}

class Chooser {
public:
  explicit Chooser(ModuleOp module) : module(module), settings(module) {}

  LogicalResult run() {
    SmallVector<StringRef> texts;
    if (auto config = module->getAttrOfType<StringAttr>(kg::ConfigKey))
      config.strref().split(texts, '+');
    for (StringRef text : texts)
      if (Refusal refusal = parts.emplace_back().parse(text); !refusal.empty())
        return configError(refusal);

    if (auto result = module->getAttrOfType<StringAttr>(TunedKey))
      for (StringRef text : llvm::split(result.strref(), '+'))
        if (Refusal refusal = tuned.emplace_back().parse(text); !refusal.empty())
          return tunedError(refusal);

    // A split adds a group after the current one, which the loop then reaches.
    for (auto function : module.getOps<func::FuncOp>())
      for (auto group : function.getOps<kg::GroupOp>())
        if (!group.getSchedule() && failed(choose(group)))
          return failure();

    if (parts.size() > 1 && parts.size() != count)
      return configError(
          formatv("it has {0} parts, but the plan has {1} kernels", parts.size(), count));
    if (parts.size() == 1 && count > 0)
      if (std::string unused = unusedWords(parts[0], used); !unused.empty())
        return configError(formatv("{0} means nothing to any kernel of this op", unused));
    return success();
  }

private:
  /// The call's config has no place in the source; the JIT reports this as a ValueError.
  LogicalResult configError(const Refusal &reason) {
    return emitError(UnknownLoc::get(module.getContext()))
           << "config '" << module->getAttrOfType<StringAttr>(kg::ConfigKey).strref()
           << "': " << reason;
  }

  LogicalResult tunedError(const Refusal &reason) {
    return emitError(UnknownLoc::get(module.getContext()))
           << "the tuned config '" << module->getAttrOfType<StringAttr>(TunedKey).strref()
           << "' is refused: " << reason;
  }

  /// The tuned part for the current kernel, unless `given` asks for another kind of schedule.
  const Schedule *tunedPartFor(const Schedule &given) const {
    if (count > tuned.size())
      return nullptr;
    const Schedule &part = tuned[count - 1];
    Kind kind = part.kind.value_or(Kind::Plain);
    bool agrees = given.kind.value_or(kind) == kind &&
                  llvm::all_of(given.fields(), [&](Field field) { return hasField(kind, field); });
    return agrees ? &part : nullptr;
  }

  void rank(Contest &contest) {
    llvm::stable_sort(contest.offers, llvm::less_first());
    llvm::SetVector<Attribute> texts;
    for (const auto &[cost, schedule] : contest.offers)
      texts.insert(StringAttr::get(module.getContext(), schedule.str()));
    module->setAttr(CandidatesKey, ArrayAttr::get(module.getContext(), texts.getArrayRef()));
  }

  /// A GEMM with few rows is limited by memory, so if only some of its columns are needed, it gains
  /// more from `rows`, which skips the others, than from tensor cores.
  bool offerToSkip(const Problems &problems, const Schedule &given, Contest &contest) {
    constexpr int64_t FewRows = 16;
    const Gemm &gemm = problems[0]->structure.gemm;
    std::optional<Need> need = markedNeedOf(problems[0]->structure.stores);
    if (!need || problems.size() > 1 || settings.batchInvariant || given.kind ||
        llvm::any_of(given.fields(), [](Field field) { return field != Field::PDL; }) ||
        countOf(llvm::is_contained(gemm.m, need->axis) ? gemm.n : gemm.m) > FewRows)
      return false;
    Contest own = contest;
    offerReduce(*problems[0], settings, given, own);
    if (!own.best || !skippedBy(*problems[0], *own.best))
      return false;
    contest = std::move(own);
    return true;
  }

  /// Only wgmma's first operand can be in registers, so a packed one goes first, whatever the
  /// order of the output.
  bool offerToDecode(const Problems &problems, const Schedule &given, Contest &contest) {
    Gemm &gemm = problems[0]->structure.gemm;
    if (problems.size() > 1 || gemm.b.size() > 1 || !settings.target.hasTensorCopy ||
        given.kind.value_or(Kind::Wgmma) != Kind::Wgmma || !Packed::of(gemm.b[0]))
      return false;
    Contest own = contest;
    gemm.swapOperands();
    offerGemm(problems, settings, given, own);
    if (!own.best || own.best->kind != Kind::Wgmma) {
      gemm.swapOperands();
      return false;
    }
    contest = std::move(own);
    return true;
  }

  Contest hold(const Problems &problems, const Schedule &given) {
    Contest contest;
    contest.wantsAll = count == tuned.size() + 1 && module->hasAttr(CandidatesKey);
    Family family = problems[0]->structure.family;
    if (problems[0]->structure.reducesRows()) {
      Schedule whole = given;
      whole.set(Field::SK, 1);
      if (given[Field::SK] > 1 || !isGemm(given.kind.value_or(Kind::Mma)))
        contest.refuse("a GEMM whose epilogue reduces its rows needs tiles, and SK1");
      else
        offerGemm(problems, settings, whole, contest);
    } else if (given.kind == Kind::Plain && needsSharedRows(problems[0]->nest, problems[0]->free)) {
      contest.refuse("plain cannot update a tensor in the kernel that reduces it");
    } else if (given.kind == Kind::Plain || family == Family::Plain) {
      Schedule plain = given;
      plain.kind = Kind::Plain;
      contest.offer(plain, 0);
    } else if (family == Family::Map) {
      offerMap(problems, settings, given, contest);
    } else if (family == Family::Scan) {
      offerScan(*problems[0], settings, given, contest);
    } else if (family == Family::Chain) {
      offerChain(*problems[0], settings, given, contest);
    } else if (family == Family::Reduce || (given.kind && !isGemm(*given.kind))) {
      offerReduce(*problems[0], settings, given, contest);
    } else if (!offerToSkip(problems, given, contest) && !offerToDecode(problems, given, contest)) {
      offerGemm(problems, settings, given, contest);
    }
    if (!contest.best)
      contest.refuse(formatv("no schedule for {0} has all of these fields", settings.target.name));
    return contest;
  }

  /// Sets `ES` in the winner and the other offers. Left open, it is 1 if the next kernel would
  /// otherwise read its input twice, and that does not fit in L2. A config or a tuned result may
  /// have parts for those two launches, so with one of them it must be asked for.
  std::optional<EpilogueStatistics> offerStatistics(const Problems &problems, Problems &next,
                                                    Contest &contest) {
    Operation *following = problems[0]->nest->getParentOp()->getNextNode();
    while (following && !isa<kg::GroupOp>(following))
      following = following->getNextNode();
    if (following && problems.size() == 1 && problems[0]->structure.family == Family::Gemm)
      next = problemsOf(cast<kg::GroupOp>(following));
    if (next.size() != 1 || next[0]->structure.family != Family::Reduce)
      return std::nullopt;
    auto match = [&](const Schedule &schedule) {
      return EpilogueStatistics::match(*problems[0], schedule, *next[0]);
    };
    if (!contest.best->lookup(Field::ES) && parts.empty() && count > tuned.size() &&
        !next[0]->nest.getClauseAttr() && !settings.batchInvariant && match(*contest.best)) {
      Contest alone;
      offerReduce(*next[0], settings, {}, alone);
      if (largestOf(accessesOf(problems[0]->structure.stores)).bytes() > settings.target.l2Bytes &&
          alone.best && !splitReductionsOf(*next[0], *alone.best).empty()) {
        contest.best->set(Field::ES, 1);
        for (auto &[cost, schedule] : contest.offers)
          schedule.set(Field::ES, match(schedule) ? std::optional(1) : std::nullopt);
      }
    }
    return contest.best->lookup(Field::ES) == 1 && !settings.batchInvariant ? match(*contest.best)
                                                                            : std::nullopt;
  }

  LogicalResult choose(kg::GroupOp group) {
    Problems problems = problemsOf(group);
    Family family = problems[0]->structure.family;
    kg::NestOp nest = problems[0]->nest;

    Schedule config;
    if (parts.size() == 1 || count < parts.size()) {
      const Schedule &part = parts[parts.size() == 1 ? 0 : count];
      // A config of one part serves a whole op, but the second launch of a split takes only `PDL`
      // from it.
      bool continues = parts.size() == 1 && !nest.getOps<kg::MergeOp>().empty();
      config = restrictTo(continues ? Family::Plain : family, part);
      // A scan has no clusters, so those are meant for another kernel.
      if (parts.size() == 1 && family == Family::Scan && config[Field::CL] > 1)
        config.set(Field::CL, std::nullopt);
      used.inherit(config);
      if (std::string unused = unusedWords(part, config); parts.size() > 1 && !unused.empty())
        return configError(formatv("{0} means nothing to kernel {1}", unused, count + 1));
    }
    ++count;

    Schedule clause;
    Location clauseLoc =
        nest.getClauseLocAttr() ? Location(nest.getClauseLocAttr()) : nest.getLoc();
    if (DictionaryAttr fields = nest.getClauseAttr())
      for (NamedAttribute field : fields) {
        auto number = dyn_cast<IntegerAttr>(field.getValue());
        Refusal refusal =
            clause.add(field.getName(), number ? std::optional(number.getInt()) : std::nullopt);
        if (!refusal.empty())
          return emitError(clauseLoc) << refusal;
      }
    Schedule given = config;
    given.inherit(restrictTo(family, clause));
    given = restrictTo(family, given);

    const Schedule *tunedPart = tunedPartFor(given);
    if (tunedPart) {
      Schedule kept = restrictTo(family, *tunedPart);
      if (std::string unused = unusedWords(*tunedPart, kept); !unused.empty())
        return tunedError(formatv("{0} means nothing to kernel {1}", unused, count));
      given.inherit(kept);
    }

    Contest contest = hold(problems, given);
    Problems next;
    std::optional<EpilogueStatistics> statistics =
        contest.best ? offerStatistics(problems, next, contest) : std::nullopt;
    if (contest.wantsAll)
      rank(contest);
    if (!contest.best && tunedPart)
      return tunedError(contest.refusal);
    if (!contest.best && !config.str().empty())
      return configError(contest.refusal);
    if (!contest.best)
      return emitError(clauseLoc) << "this schedule is impossible: " << contest.refusal;

    Schedule &schedule = *contest.best;
    if (schedule[Field::PDL] == 1)
      schedule.set(Field::PDL, std::nullopt);
    if (statistics)
      statistics->apply();
    else
      schedule.set(Field::ES, std::nullopt);
    group.setScheduleAttr(kg::ScheduleAttr::get(group.getContext(), schedule));
    if (family == Family::Chain) {
      if (schedule[Field::SK] > 1)
        splitChain(*problems[0], schedule[Field::SK]);
      return success();
    }
    if (problems[0]->structure.reducesRows())
      splitChain(*problems[0], partialsPerRow(problems[0]->structure.gemm, settings, schedule));
    else if (SmallVector<kg::ReduceOp> split = splitReductionsOf(*problems[0], schedule);
             !split.empty())
      splitBetweenLaunches(*problems[0], split, schedule[Field::SK] * schedule[Field::SP],
                           !isGemm(*schedule.kind));
    if (isGemm(*schedule.kind))
      for (const auto &problem : problems)
        problem->structure.gemm.record(problem->nest);
    return success();
  }

  ModuleOp module;
  Settings settings;
  std::vector<Schedule> parts, tuned;
  /// What some kernel has taken from the config.
  Schedule used;
  size_t count = 0;
};

struct ChooseSchedule : impl::ChooseScheduleBase<ChooseSchedule> {
  void runOnOperation() override {
    if (failed(Chooser(getOperation()).run()))
      signalPassFailure();
  }
};

} // namespace

bool canBeScheduled(ModuleOp module) {
  OwningOpRef<ModuleOp> copy = module.clone();
  IRRewriter rewriter(module.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, *copy);
  ScopedDiagnosticHandler silence(module.getContext(), [](Diagnostic &) { return success(); });
  return succeeded(Chooser(*copy).run());
}

} // namespace kgen
