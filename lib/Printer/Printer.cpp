// Prints one statement for each op.
#include "kgen/Printer/Printer.h"

#include "Prelude.h"
#include "kgen/Dialect/Kg.h"
#include "kgen/Dialect/Simt.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

/// {0} and {1} are the operands, {2} the result's type, and {3} and {4} the operands as unsigned.
const char *patternOf(Operation *op) {
  // The language's integers wrap; indices never overflow where it matters.
  bool wraps = !op->getResult(0).getType().isIndex();
  return TypeSwitch<Operation *, const char *>(op)
      .Case([&](arith::AddIOp) { return wraps ? "({2})({3} + {4})" : "{0} + {1}"; })
      .Case([&](arith::SubIOp) { return wraps ? "({2})({3} - {4})" : "{0} - {1}"; })
      .Case([&](arith::MulIOp) { return wraps ? "({2})({3} * {4})" : "{0} * {1}"; })
      .Case([](arith::DivUIOp) { return "({2})({3} / {4})"; })
      .Case([](arith::RemUIOp) { return "({2})({3} % {4})"; })
      .Case([](arith::FloorDivSIOp) { return "{0} / {1} - ({0} % {1} != 0 && ({0} ^ {1}) < 0)"; })
      .Case([](arith::ShLIOp) { return "({2})({3} << {1})"; })
      .Case([](arith::ShRSIOp) { return "{0} >> {1}"; })
      .Case([](arith::AndIOp) { return "{0} & {1}"; })
      .Case([](arith::OrIOp) { return "{0} | {1}"; })
      .Case([](arith::XOrIOp) { return "{0} ^ {1}"; })
      .Case([](arith::MinSIOp) { return "{0} < {1} ? {0} : {1}"; })
      .Case([](arith::MaxSIOp) { return "{0} > {1} ? {0} : {1}"; })
      .Case([](math::AbsIOp) { return "{0} < 0 ? ({2})(0 - {3}) : {0}"; })
      .Case([](arith::AddFOp) { return "{0} + {1}"; })
      .Case([](arith::SubFOp) { return "{0} - {1}"; })
      .Case([](arith::MulFOp) { return "{0} * {1}"; })
      .Case([](arith::DivFOp) { return "{0} / {1}"; })
      .Case([](arith::NegFOp) { return "-{0}"; })
      .Case<arith::IndexCastOp, arith::ExtSIOp, arith::ExtUIOp, arith::TruncIOp, arith::SIToFPOp,
            arith::UIToFPOp>([](auto) { return "({2}){0}"; })
      .Case([](arith::BitcastOp) { return "kg_bitcast<{2}>({0})"; })
      .Case([](arith::CmpIOp compare) {
        constexpr std::array Patterns = {"{0} == {1}", "{0} != {1}", "{0} < {1}", "{0} <= {1}",
                                         "{0} > {1}",  "{0} >= {1}", "{3} < {4}", "{3} <= {4}",
                                         "{3} > {4}",  "{3} >= {4}"};
        return Patterns[static_cast<size_t>(compare.getPredicate())];
      })
      .Case([](arith::CmpFOp compare) {
        constexpr std::array Patterns = {"false",
                                         "{0} == {1}",
                                         "{0} > {1}",
                                         "{0} >= {1}",
                                         "{0} < {1}",
                                         "{0} <= {1}",
                                         "{0} < {1} || {0} > {1}",
                                         "{0} == {0} && {1} == {1}",
                                         "!({0} < {1} || {0} > {1})",
                                         "!({0} <= {1})",
                                         "!({0} < {1})",
                                         "!({0} >= {1})",
                                         "!({0} > {1})",
                                         "{0} != {1}",
                                         "{0} != {0} || {1} != {1}",
                                         "true"};
        return Patterns[static_cast<size_t>(compare.getPredicate())];
      })
      .Default(static_cast<const char *>(nullptr));
}

