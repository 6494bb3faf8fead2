// The kg dialect's registration, types and attributes.
#include "kgen/Dialect/Kg.h"
#include "kgen/Support/AllDTypes.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

llvm::hash_code kgen::hash_value(const Schedule &schedule) {
  return llvm::hash_value(schedule.str());
}

#include "kgen/KgDialect.cpp.inc"
#include "kgen/KgEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "kgen/KgAttrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/KgTypes.cpp.inc"

namespace kgen::kg {
namespace {

/// Prints tensor types once, at the top of a file, so that loads and stores stay short.
struct TensorAliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;
  AliasResult getAlias(Type type, raw_ostream &os) const override {
    if (auto map = dyn_cast<TensorMapType>(type);
        !isa<TensorType>(type) && (!map || map.getSides().empty()))
      return AliasResult::NoAlias;
    os << (isa<TensorType>(type) ? "tensor" : "map");
    return AliasResult::FinalAlias;
  }
};

ParseResult parseSize(AsmParser &parser, SizeAttr &size) {
  int64_t factor = 1;
  SmallVector<StringAttr> symbols;
  do {
    int64_t number = 0;
    std::string name;
    if (OptionalParseResult parsed = parser.parseOptionalInteger(number); parsed.has_value()) {
      if (failed(*parsed))
        return failure();
      factor *= number;
    } else if (parser.parseKeywordOrString(&name)) {
      return failure();
    } else {
      symbols.push_back(parser.getBuilder().getStringAttr(name));
    }
  } while (succeeded(parser.parseOptionalStar()));
  size = SizeAttr::get(parser.getContext(), factor, symbols);
  return success();
}

void printSize(AsmPrinter &printer, SizeAttr size) {
  if (size.isStatic() || size.getFactor() != 1)
    printer << size.getFactor() << (size.isStatic() ? "" : " * ");
  llvm::interleave(
      size.getSymbols(), [&](StringAttr name) { printer.printKeywordOrString(name); },
      [&] { printer << " * "; });
}

ParseResult parseSizes(AsmParser &parser, SmallVectorImpl<SizeAttr> &sizes) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                        [&] { return parseSize(parser, sizes.emplace_back()); });
}

void printSizes(AsmPrinter &printer, ArrayRef<SizeAttr> sizes) {
  printer << '[';
  llvm::interleaveComma(sizes, printer, [&](SizeAttr size) { printSize(printer, size); });
  printer << ']';
}

} // namespace

void KgDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "kgen/KgOps.cpp.inc"
      >();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "kgen/KgAttrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "kgen/KgTypes.cpp.inc"
      >();
  addInterfaces<TensorAliases>();
}

Operation *KgDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                          Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

SizeAttr SizeAttr::get(MLIRContext *context, int64_t factor, ArrayRef<StringAttr> symbols) {
  SmallVector<StringAttr> sorted(factor ? symbols : ArrayRef<StringAttr>());
  llvm::sort(sorted, [](StringAttr a, StringAttr b) { return a.strref() < b.strref(); });
  return Base::get(context, factor, sorted);
}

SizeAttr SizeAttr::operator*(SizeAttr other) const {
  SmallVector<StringAttr> symbols(getSymbols());
  llvm::append_range(symbols, other.getSymbols());
  return get(getContext(), getFactor() * other.getFactor(), symbols);
}

SizeAttr SizeAttr::operator*(int64_t other) const {
  return get(getContext(), getFactor() * other, getSymbols());
}

Attribute SizeAttr::parse(AsmParser &parser, Type) {
  SizeAttr size;
  if (parser.parseLess() || parseSize(parser, size) || parser.parseGreater())
    return {};
  return size;
}

void SizeAttr::print(AsmPrinter &printer) const {
  printer << '<';
  printSize(printer, *this);
  printer << '>';
}

Attribute ScheduleAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  std::string text;
  if (parser.parseLess() || parser.parseKeywordOrString(&text) || parser.parseGreater())
    return {};
  Schedule schedule;
  if (Refusal refusal = schedule.parse(text); !refusal.empty()) {
    parser.emitError(loc, refusal);
    return {};
  }
  return get(parser.getContext(), schedule);
}

