#include "Advice.h"

#include "kgen/Schedule/Chain.h"

#include <cmath>

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

/// Below this many terms, a reduction takes microseconds under any schedule.
constexpr int64_t ManyTerms = int64_t{1} << 28;
/// Terms for each element touched, from which arithmetic and not memory is the limit.
constexpr int64_t Intense = 32;

bool isNarrow(Value value) { return storageTypeOf(value).getIntOrFloatBitWidth() < 32; }
std::string typeOf(Value value) { return std::string(nameOf(*kg::toDType(storageTypeOf(value)))); }

int64_t elementsOf(const Access &access) {
  kg::Symbols symbols(access.op);
  int64_t count = 1;
  for (kg::SizeAttr extent : access.type().getShape())
    count *= symbols.valueOf(extent);
  return count;
}

class Adviser {
public:
  Adviser(Problem &problem, Kind kind, const Settings &settings)
      : problem(problem), free(problem.free), kind(kind), settings(settings) {}

  SmallVector<Advice> run() {
    if (problem.structure.family == Family::Chain)
      onChain(problem.structure.chain);
    else if (isGemm(kind))
      onGemm(problem.structure.gemm);
    else
      onAccesses();
    for (Operation *op : problem.structure.major)
      if (auto reduce = dyn_cast<kg::ReduceOp>(op); reduce && !isGemm(kind))
        onReduction(reduce);
    return advice;
  }

private:
  void say(Operation *op, bool isSevere, const Twine &text) {
    advice.push_back({formatv("line {0}: {1}", lineOf(op->getLoc()), text.str()), isSevere});
  }

  void onChain(const Chain &chain) {
    if (kind != Kind::Mma || !settings.target.hasTensorCopy)
      return;
    Schedule schedule = *scheduleOf(problem.nest->getParentOfType<kg::GroupOp>());
    if (operandBoxes(chain, chainLayout(problem, schedule)).empty())
      say(chain.firsts[0].sum, false,
          "this chain uses mma.sync, not the faster wgmma, since TMA cannot load one of its "
          "operands. Each must be a load that is contiguous along the head and aligned to 16 "
          "bytes, and is not gathered key by key");
  }

  void onGemm(const Gemm &gemm) {
    Operation *sum = gemm.sums.front();
    Value a = gemm.a, b = gemm.b.front();
    bool isLarge = countOf(unite(problem.structure.kept, gemm.k)) >= ManyTerms &&
                   std::min(countOf(gemm.m), countOf(gemm.n)) >= Intense;
    if (kind == Kind::Fma && a.getType().isInteger() &&
        !hasNarrowInstruction(gemm, settings.target))
      return say(
          sum, isLarge,
          "this GEMM runs on FMA units, since tensor cores take integers only as i8. If "
          "both operands fit, cast them, as in i8(a[m, k]) * i8(b[k, n]); a u8 fits once 128 "
          "is taken from it");
    auto takes = [&](DType type) { return hasInstruction(type, type, settings.target); };
    if (kind == Kind::Fma && !isNarrow(a) && !isNarrow(b) && !(settings.tf32 && takes(DType::F32)))
      return say(sum, false,
                 formatv("this GEMM runs on FMA units, since its operands are f32. For tensor "
                         "cores, {0}cast both operands, as in {1}(a[m, k]) * {1}(b[k, n])",
                         takes(DType::F32) ? "pass tf32=True or " : "",
                         takes(DType::BF16) ? "bf16" : "f16"));
    if (kind == Kind::Fma && !hasNarrowInstruction(gemm, settings.target))
      return say(
          sum, isLarge,
          formatv("this GEMM runs on FMA units, since the tensor cores of {0} do not take {1} "
                  "times {2}. Cast both operands to {3}",
                  settings.target.name, typeOf(a), typeOf(b),
                  takes(DType::BF16) ? "one 16-bit type, as in T(p[m, k]) * v[k, n]"
                                     : "f16, if their values fit"));
    if (kind != Kind::Mma || !settings.target.hasTensorCopy)
      return;
    for (const auto &[operand, rows] : {std::pair{a, gemm.m}, {b, gemm.n}}) {
      std::optional<Access> load = Access::of(operand);
      if (load && (isFetchable(*load, rows, sortLike(*load, gemm.k)) ||
                   (isGathered(gemm, operand, sortLike(*load, gemm.k)) &&
                    !problem.structure.reducesRows())))
        continue;
      std::string name = load ? "'" + nameOfRoot(load->tensor) + "'" : "";
      say(sum, false,
          "this GEMM uses mma.sync, not the faster wgmma, since TMA cannot load " +
              (!load ? "an operand that is computed. With many rows, store it first"
               : load->isIrregular()
                   ? name + " at computed subscripts. A window needs one group, and contiguous "
                            "channels in multiples of 64. Gathered rows must be contiguous "
                            "along the sum, and aligned to 16 bytes"
                   : name +
                         ". Pad its rows to a multiple of 16 bytes and align it so; unless it has "
                         "16 bits, it must also be contiguous along the sum"));
    }
  }