/// The prelude's function for an upstream op, less its `kg_`.
StringRef functionOf(Operation *op) {
  return TypeSwitch<Operation *, StringRef>(op)
      .Case([](arith::MaximumFOp) { return "maximum"; })
      .Case([](arith::MinimumFOp) { return "minimum"; })
      .Case([](math::AbsFOp) { return "abs"; })
      .Case([](math::PowFOp) { return "pow"; })
      .Case<math::SqrtOp, math::RsqrtOp, math::ExpOp, math::LogOp, math::SinOp, math::CosOp,
            math::TanhOp, math::ErfOp, math::Exp2Op, math::Log1pOp, math::FloorOp,
            math::RoundEvenOp, math::FmaOp>([&](auto) { return op->getName().stripDialect(); })
      .Default(StringRef());
}

class Printer {
public:
  explicit Printer(func::FuncOp kernel) : kernel(kernel), wide(kernel->hasAttr(kg::WideKey)) {}

  FailureOr<std::string> print() {
    SmallVector<std::string> parameters;
    for (BlockArgument argument : kernel.getArguments())
      parameters.push_back(declare(argument));
    auto threads = kernel->getAttrOfType<IntegerAttr>(kg::ThreadsKey);
    auto resident = kernel->getAttrOfType<IntegerAttr>(simt::MinBlocksKey);
    auto waves = kernel->getAttrOfType<IntegerAttr>(simt::WavesKey);
    bool asks =
        kernel.walk([](simt::StartedEarlyOp) { return WalkResult::interrupt(); }).wasInterrupted();
    line(formatv("KG_KERNEL({0}, {1}){2} void {3}({4}{5}) {{", threads.getInt(),
                 resident ? resident.getInt() : 0,
                 waves ? formatv(" KG_WAVES({0})", waves.getInt()).str() : "", KernelName,
                 llvm::join(parameters, ", "), asks ? " KG_LAUNCH_ARGUMENT" : ""));
    if (failed(print(kernel.front())))
      return failure();
    line("}");
    return text;
  }

private:
  void line(const Twine &statement) {
    text.append(2 * depth, ' ').append(statement.str()).push_back('\n');
  }

  std::string typeOf(Value value) const {
    return value.getType().isIndex() ? (wide ? "long long" : "int") : spell(value.getType());
  }

  std::string declare(Value value) {
    std::string name = names[value] = "v" + std::to_string(declared++), type = typeOf(value);
    return type + (type.ends_with('*') ? "" : " ") + name;
  }

  std::string nameOf(Value value) const { return names.at(value); }

  std::string literal(arith::ConstantOp op) const {
    if (auto real = dyn_cast<FloatAttr>(op.getValue())) {
      APFloat value = real.getValue();
      if (!value.isFinite())
        return formatv("kg_bitcast<float>({0:x}u)", value.bitcastToAPInt().getZExtValue());
      std::array<char, 32> digits{};
      (void)snprintf(digits.data(), digits.size(), "%#.9gf", value.convertToFloat());
      return value.isNegative() ? "(" + std::string(digits.data()) + ")" : digits.data();
    }
    APInt value = cast<IntegerAttr>(op.getValue()).getValue();
    if (op.getType().isInteger(1))
      return value.isZero() ? "false" : "true";
    const char *suffix = typeOf(op) == "int" ? "" : "ll";
    // The lowest value has no literal, as its negation is out of range.
    if (value.isMinSignedValue())
      return formatv("({0}{1} - 1)", value.getSExtValue() + 1, suffix);
    return formatv(value.isNegative() ? "({0}{1})" : "{0}{1}", value.getSExtValue(), suffix);
  }

  /// Wrappers take indices as `int`.
  std::string argumentsOf(ValueRange values) const {
    return llvm::join(llvm::map_range(values,
                                      [&](Value value) {
                                        return (wide && value.getType().isIndex() ? "(int)" : "") +
                                               nameOf(value);
                                      }),
                      ", ");
  }

