#include "kgen/Analysis/Packed.h"

#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"

#include <cmath>

using namespace mlir;

namespace kgen {
namespace {

bool dependsOn(Value value, Operation *source) {
  return value.getDefiningOp() && llvm::is_contained(sliceOf(value.getDefiningOp()), source);
}

/// A value that is made of one word, constants and the axes within a word.
class Code {
public:
  Code(const Packed &packed, Value root)
      : words(packed.words), within(packed.within), root(root),
        ops(sliceOf(root.getDefiningOp(),
                    [&](Value value) { return value == words.getResult(); })) {}

  bool isClosed() const {
    return llvm::all_of(ops, [&](Operation *op) {
      return isa<kg::AxisOp>(op) ? llvm::is_contained(within, op->getResult(0))
                                 : !isa<kg::LoadOp>(op);
    });
  }

  /// Its value for each field at point `place`, and where that field is. Empty if it has none.
  SmallVector<double> tabulate(int64_t place, int64_t &shift) {
    Type stored = words.getTensor().getType().getElementType();
    unsigned width = stored.getIntOrFloatBitWidth();
    uint32_t read = bitsRead(place);
    if (width == 8)
      read = read > 0xFF ? 0xFF : read;
    shift = llvm::countr_zero(read);
    int64_t count = llvm::bit_width(read) - shift;
    if (read == 0 || shift % 8 + count > 8)
      return {};
    SmallVector<double> table;
    for (int64_t field = 0; field < int64_t{1} << count; ++field) {
      int64_t word = field << shift;
      foldAt(place, stored.isUnsignedInteger() ? word : llvm::SignExtend64(word, width));
      if (auto real = dyn_cast_if_present<FloatAttr>(known.lookup(root)))
        table.push_back(real.getValueAsDouble());
      else if (std::optional<int64_t> integer = integerOf(root))
        table.push_back(static_cast<double>(*integer));
      else
        return {};
    }
    // Drops the bits at either end that make no difference.
    while (table.size() > 1 && llvm::equal(ArrayRef(table).take_front(table.size() / 2),
                                           ArrayRef(table).take_back(table.size() / 2)))
      table.truncate(table.size() / 2);
    for (; table.size() > 1; ++shift) {
      std::array<SmallVector<double>, 2> halves;
      for (auto [field, value] : llvm::enumerate(table))
        halves[field % 2].push_back(value);
      if (halves[0] != halves[1])
        break;
      table = halves[0];
    }
    return table;
  }

private:
  std::optional<int64_t> integerOf(Value value) const {
    auto integer = dyn_cast_if_present<IntegerAttr>(known.lookup(value));
    return integer ? std::optional(integer.getValue().getSExtValue()) : std::nullopt;
  }

  void foldAt(int64_t place, std::optional<int64_t> word) {
    known.clear();
    for (Value axis : llvm::reverse(within)) {
      known[axis] = IntegerAttr::get(axis.getType(), place % countOf(axis));
      place /= countOf(axis);
    }
    if (word)
      known[words] = IntegerAttr::get(words.getType(), *word);
    for (Operation *op : ops) {
      auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
        Attribute constant = known.lookup(operand);
        if (!constant)
          matchPattern(operand, m_Constant(&constant));
        return constant;
      });
      for (auto [operand, constant] : llvm::zip(op->getOperands(), operands))
        known[operand] = constant;
      SmallVector<OpFoldResult> folded;
      if (!llvm::is_contained(operands, nullptr) && succeeded(op->fold(operands, folded)) &&
          !folded.empty())
        known[op->getResult(0)] = isa<Value>(folded[0]) ? known.lookup(cast<Value>(folded[0]))
                                                        : cast<Attribute>(folded[0]);
    }
  }

