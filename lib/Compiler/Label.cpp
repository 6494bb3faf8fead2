#include "Label.h"

#include "kgen/Dialect/Kg.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kgen {
namespace {

constexpr size_t MostCharacters = 180, MostOfName = 40;

/// The sizes, and after a "p" the order of the axes in memory if that is not row-major.
std::string describe(kg::TensorType type) {
  SmallVector<std::string> sizes;
  SmallVector<size_t> order;
  for (auto [axis, size] : llvm::enumerate(type.getShape())) {
    sizes.push_back(size.isStatic() ? std::to_string(size.getFactor())
                                    : size.getSymbols().front().str());
    if (!size.is(1) && !type.getStrides()[axis].is(0))
      order.push_back(axis);
  }
  auto outer = [&](size_t a, size_t b) {
    kg::SizeAttr x = type.getStrides()[a], y = type.getStrides()[b];
    return std::pair(x.getSymbols().size(), x.getFactor()) >
           std::pair(y.getSymbols().size(), y.getFactor());
  };
  std::string text =
      std::string(nameOf(*kg::toDType(type.getElementType()))) + "." + llvm::join(sizes, "x");
  if (!llvm::is_sorted(order, outer)) {
    llvm::stable_sort(order, outer);
    text += ".p";
    for (size_t axis : order)
      text += std::to_string(axis);
  }
  return text;
}

} // namespace

std::string labelOf(StringRef op, func::FuncOp kernel, StringRef target, StringRef config) {
  std::string label = op.take_front(MostOfName).str(), end = ("-" + target + "-" + config).str();
  for (Type type : kernel.getArgumentTypes())
    if (auto tensor = dyn_cast<kg::TensorType>(type))
      label += "-" + describe(tensor);
  label.resize(std::min(label.size(), MostCharacters - end.size()));
  label += end;
  llvm::transform(label, label.begin(),
                  [](char c) { return llvm::isAlnum(c) || c == '-' || c == '.' ? c : '_'; });
  return label;
}

} // namespace kgen