  /// One word of a vector. Elements that came from one word, or from two floats, stay together.
  std::string wordOf(ValueRange elements) const {
    auto first = elements[0].getDefiningOp<simt::ExtractOp>();
    if (first && first.getPosition() % elements.size() == 0 &&
        llvm::all_of(llvm::enumerate(elements), [&](auto each) {
          auto extract = each.value().template getDefiningOp<simt::ExtractOp>();
          return extract && extract.getVector() == first.getVector() &&
                 extract.getPosition() == first.getPosition() + each.index();
        }))
      return formatv("{0}.word[{1}]", nameOf(first.getVector()),
                     first.getPosition() / elements.size());
    auto low = elements.front().getDefiningOp<simt::NarrowOp>(),
         high = elements.back().getDefiningOp<simt::NarrowOp>();
    if (elements.size() == 2 && low && high)
      return formatv("kg_narrow_pair<{0}>({1}, {2})", typeOf(low), nameOf(low.getNumber()),
                     nameOf(high.getNumber()));
    return "kg_word(" + argumentsOf(elements) + ")";
  }

  std::string packOf(simt::PackOp op) const {
    size_t perWord = 32 / op.getType().getElementTypeBitWidth();
    SmallVector<std::string> words;
    for (size_t i = 0; i < op.getElements().size(); i += perWord)
      words.push_back(wordOf(op.getElements().slice(i, perWord)));
    return "{{" + llvm::join(words, ", ") + "}}";
  }

  std::string callOf(Operation *op) const {
    std::string parameter;
    if (isa<simt::NarrowOp, simt::LookUpOp>(op))
      parameter = typeOf(op->getResult(0));
    for (NamedAttribute attribute : op->getAttrs())
      if (auto number = dyn_cast<IntegerAttr>(attribute.getValue()))
        parameter = std::to_string(number.getInt());
    StringRef name = functionOf(op).empty() ? op->getName().stripDialect() : functionOf(op);
    return formatv("kg_{0}{1}({2})", name, parameter.empty() ? "" : "<" + parameter + ">",
                   argumentsOf(op->getOperands()));
  }

  /// Empty for an op that has no spelling.
  std::string expressionOf(Operation *op) const {
    auto address = [&](auto access) {
      return nameOf(access.getPointer()) + " + " + nameOf(access.getOffset());
    };
    return TypeSwitch<Operation *, std::string>(op)
        .Case([&](arith::SelectOp select) {
          return formatv("{0} ? {1} : {2}", nameOf(select.getCondition()),
                         nameOf(select.getTrueValue()), nameOf(select.getFalseValue()));
        })
        .Case([&](simt::SharedOp shared) {
          return formatv("kg_shared<{0}>({1})", spell(shared.getType().getElementType()),
                         shared.getBytes());
        })
        .Case([&](simt::AdvanceOp advance) { return address(advance); })
        .Case([&](simt::LoadOp load) {
          return formatv("kg_load<{0}>({1}, {2})", typeOf(load), address(load),
                         nameOf(load.getLive()));
        })
        .Case([&](simt::StoreOp store) {
          return formatv("kg_store({0}, {1}, {2})", address(store), nameOf(store.getValue()),
                         nameOf(store.getLive()));
        })
        .Case([&](simt::LdmatrixOp read) {
          return formatv("kg_ldmatrix<{0}, {1}>({2})", typeOf(read), read.getTranspose(),
                         nameOf(read.getPointer()));
        })
        .Case([&](simt::PackOp pack) { return packOf(pack); })
        .Case([&](simt::AsPairOp pair) {
          return formatv("kg_bitcast<{0}>({1})", typeOf(pair), nameOf(pair.getWord()));
        })
        .Case([&](simt::GetOp get) {
          return formatv("{0}[{1}]", nameOf(get.getRegisters()), get.getPosition());
        })
        .Case([&](simt::SetOp set) {
          return formatv("{0}[{1}] = {2}", nameOf(set.getRegisters()), set.getPosition(),
                         nameOf(set.getValue()));
        })
        .Case<simt::MmaOp, simt::WgmmaOp>([&](auto product) -> std::string {
          if (!MatrixInstruction::named(product.getInstruction()))
            return {};
          return formatv("{0}({1} + {2}, {3})", spellMma(op), nameOf(product.getRegisters()),
                         product.getPosition(), argumentsOf(op->getOperands().drop_front()));
        })
        .Default([&](Operation *) -> std::string {
          if (isa<simt::SimtDialect>(op->getDialect()) || !functionOf(op).empty())
            return callOf(op);
          const char *pattern = op->getNumResults() == 1 ? patternOf(op) : nullptr;
          if (!pattern)
            return {};
          Value a = op->getOperand(0), b = op->getOperands().back();
          std::string asUnsigned = typeOf(a) == "int" ? "(unsigned)" : "(unsigned long long)";
          return formatv(false, pattern, nameOf(a), nameOf(b), typeOf(op->getResult(0)),
                         asUnsigned + nameOf(a), asUnsigned + nameOf(b));
        });
  }