  /// The bits of a word that may matter, from the masks and shifts on the way.
  uint32_t bitsRead(int64_t place) {
    foldAt(place, std::nullopt);
    DenseMap<Value, uint32_t> read = {{root, ~0U}};
    for (Operation *op : llvm::reverse(ops)) {
      uint32_t wanted = read.lookup(op->getResult(0));
      for (OpOperand &use : op->getOpOperands()) {
        unsigned index = use.getOperandNumber();
        std::optional<int64_t> other =
            integerOf(op->getOperand(index == 0 ? op->getNumOperands() - 1 : 0));
        uint32_t bits = wanted ? ~0U : 0;
        if (!op->getResult(0).getType().isInteger(32) || !other || op->getNumOperands() < 2)
          ;
        else if (isa<arith::AndIOp>(op))
          bits = wanted & *other;
        else if (isa<arith::OrIOp, arith::XOrIOp>(op))
          bits = wanted;
        else if (isa<arith::SelectOp>(op) && index > 0)
          bits = (index == 1) == (*other != 0) ? wanted : 0;
        else if (isa<arith::ShLIOp>(op) && index == 0)
          bits = wanted >> *other;
        else if (isa<arith::ShRSIOp>(op) && index == 0)
          bits = wanted << *other | (uint64_t{wanted} << *other >> 32 ? 1U << 31 : 0);
        read[use.get()] |= bits;
      }
    }
    return read.lookup(words);
  }

  kg::LoadOp words;
  ArrayRef<Value> within;
  Value root;
  SmallVector<Operation *> ops;
  DenseMap<Value, Attribute> known;
};

/// Fills in the field. Returns the code for each of its values, or none if that is not all that
/// the code depends on.
SmallVector<double> readField(Code code, int64_t places, Decoding &decoding) {
  if (!code.isClosed())
    return {};
  SmallVector<double> table;
  for (int64_t place = 0; place < places; ++place) {
    SmallVector<double> own = code.tabulate(place, decoding.shifts.emplace_back());
    if (own.size() < 2 || (place > 0 && own != table))
      return {};
    table = own;
  }
  decoding.bits = llvm::Log2_64(table.size());
  return table;
}

/// The integer that `value` is, or was converted from with no rounding. Null if it is neither.
Value integerIn(Value value, Ranges &ranges) {
  while (value.getType().isF32())
    if (auto round = value.getDefiningOp<kg::RoundOp>();
        round && isExactIn(round.getValue(), round.getTo(), ranges))
      value = round.getValue();
    else
      return {};
  return value;
}

/// For a `value` that is one of consecutive integers, less a zero point.
std::optional<Decoding> asIntegers(const Packed &packed, Value value, Type type,
                                   Decoding decoding) {
  Ranges ranges;
  // The limit below keeps these roundings exact.
  while (!Code(packed, value).isClosed() && value.getDefiningOp<kg::RoundOp>() &&
         llvm::is_contained({type, value.getType()}, value.getDefiningOp<kg::RoundOp>().getTo()))
    value = value.getDefiningOp()->getOperand(0);
  if (Operation *op = value.getDefiningOp();
      !Code(packed, value).isClosed() && isa<arith::SubIOp, arith::SubFOp>(op)) {
    value = op->getOperand(0), decoding.zero = integerIn(op->getOperand(1), ranges);
    if (!decoding.zero || dependsOn(decoding.zero, packed.words))
      return std::nullopt;
  }
  SmallVector<double> table = readField({packed, value}, countOf(packed.within), decoding);
  if (table.empty())
    return std::nullopt;
  decoding.flip = llvm::min_element(table) - table.begin();
  Range zero = decoding.zero ? ranges.of(decoding.zero) : Range{0, -INFINITY, 1};
  double high = *llvm::max_element(table), low = table[decoding.flip], most = std::exp2(zero.most);
  if (!(std::max(high + (zero.sign == 1 ? 0 : most), most - low) <= (type.isF16() ? 1024 : 256)))
    return std::nullopt;
  decoding.bias = static_cast<int64_t>(low);
  for (auto [field, code] : llvm::enumerate(table))
    if (code != static_cast<double>(static_cast<int64_t>(field ^ decoding.flip) + decoding.bias))
      return std::nullopt;
  return decoding;
}