void ScheduleAttr::print(AsmPrinter &printer) const { printer << '<' << getValue().str() << '>'; }

Type TensorMapType::parse(AsmParser &parser) {
  constexpr int64_t LongestSide = 256;
  SmallVector<SideAttr> sides;
  auto parseSide = [&]() -> ParseResult {
    SMLoc loc = parser.getCurrentLocation();
    StringRef word;
    int64_t length = 0;
    SizeAttr extent, inner = SizeAttr::get(parser.getContext(), 1);
    if (parser.parseKeyword(&word) || parser.parseInteger(length) || parser.parseKeyword("of") ||
        parseSize(parser, extent) ||
        (succeeded(parser.parseOptionalKeyword("by")) && parseSize(parser, inner)))
      return failure();
    std::optional<Role> role = symbolizeRole(word);
    if (!role || (*role < Role::Batch && role != Role::Parallel) || length < 1 ||
        length > LongestSide)
      return parser.emitError(loc)
             << "expected batch, m, n, k, d or parallel, and a length from 1 to " << LongestSide;
    bool wraps = succeeded(parser.parseOptionalKeyword("wraps"));
    int64_t place = 0, lower = 0, step = 0;
    if (succeeded(parser.parseOptionalKeyword("window")) &&
        (parser.parseInteger(place) || parser.parseKeyword("from") || parser.parseInteger(lower) ||
         parser.parseKeyword("step") || parser.parseInteger(step)))
      return failure();
    sides.push_back(SideAttr::get(parser.getContext(), *role, length, extent, inner, wraps, place,
                                  lower, step));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::OptionalLessGreater, parseSide))
    return {};
  return get(parser.getContext(), sides);
}

void TensorMapType::print(AsmPrinter &printer) const {
  if (getSides().empty())
    return;
  printer << '<';
  llvm::interleaveComma(getSides(), printer, [&](SideAttr side) {
    printer << stringifyRole(side.getRole()) << ' ' << side.getLength() << " of ";
    printSize(printer, side.getExtent());
    if (!side.getInner().is(1))
      printSize(printer << " by ", side.getInner());
    printer << (side.getWraps() ? " wraps" : "");
    if (side.isWindow())
      printer << " window " << side.getPlace() << " from " << side.getLower() << " step "
              << side.getStep();
  });
  printer << '>';
}

int64_t TensorMapType::lengthAlong(Role role) const {
  int64_t length = 1;
  for (SideAttr side : getSides())
    length *= side.getRole() == role ? side.getLength() : 1;
  return length;
}

Type TensorType::parse(AsmParser &parser) {
  SMLoc loc = parser.getCurrentLocation();
  Type element;
  SmallVector<SizeAttr> shape, strides;
  int64_t alignment = 0;
  if (parser.parseLess() || parser.parseType(element) || parseSizes(parser, shape) ||
      parser.parseKeyword("strides") || parseSizes(parser, strides) ||
      parser.parseKeyword("align") || parser.parseInteger(alignment) || parser.parseGreater())
    return {};
  return parser.getChecked<TensorType>(loc, parser.getContext(), element, shape, strides,
                                       alignment);
}

void TensorType::print(AsmPrinter &printer) const {
  printer << '<' << getElementType();
  printSizes(printer, getShape());
  printer << " strides ";
  printSizes(printer, getStrides());
  printer << " align " << getAlignment() << '>';
}

LogicalResult TensorType::verify(function_ref<InFlightDiagnostic()> emitError, Type elementType,
                                 ArrayRef<SizeAttr> shape, ArrayRef<SizeAttr> strides,
                                 int64_t alignment) {
  if (!toDType(elementType))
    return emitError() << "a tensor cannot hold " << elementType;
  if (shape.size() != strides.size())
    return emitError() << "has " << shape.size() << " sizes but " << strides.size() << " strides";
  if (!llvm::isPowerOf2_64(alignment) || alignment > 16)
    return emitError() << "alignment must be 1, 2, 4, 8 or 16, not " << alignment;
  return success();
}

