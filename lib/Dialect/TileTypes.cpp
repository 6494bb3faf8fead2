// The tile dialect's layout attribute and types.
#include "kgen/Dialect/Tile.h"

#include "mlir/IR/DialectImplementation.h"

using namespace mlir;

llvm::hash_code kgen::hash_value(const TileLayout &layout) {
  llvm::hash_code code =
      llvm::hash_combine(layout.swizzle.unit, layout.swizzle.period, layout.swizzle.count);
  for (const TileLayout::Digit &digit : layout.digits)
    code = llvm::hash_combine(code, digit.source, digit.dimension, digit.radix, digit.stride);
  return code;
}

#include "kgen/TileDialect.cpp.inc"
#include "kgen/TileEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "kgen/TileAttrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/TileTypes.cpp.inc"

namespace kgen::tile {
namespace {

constexpr std::array<StringRef, 5> SourceNames = {"register", "lane", "warp", "thread", "address"};
constexpr std::array<StringRef, 3> DimensionNames = {"rows", "columns", "copies"};
constexpr int64_t LongestSide = 1 << 16;

/// Names keep the ops of a tile program on one line each.
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;
  AliasResult getAlias(Attribute attribute, raw_ostream &out) const override {
    if (!isa<LayoutAttr>(attribute))
      return AliasResult::NoAlias;
    out << "layout";
    return AliasResult::FinalAlias;
  }
  AliasResult getAlias(Type type, raw_ostream &out) const override {
    if (!isa<SharedType, RegistersType>(type))
      return AliasResult::NoAlias;
    out << (isa<SharedType>(type) ? "shared" : "registers");
    return AliasResult::FinalAlias;
  }
};

ParseResult parseCount(AsmParser &parser, int64_t &count) {
  if (parser.parseInteger(count))
    return failure();
  return count >= 1 && count <= LongestSide ? success()
                                            : parser.emitError(parser.getCurrentLocation())
                                                  << "expected a number from 1 to " << LongestSide;
}

ParseResult parseName(AsmParser &parser, ArrayRef<StringRef> names, size_t &index) {
  StringRef word;
  if (parser.parseKeyword(&word))
    return failure();
  index = llvm::find(names, word) - names.begin();
  return index < names.size()
             ? success()
             : parser.emitError(parser.getCurrentLocation()) << "expected one of " << names;
}

LogicalResult verifyTile(function_ref<InFlightDiagnostic()> error, int64_t rows, int64_t columns,
                         Type element, LayoutAttr layout, bool isShared) {
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > LongestSide || !kg::toDType(element))
    return error() << "a tile needs from 1 to " << LongestSide
                   << " rows and columns of a tensor's element type";
  if (!layout)
    return success();
  const auto &[digits, swizzle] = layout.getValue();
  if (!layout.getValue().covers(rows, columns))
    return error() << "the layout does not reach each of " << rows << " x " << columns
                   << " positions once";
  if (llvm::any_of(digits,
                   [&](const TileLayout::Digit &digit) {
                     return (digit.source == TileLayout::Address) != isShared ||
                            (isShared && digit.dimension == TileLayout::Neither);
                   }) ||
      (isShared ? digits.empty() : swizzle.count > 1))
    return error() << "addresses and swizzles are for shared memory, and nothing else is";
  if (!llvm::all_of(std::array{swizzle.unit, swizzle.period, swizzle.count}, llvm::isPowerOf2_64) ||
      swizzle.unit * swizzle.count > swizzle.period)
    return error() << "a swizzle needs powers of two, and a period of at least unit * count";
  return success();
}

} // namespace

void TileDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "kgen/TileOps.cpp.inc"
      >();
  addAttributes<LayoutAttr>();
  addTypes<SharedType, RegistersType, RingType>();
  addInterfaces<Aliases>();
}

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  TileLayout layout;
  auto parsePart = [&]() -> ParseResult {
    if (succeeded(parser.parseOptionalKeyword("swizzle"))) {
      auto &[unit, period, count] = layout.swizzle;
      return failure(parseCount(parser, count) || parser.parseKeyword("of") ||
                     parseCount(parser, unit) || parser.parseKeyword("every") ||
                     parseCount(parser, period));
    }
    size_t source = 0;
    return failure(
        parseName(parser, SourceNames, source) ||
        parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&]() -> ParseResult {
          size_t dimension = 0;
          int64_t radix = 1, stride = 1;
          if (parseCount(parser, radix) || parseName(parser, DimensionNames, dimension) ||
              (dimension != TileLayout::Neither &&
               (parser.parseKeyword("by") || parseCount(parser, stride))))
            return failure();
          layout.add(static_cast<TileLayout::Source>(source),
                     static_cast<TileLayout::Dimension>(dimension), radix, stride);
          return success();
        }));
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater, parsePart))
    return {};
  return get(parser.getContext(), layout);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  const auto &[digits, swizzle] = getValue();
  printer << "<";
  for (auto [index, digit] : llvm::enumerate(digits)) {
    if (index == 0 || digits[index - 1].source != digit.source)
      printer << (index ? "], " : "") << SourceNames[digit.source] << " [";
    else
      printer << ", ";
    printer << digit.radix << " " << DimensionNames[digit.dimension];
    if (digit.dimension != TileLayout::Neither)
      printer << " by " << digit.stride;
  }
  printer << (digits.empty() ? "" : "]");
  if (swizzle.count > 1)
    printer << ", swizzle " << swizzle.count << " of " << swizzle.unit << " every "
            << swizzle.period;
  printer << ">";
}

LogicalResult SharedType::verify(function_ref<InFlightDiagnostic()> error, int64_t rows,
                                 int64_t columns, Type element, LayoutAttr layout) {
  return verifyTile(error, rows, columns, element, layout, /*isShared=*/true);
}

LogicalResult RegistersType::verify(function_ref<InFlightDiagnostic()> error, int64_t rows,
                                    int64_t columns, Type element, LayoutAttr layout) {
  return verifyTile(error, rows, columns, element, layout, /*isShared=*/false);
}

std::array<kg::Role, 2> rolesOf(Side side) {
  using enum kg::Role;
  constexpr std::array<std::array<kg::Role, 2>, 7> Roles = {
      {{M, K}, {N, K}, {M, N}, {M, D}, {K, N}, {K, D}, {D, K}}};
  return Roles[static_cast<size_t>(side)];
}

Side sideWith(kg::Role rows, kg::Role columns) {
  uint32_t side = 0;
  while (rolesOf(static_cast<Side>(side)) != std::array{rows, columns})
    ++side;
  return static_cast<Side>(side);
}

const TileLayout &layoutOf(Value tile) {
  auto shared = dyn_cast<SharedType>(tile.getType());
  return (shared ? shared.getLayout() : cast<RegistersType>(tile.getType()).getLayout()).getValue();
}

TileLayout::Dimension contiguousDimensionOf(Value buffer) {
  return layoutOf(buffer).digits.front().dimension;
}

int64_t bytesOf(SharedType type) {
  return type.getRows() * type.getColumns() * type.getElementType().getIntOrFloatBitWidth() / 8;
}

} // namespace kgen::tile