  LogicalResult print(scf::ForOp loop) {
    for (auto [carried, first, result] :
         llvm::zip(loop.getRegionIterArgs(), loop.getInitArgs(), loop.getResults())) {
      line(declare(carried) + " = " + nameOf(first) + ";");
      names.try_emplace(result, nameOf(carried));
    }
    std::string counter = declare(loop.getInductionVar());
    line("#pragma unroll 1");
    line(formatv("for ({0} = {1}; {2} < {3}; {2} += {4}) {{", counter, nameOf(loop.getLowerBound()),
                 nameOf(loop.getInductionVar()), nameOf(loop.getUpperBound()),
                 nameOf(loop.getStep())));
    if (failed(print(*loop.getBody())))
      return failure();
    // Distribution never passes one carried value on to another, so the order does not matter.
    for (auto [carried, next] : llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues()))
      line("  " + nameOf(carried) + " = " + nameOf(next) + ";");
    line("}");
    return success();
  }

  LogicalResult print(scf::IfOp branch) {
    for (Value result : branch.getResults())
      line(declare(result) + ";");
    line("if (" + nameOf(branch.getCondition()) + ") {");
    for (Region &region : branch->getRegions())
      for (Block &block : region) {
        if (&block != branch.thenBlock())
          line("} else {");
        if (failed(print(block)))
          return failure();
        for (auto [result, value] :
             llvm::zip(branch.getResults(), block.getTerminator()->getOperands()))
          line("  " + nameOf(result) + " = " + nameOf(value) + ";");
      }
    line("}");
    return success();
  }

  LogicalResult print(Operation *op) {
    if (auto loop = dyn_cast<scf::ForOp>(op))
      return print(loop);
    if (auto branch = dyn_cast<scf::IfOp>(op))
      return print(branch);
    if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
      names[constant] = literal(constant);
      return success();
    }
    if (auto registers = dyn_cast<simt::RegistersOp>(op)) {
      simt::RegistersType type = registers.getType();
      names[registers] = "v" + std::to_string(declared++);
      line(formatv("{0} {1}[{2}] = {{};", spell(type.getElementType()), nameOf(registers),
                   type.getCount()));
      return success();
    }
    // A pack reaches through these to their operands, and mostly does not need them.
    if (isa<simt::ExtractOp, simt::NarrowOp>(op) &&
        llvm::all_of(op->getUsers(), llvm::IsaPred<simt::PackOp>)) {
      names.try_emplace(op->getResult(0), callOf(op));
      return success();
    }
    std::string expression = expressionOf(op);
    if (expression.empty())
      return op->emitOpError("cannot be printed as GPU source");
    line((op->getNumResults() ? declare(op->getResult(0)) + " = " : "") + expression + ";");
    return success();
  }

  LogicalResult print(Block &block) {
    ++depth;
    for (Operation &op : block.without_terminator())
      if (failed(print(&op)))
        return failure();
    --depth;
    return success();
  }

  func::FuncOp kernel;
  bool wide;
  DenseMap<Value, std::string> names;
  std::string text;
  size_t depth = 0, declared = 0;
};

} // namespace

FailureOr<KernelSource> printKernel(func::FuncOp kernel, const Target &target) {
  auto shared = kernel->getAttrOfType<IntegerAttr>(simt::SharedKey);
  if (!shared || !kernel->hasAttrOfType<IntegerAttr>(kg::ThreadsKey))
    return kernel.emitOpError("is not a thread's program; run kgen-distribute first");
  FailureOr<std::string> body = Printer(kernel).print();
  if (failed(body))
    return failure();
  return KernelSource{preludeFor(kernel, target), *body, static_cast<int>(shared.getInt())};
}

} // namespace kgen