/// For any other function of a field, which may read tensors such as a codebook.
std::optional<Decoding> asTable(const Packed &packed, Value value, Type type, Decoding decoding) {
  FreeAxes free;
  Value key = value;
  while (!Code(packed, key).isClosed()) {
    llvm::SetVector<Value> varying;
    for (Value operand : key.getDefiningOp()->getOperands())
      if (!isa<kg::TensorType>(operand.getType()) && !free.of(operand).empty())
        varying.insert(operand);
    if (varying.size() != 1 || !dependsOn(varying[0], packed.words))
      return std::nullopt;
    key = varying[0];
  }
  SmallVector<double> keys = readField({packed, key}, countOf(packed.within), decoding);
  if (keys.empty() || decoding.bits > 4)
    return std::nullopt;
  decoding.lookedUp = value;

  Ranges ranges;
  auto fits = [&](double code) {
    bool inexact = false;
    return APFloat(code).convert(cast<FloatType>(type).getFloatSemantics(),
                                 APFloat::rmNearestTiesToEven, &inexact) == APFloat::opOK;
  };
  if (!decoding.scale)
    return decoding;
  if (!(key == value ? llvm::all_of(keys, fits) : isExactIn(value, type, ranges)))
    decoding.isWide = true;
  else if (auto power = decoding.scale.getDefiningOp<math::Exp2Op>(); power && !decoding.addend)
    if (Value exponent = integerIn(power.getOperand(), ranges);
        exponent && exponent.getType().isInteger(32))
      decoding.exponent = exponent, decoding.scale = {}, decoding.isWide = false;
  return decoding;
}

} // namespace

std::optional<Packed> Packed::of(Value operand) {
  Operation *root = operand.getDefiningOp();
  if (Type type = storageTypeOf(operand);
      !isa_and_present<kg::RoundOp, kg::LoadOp>(root) || !(type.isF16() || type.isBF16()))
    return std::nullopt;
  FreeAxes free;
  auto sizeOf = [&](const Access &load) { return countOf(free.of(load.subscripts)); };
  // A table that the words index is not what is packed.
  SmallVector<Access> loads = llvm::filter_to_vector(loadsBehind(operand), [](const Access &load) {
    return load.type().getElementType().isInteger() && load.type().getElementBytes() <= 4 &&
           load.axes().size() >= 2;
  });
  if (loads.empty())
    return std::nullopt;
  Access words = *llvm::max_element(loads, [&](const Access &a, const Access &b) {
    return std::pair(sizeOf(a), a.axes().size()) < std::pair(sizeOf(b), b.axes().size());
  });
  Packed packed{operand, cast<kg::LoadOp>(words.op),
                subtract(free.of(operand), free.of(words.subscripts))};
  kg::SizeAttr count = extentOf(operand.getContext(), packed.within);
  int64_t bytes = words.type().getElementBytes();
  bool reduces =
      llvm::any_of(sliceOf(root, [&](Value value) { return value == packed.words.getResult(); }),
                   [&](Operation *op) {
                     return isa<kg::ReduceOp>(op) &&
                            !intersect(free.of(op->getOperands()), words.axes()).empty();
                   });
  if (reduces || !count.isStatic() || !llvm::isPowerOf2_64(count.getFactor()) ||
      count.getFactor() < bytes || count.getFactor() > 8 * bytes ||
      (isa<kg::LoadOp>(root) && !Decoding::of(packed)))
    return std::nullopt;
  return packed;
}

std::optional<Decoding> Decoding::of(const Packed &packed) {
  auto round = packed.operand.getDefiningOp<kg::RoundOp>();
  Type type = storageTypeOf(packed.operand);
  Value value = round ? round.getValue() : packed.operand;
  Decoding decoding;
  Ranges ranges;
  auto hasWords = [&](Value each) { return dependsOn(each, packed.words); };
  if (Operation *op = value.getDefiningOp();
      isa<arith::MulFOp, math::FmaOp>(op) &&
      hasWords(op->getOperand(0)) != hasWords(op->getOperand(1))) {
    unsigned side = hasWords(op->getOperand(1));
    value = op->getOperand(side), decoding.scale = op->getOperand(1 - side);
    decoding.addend = isa<math::FmaOp>(op) ? op->getOperand(2) : Value();
    if (decoding.addend && hasWords(decoding.addend))
      return std::nullopt;
    decoding.isWide = !isExactIn(decoding.scale, type, ranges) ||
                      (decoding.addend && !isExactIn(decoding.addend, type, ranges));
  }
  std::optional<Decoding> integers = asIntegers(packed, value, type, decoding);
  return integers ? integers : asTable(packed, value, type, decoding);
}

} // namespace kgen