  void onReduction(kg::ReduceOp reduce) {
    Axes swept(reduce.getAxes()), kept(free.of(reduce.getResult())), read;
    int64_t terms = countOf(unite(kept, swept)), largest = countOf(kept);
    int64_t length = countOf(swept);
    if (std::optional<int64_t> typical = typicalLengthOf(reduce, free); typical && length > 0)
      terms = terms / length * *typical, length = *typical;
    bool gathers = false, slides = false;
    SmallVector<Axes> operands;
    for (const Access &load : accessesOf(sliceOf(
             reduce.getValue().getDefiningOp() ? reduce.getValue().getDefiningOp() : reduce))) {
      largest = std::max(largest, std::min(elementsOf(load), countOf(free.of(load.subscripts))));
      read = unite(read, free.of(load.subscripts));
      for (Value subscript : load.subscripts)
        if (subscript.getDefiningOp() && !subscript.getType().isIndex()) {
          bool isData = !loadsBehind(subscript).empty();
          gathers |= isData;
          slides |= !isData && !intersect(free.of(subscript), swept).empty();
        }
      operands.push_back(free.of(load.subscripts));
    }
    // Only a sort writes a temporary at computed subscripts.
    bool sorts = llvm::any_of(accessesOf(problem.structure.stores), [](const Access &store) {
      return store.tensor.getDefiningOp<kg::AllocOp>() && store.isIrregular();
    });
    if (terms / Intense < largest || sorts)
      return;
    bool isSevere = terms >= ManyTerms;
    if (Axes unread = subtract(kept, read); countOf(unread) >= Intense)
      return say(
          reduce, isSevere,
          formatv("the work is quadratic: this reduction reads its {0} terms again for each of "
                  "{1} results. Linear time needs a sum, max or min along one axis with one bound, "
                  "as in sum(s <= t: x[s]), or a scatter written with '+='",
                  length, countOf(unread)));
    if (problem.structure.family == Family::Gemm)
      return;
    bool pairsMatrices = llvm::any_of(operands, [&](const Axes &a) {
      return llvm::any_of(operands, [&](const Axes &b) { return Gemm::fits(a, b, swept); });
    });
    if (!pairsMatrices && slides)
      return;
    if (!pairsMatrices && !gathers)
      return say(reduce, isSevere,
                 formatv("the work is quadratic: this reduction has {0} terms, though its largest "
                         "tensor has {1} elements, as when all pairs are compared. Work in blocks, "
                         "or leave this step to a framework's sort or searchsorted",
                         terms, largest));
    if (reduce.getKind() != kg::Reduction::Sum && reduce.getKind() != kg::Reduction::Mean)
      return say(reduce, isSevere,
                 "this reduction has the shape of a GEMM, but runs without tiles or tensor cores, "
                 "since only a sum of products can use them. Write it with such sums if it can be");
    const char *cause =
        !reduce.getBounds().empty()
            ? "its sum has a bound. Sum over the whole axis, and zero one operand past the bound "
              "with where(...)"
        : gathers && settings.batchInvariant
            ? "under batch_invariant, rows that pick their own operand share no tile"
        : gathers
            ? "a gathered operand changes with both the row and the column. Tiles need operands of "
              "16 bits or fewer, and more rows than experts, as in w[expert[m], n, k]"
            : "its terms are not the product of two matrices. Write them as a[m, k] * b[k, n], "
              "with brackets round the factors of each, any other scale outside the sum, and a "
              "sum of its own for each product";
    say(reduce, isSevere, Twine("this GEMM runs without tiles or tensor cores, since ") + cause);
  }