TensorType TensorType::getDense(Type elementType, ArrayRef<SizeAttr> shape) {
  MLIRContext *context = elementType.getContext();
  SmallVector<SizeAttr> strides(shape.size());
  SizeAttr stride = SizeAttr::get(context, 1);
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = stride;
    stride = stride * shape[i];
  }
  return get(context, elementType, shape, strides, 16);
}

Type toType(MLIRContext *context, DType type) {
  switch (type) {
  case DType::F32:
    return Float32Type::get(context);
  case DType::F16:
    return Float16Type::get(context);
  case DType::BF16:
    return BFloat16Type::get(context);
  case DType::F8E4M3:
    return Float8E4M3FNType::get(context);
  case DType::F8E5M2:
    return Float8E5M2Type::get(context);
  case DType::F8E4M3Fnuz:
    return Float8E4M3FNUZType::get(context);
  case DType::F8E5M2Fnuz:
    return Float8E5M2FNUZType::get(context);
  case DType::I8:
  case DType::I32:
  case DType::I64:
    return IntegerType::get(context, 8 * bytesOf(type));
  // The front end turns a bool into its byte and back.
  case DType::U8:
  case DType::Bool:
    return IntegerType::get(context, 8, IntegerType::Unsigned);
  }
  llvm_unreachable("unknown element type");
}

std::optional<DType> toDType(Type type) {
  for (DType candidate : AllDTypes)
    if (toType(type.getContext(), candidate) == type)
      return candidate;
  return std::nullopt;
}

std::pair<int64_t, int64_t> limitsOf(Type integer) {
  unsigned bits = integer.getIntOrFloatBitWidth();
  if (integer.isUnsignedInteger())
    return {0, static_cast<int64_t>(llvm::maxUIntN(bits))};
  return {llvm::minIntN(bits), llvm::maxIntN(bits)};
}

Type computeType(Type storage) {
  if (isa<FloatType>(storage))
    return Float32Type::get(storage.getContext());
  return storage.isInteger(64) ? storage : IntegerType::get(storage.getContext(), 32);
}

SmallVector<Type> stateOf(Reduction kind, Type operand) {
  switch (kind) {
  case Reduction::Mean: // The count and the mean.
    return {operand, operand};
  case Reduction::Var: // Those, and the sum of squared deviations.
    return {operand, operand, operand};
  case Reduction::ArgMax: // The largest value and its place.
    return {operand, IntegerType::get(operand.getContext(), 32)};
  default:
    return {operand};
  }
}

Target targetOf(Operation *op) {
  auto module = isa<ModuleOp>(op) ? cast<ModuleOp>(op) : op->getParentOfType<ModuleOp>();
  auto name = module->getAttrOfType<StringAttr>(TargetKey);
  Target target = lookupTarget(name ? name.strref() : DefaultTarget);
  for (auto [key, figure] : CardFigures)
    if (auto count = module->getAttrOfType<IntegerAttr>(StringRef(key)))
      target.*figure = static_cast<int>(count.getInt());
  return target;
}

Symbols::Symbols(Operation *op) {
  for (; op && !table; op = op->getParentOp())
    table = op->getAttrOfType<DictionaryAttr>(SymbolsKey);
}

SymbolAttr Symbols::lookup(StringAttr name) const {
  return table ? table.getAs<SymbolAttr>(name) : SymbolAttr();
}

int64_t Symbols::valueOf(SizeAttr size) const {
  int64_t value = size.getFactor();
  for (StringAttr name : size.getSymbols())
    value *= lookup(name).getValue();
  return value;
}

int64_t Symbols::multipleOf(SizeAttr size) const {
  int64_t multiple = std::abs(size.getFactor());
  for (StringAttr name : size.getSymbols())
    multiple *= lookup(name).getMultiple();
  return multiple;
}

} // namespace kgen::kg
