#include "Explain.h"

#include "Advice.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Path.h"

#include <set>

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

StringRef describe(Kind kind) {
  switch (kind) {
  case Kind::Map:
    return "elementwise";
  case Kind::Rows:
    return "reduction along rows";
  case Kind::Columns:
    return "reduction down columns";
  case Kind::Fma:
    return "GEMM on FMA units";
  case Kind::Mma:
    return "GEMM on tensor cores (mma.sync)";
  case Kind::Mfma:
    return "GEMM on matrix cores (mfma)";
  case Kind::Wmma:
    return "GEMM on matrix cores (WMMA)";
  case Kind::Wgmma:
    return "GEMM on tensor cores (wgmma with TMA)";
  case Kind::Plain:
    break;
  }
  return "one thread for each result";
}

/// Those that will be launched.
SmallVector<kg::GroupOp> kernelsOf(func::FuncOp function) {
  return llvm::filter_to_vector(function.getOps<kg::GroupOp>(), [](kg::GroupOp group) {
    FreeAxes free;
    return llvm::any_of(group.getNests(), [&](kg::NestOp nest) {
      return llvm::any_of(storesOf(nest),
                          [&](Operation *store) { return countOf(free.domainOf(store)) > 0; });
    });
  });
}

SmallVector<Advice> adviceFor(kg::GroupOp group) {
  Settings settings(group);
  Schedule schedule = *scheduleOf(group);
  Problems problems = problemsOf(group);
  SmallVector<Advice> all;
  for (auto [index, problem] : llvm::enumerate(problems))
    all.append(adviceFor(*problem, kindOf(problems, index, schedule), settings));
  return all;
}

/// Why a temporary is not kept in registers.
StringRef reasonFor(kg::AllocOp temporary) {
  if (auto reason = temporary->getAttrOfType<StringAttr>(kg::ReasonKey))
    return reason;
  if (llvm::any_of(temporary->getUsers(), llvm::IsaPred<kg::ViewOp>))
    return "it is read through other axes than it is written through";
  return "it is read at computed subscripts, or after a partial write to an inout tensor";
}

class Explainer {
public:
  Explainer(const Op &op, func::FuncOp function)
      : op(op), function(function), kernels(kernelsOf(function)) {}

  std::string run() {
    out << formatv("{0} for {1}: {2} kernel{3}\n", op.name(), Settings(function).target.name,
                   kernels.size(), kernels.size() == 1 ? "" : "s");
    for (auto [index, group] : llvm::enumerate(kernels)) {
      Schedule schedule = *scheduleOf(group);
      Family family = problemsOf(group)[0]->structure.family;
      out << formatv("\nkernel {0}: {1}{2}\n  schedule: {3}\n", index + 1,
                     family == Family::Chain  ? "chained "
                     : family == Family::Scan ? "running "
                                              : "",
                     describe(*schedule.kind), schedule.str());
      printStatements(group);
      printTensors(group);
      for (const Advice &advice : adviceFor(group))
        out << "  to be faster, " << advice.text << ".\n";
    }
    if (std::optional<Advice> advice = adviceOnScratch(function))
      out << "\nto need less memory, " << advice->text << ".\n";
    return text;
  }

private:
  void printStatements(kg::GroupOp group) {
    std::set<std::pair<std::string, unsigned>> lines;
    group.walk([&](Operation *each) {
      auto place = each->getLoc()->findInstanceOf<FileLineColLoc>();
      // Constants and axes are shared between statements.
      if (place && each->getNumOperands() > 0 && !isa<kg::LoadOp>(each))
        lines.emplace(place.getFilename().str(), place.getLine());
    });
    for (const auto &[path, line] : lines)
      out << formatv("  {0}:{1}: {2}\n", llvm::sys::path::filename(path), line,
                     StringRef(sourceLine(op, path, static_cast<int>(line))).trim());
  }

  void printTensors(kg::GroupOp group) {
    llvm::SetVector<Value> read, written;
    group.walk([&](Operation *each) {
      for (Value operand : each->getOperands())
        if (isa<kg::TensorType>(operand.getType()))
          (each->getNumResults() ? read : written).insert(kg::rootOf(operand));
    });
    for (auto [verb, tensors] : {std::pair{"reads", &read}, {"writes", &written}}) {
      SmallVector<std::string> names;
      for (Value tensor : *tensors)
        if (!tensor.getDefiningOp())
          names.push_back(nameOfRoot(tensor));
      if (!names.empty())
        out << formatv("  {0}: {1}\n", verb, llvm::join(names, ", "));
    }
    // The fields of one reduction's state share a line.
    llvm::MapVector<std::string, int64_t, std::map<std::string, unsigned>> passed;
    for (Value tensor : written)
      if (auto temporary = tensor.getDefiningOp<kg::AllocOp>())
        passed[formatv("from line {0} to kernel {1}: {2}", lineOf(temporary.getLoc()),
                       readersOf(temporary), reasonFor(temporary))] += bytesOf(temporary);
    for (const auto &[where, bytes] : passed)
      out << formatv("  passes {0} {1}\n", describeBytes(bytes), where);
  }

  std::string readersOf(Value temporary) {
    SmallVector<std::string> numbers;
    for (auto [index, group] : llvm::enumerate(kernels))
      if (group
              .walk([&](Operation *each) {
                bool reads = each->getNumResults() > 0 &&
                             llvm::any_of(each->getOperands(),
                                          [&](Value v) { return kg::rootOf(v) == temporary; });
                return reads ? WalkResult::interrupt() : WalkResult::advance();
              })
              .wasInterrupted())
        numbers.push_back(std::to_string(index + 1));
    return llvm::join(numbers, ", ");
  }

  const Op &op;
  func::FuncOp function;
  SmallVector<kg::GroupOp> kernels;
  std::string text;
  llvm::raw_string_ostream out{text};
};

} // namespace

std::string explain(const Op &op, func::FuncOp function) { return Explainer(op, function).run(); }

std::string warningFor(const Op &op, func::FuncOp function) {
  SmallVector<Advice> all;
  for (kg::GroupOp group : kernelsOf(function))
    all.append(adviceFor(group));
  if (std::optional<Advice> advice = adviceOnScratch(function))
    all.push_back(*advice);
  std::string text;
  for (const Advice &advice : all)
    if (advice.isSevere && !StringRef(text).contains(advice.text))
      text += (text.empty() ? op.name() + " will be slow; " : "; also ") + advice.text;
  return text.empty() ? text : text + ". plan.explain() describes each kernel";
}

} // namespace kgen