  void onAccesses() {
    Access access = largestOf(accessesOf(problem.nest));
    Axes order = access.memoryOrder();
    if (kind != Kind::Plain && !access.tensor.getDefiningOp<kg::AllocOp>() && !order.empty() &&
        countOf(order.back()) >= Intense && vectorWidth(access, order) == 1 &&
        access.type().getElementBytes() < 8)
      say(access.op, false,
          "'" + nameOfRoot(access.tensor) +
              "' is moved one element at a time. Vector accesses need it contiguous along one "
              "axis, "
              "with its address and the length of its rows multiples of 16 bytes");
  }

  Problem &problem;
  FreeAxes &free;
  Kind kind;
  const Settings &settings;
  SmallVector<Advice> advice;
};

int64_t spanOf(Value tensor) {
  auto type = cast<kg::TensorType>(tensor.getType());
  kg::Symbols symbols(tensor.getParentBlock()->getParentOp());
  int64_t elements = 1;
  for (auto [extent, stride] : llvm::zip(type.getShape(), type.getStrides())) {
    if (symbols.valueOf(extent) == 0)
      return 0;
    elements = std::max(elements, symbols.valueOf(extent) * std::abs(symbols.valueOf(stride)));
  }
  return elements * type.getElementBytes();
}

} // namespace

SmallVector<Advice> adviceFor(Problem &problem, Kind kind, const Settings &settings) {
  return Adviser(problem, kind, settings).run();
}

std::optional<Advice> adviceOnScratch(func::FuncOp function) {
  constexpr int64_t Large = int64_t{128} << 20, Times = 8;
  int64_t arguments = 0, scratch = 0;
  for (Value argument : function.getArguments())
    arguments += isa<kg::TensorType>(argument.getType()) ? spanOf(argument) : 0;
  kg::AllocOp largest;
  for (auto temporary : function.getOps<kg::AllocOp>()) {
    scratch += bytesOf(temporary);
    largest = largest && bytesOf(largest) >= bytesOf(temporary) ? largest : temporary;
  }
  if (scratch < Large || scratch / Times < arguments)
    return std::nullopt;
  return Advice{
      formatv("line {0}: {1} of this value go through memory; the plan needs {2} of "
              "workspace for {3} of arguments and results. Call the op on slices, or if the "
              "text computes the value, cast it to 16 bits",
              lineOf(largest.getLoc()), describeBytes(bytesOf(largest)), describeBytes(scratch),
              describeBytes(arguments)),
      true};
}

int64_t bytesOf(kg::AllocOp temporary) { return spanOf(temporary); }

std::string describeBytes(int64_t bytes) {
  for (auto [shift, unit] : {std::pair{30, "GiB"}, {20, "MiB"}, {10, "KiB"}})
    if (bytes >> shift)
      return formatv("{0:f1} {1}", std::ldexp(static_cast<double>(bytes), -shift), unit);
  return formatv("{0} bytes", bytes);
}

std::string nameOfRoot(Value tensor) {
  Value root = kg::rootOf(tensor);
  if (auto temporary = root.getDefiningOp<kg::AllocOp>())
    return temporary.getName().str();
  auto argument = cast<BlockArgument>(root);
  return cast<func::FuncOp>(argument.getOwner()->getParentOp())
      .getArgAttrOfType<StringAttr>(argument.getArgNumber(), kg::NameKey)
      .str();
}

unsigned lineOf(Location location) {
  auto place = location->findInstanceOf<FileLineColLoc>();
  return place ? place.getLine() : 0;
}

} // namespace kgen
