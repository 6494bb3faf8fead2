// A pair of integer codes takes three instructions. One moves each field's byte to its half of a
// word. The next masks the fields, and sets the exponent at which a unit in the last place is 1.
// The third, an FMA, undoes that exponent and the field's place in its byte, and subtracts the zero
// point. Which byte and which bits depend only on the lane, so those operands are made before the
// loop.
#include "Decoder.h"

#include "kgen/Lowering/Scalars.h"

#include <cmath>

using namespace mlir;

namespace kgen {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

Decoder::Decoder(Kernel &kernel, const PackedTile &tile, StepValues &values, Index warp)
    : kernel(kernel), b(kernel.b), tile(tile), values(values), warp(warp),
      type(storageTypeOf(tile.packed.operand)), decoding(Decoding::of(tile.packed)) {
  if (decoding && decoding->exponent)
    values.finishWith(decoding->exponent, [this](Value exponent) { return factorsOf(exponent); });
}

SmallVector<Site> Decoder::sitesOf(tile::DecodeOp op) {
  const TileLayout &layout = tile::layoutOf(op.getResult());
  Place own = layout.positionOf(Warp, warp) + layout.positionOf(Lane, kernel.thread % kernel.lanes);
  return llvm::map_to_vector(llvm::seq(layout.sizeOf(Register)), [&](int64_t reg) {
    Shift fixed = layout.positionOf(Register, reg);
    return Site{{own[Rows], b.index(0), own[Columns]},
                {fixed[Rows], 0, fixed[Columns] + static_cast<int64_t>(op.getColumn())}};
  });
}

void Decoder::expect(tile::DecodeOp op) {
  values.expect(op.getValue(), kg::LoadOp(tile.packed.words), sitesOf(op));
}

Decoder::Bits Decoder::read(tile::DecodeOp op, Index stage, const Site &site) {
  SharedTile from(b, op.getBuffer());
  Place own = {site.own[0], site.own[2]};
  Shift fixed = {site.fixed[0], site.fixed[2]};
  size_t along = tile.dim == MDim ? Rows : Columns;
  auto [ownWord, ownPlace] = tile.split(own[along]);
  auto [fixedWord, fixedPlace] = tile.split(fixed[along]);
  own[along] = ownWord, fixed[along] = fixedWord;

  int64_t perWord = 4 / from.bytes;
  Index &ownRun = own[from.contiguous];
  int64_t &fixedRun = fixed[from.contiguous];
  Index start = (ownRun % perWord + fixedRun % perWord) * (8 * from.bytes);
  ownRun = ownRun / perWord * perWord, fixedRun -= fixedRun % perWord;
  auto [base, offset] = from.wordAt(stage, own, fixed);
  Value &word = words[{base, offset.base, offset.offset}];
  if (!word || !b.isInScope(word))
    word = b.load(base, offset, b.boolean(true));
  if (!decoding)
    return {word, start};

  Index place = ownPlace + fixedPlace, shift = b.index(decoding->shifts[0]);
  for (auto [index, other] : llvm::drop_begin(llvm::enumerate(decoding->shifts)))
    shift = b.index(
        b.select(b.equal(place, b.index(static_cast<int64_t>(index))), b.index(other), shift));
  return {word, start + shift};
}

Value Decoder::integer(Index value) {
  return b.pure<arith::IndexCastOp>(b.getI32Type(), Value(value));
}

Value Decoder::decodeOne(Bits bits, const Site &site) {
  kg::LoadOp load = tile.packed.words;
  Type stored = load.getTensor().getType().getElementType();
  Value word = b.pure<arith::ShRSIOp>(bits.word, integer(bits.start));
  if (stored != word.getType())
    word = widen(b, b.pure<simt::NarrowOp>(stored, word));
  return narrow(b, values.at(tile.packed.operand, site, load, word), type);
}

Value Decoder::pairOf(function_ref<Value(size_t)> element) {
  std::array halves = {narrow(b, element(0), type), narrow(b, element(1), type)};
  return b.pure<simt::PackOp>(VectorType::get(2, type), halves);
}

Value Decoder::times(Value pair, Value factors) {
  return b.pure<simt::PairFmaOp>(pair, factors, pairOf([&](size_t) { return real(-0.0); }));
}

// The low half is the factor that scales a 4-bit float's bits to its code times 2^exponent. Where
// that would overflow, the high half has the rest of the exponent, and elsewhere 0.
Value Decoder::factorsOf(Value exponent) {
  int64_t top = type.isF16() ? 15 : 127, unit = type.isF16() ? 1 << 10 : 1 << 7;
  auto number = [&](int64_t value) { return integer(b.index(value)); };
  auto clamp = [&](Value value, int64_t low, int64_t high) {
    return b.pure<arith::MinSIOp>(b.pure<arith::MaxSIOp>(value, number(low)), number(high));
  };
  Value total = b.pure<arith::AddIOp>(clamp(exponent, 2 - 2 * top, 128), number(top - 1));
  Value first = b.pure<arith::MinSIOp>(total, number(top));
  return b.pure<arith::OrIOp>(
      b.pure<arith::MulIOp>(b.pure<arith::AddIOp>(first, number(top)), number(unit)),
      b.pure<arith::ShLIOp>(b.pure<arith::SubIOp>(total, first), number(16)));
}

Builder::Values Decoder::applyLargeExponents(ArrayRef<Value> pairs, ArrayRef<Site> sites) {
  auto number = [&](int64_t value) { return integer(b.index(value)); };
  auto factors =
      llvm::map_to_vector(sites, [&](const Site &site) { return values.finishedAt(site); });
  Value any = number(0);
  for (Value each : llvm::SetVector<Value>(factors.begin(), factors.end()))
    any = b.pure<arith::OrIOp>(any, each);
  return b.replaceIf(
      b.pure<arith::CmpIOp>(arith::CmpIPredicate::sgt, any, number(0xFFFF)), pairs, [&] {
        Builder::Values scaled;
        for (size_t first = 0; first < sites.size(); first += 2)
          scaled.push_back(pairOf([&](size_t i) {
            Value power = b.pure<arith::AddIOp>(
                b.pure<arith::ShRSIOp>(factors[first + i], number(16)), number(127));
            return b.pure<arith::MulFOp>(
                widen(b, b.pure<simt::ExtractOp>(type, pairs[first / 2], static_cast<int64_t>(i))),
                b.pure<arith::BitcastOp>(b.getF32Type(), b.pure<arith::ShLIOp>(power, number(23))));
          }));
        return scaled;
      });
}

/// The bytes that hold the fields, as byte `place` of each half.
Value Decoder::bytesOf(std::array<Bits, 2> bits, int64_t place) {
  Index selector = (bits[0].start / 8 + (bits[1].start / 8 + 4) * 256) * (place ? 16 : 1);
  return b.pure<simt::PermuteOp>(bits[0].word, bits[1].word, integer(selector));
}

// bf16 has too few bits for a byte beside a leading 1, but its subnormals are a byte's integers
// too.
Value Decoder::integersIn(std::array<Bits, 2> bits, std::array<Site, 2> sites) {
  constexpr int64_t Exponent = 0x64006400, Lift = 126, Unit = -133;
  auto inBoth = [&](int64_t field) {
    auto at = [&](Index start) {
      return b.pure<arith::ShLIOp>(integer(b.index(field)), integer(start));
    };
    return b.pure<arith::OrIOp>(at(bits[0].start % 8), at(bits[1].start % 8 + 16));
  };
  Value fields = b.pure<arith::AndIOp>(bytesOf(bits, 0), inBoth((1 << decoding->bits) - 1));
  fields = b.pure<arith::XOrIOp>(
      fields,
      b.pure<arith::OrIOp>(inBoth(decoding->flip), integer(b.index(type.isF16() ? Exponent : 0))));
  Value pair = b.pure<simt::AsPairOp>(VectorType::get(2, type), fields);
  if (type.isBF16())
    pair = times(pair, pairOf([&](size_t) { return real(std::exp2(Lift)); }));
  auto slopeOf = [&](size_t i) -> Value {
    Index exponent = b.index(127 - (type.isF16() ? 0 : Lift + Unit)) - bits[i].start % 8;
    return b.pure<arith::BitcastOp>(b.getF32Type(), integer(exponent * (1 << 23)));
  };
  return b.pure<simt::PairFmaOp>(
      pair, pairOf(slopeOf), pairOf([&](size_t i) {
        Value offset = real(static_cast<double>(decoding->bias));
        if (type.isF16())
          offset = b.pure<math::FmaOp>(slopeOf(i), real(-1024), offset);
        if (!decoding->zero)
          return offset;
        return b.pure<arith::SubFOp>(
            offset, narrow(b, values.at(decoding->zero, sites[i]), b.getF32Type()));
      }));
}

// The sign goes to the top, and the other bits to either side of the exponent's lower end. What
// that gives, subnormals included, differs from the code by a power of two.
Value Decoder::floatsIn(std::array<Bits, 2> bits, std::array<Site, 2> sites) {
  auto constant = [&](uint32_t value) { return integer(b.index(static_cast<int32_t>(value))); };
  auto only = [&](Value word, uint32_t mask) {
    return b.pure<arith::AndIOp>(word, constant(mask));
  };
  int64_t distance = type.isF16() ? 3 : 6;
  uint32_t signs = 0x80008000, sizes = 0x70007000 >> distance;
  Index low = bits[0].start, high = bits[1].start;
  Value moved;
  if (bits[0].word == bits[1].word && low.base == high.base && (low % 8).isConstant() &&
      low.offset / 8 == high.offset / 8) {
    // Multiplications move both fields of one byte, and spare the integer unit.
    Value byte = b.pure<simt::PermuteOp>(bits[0].word, constant(0), integer(low / 8 + 0x4440));
    uint32_t spread = 1 << (12 - low.offset % 8) | 1 << (28 - high.offset % 8);
    moved = b.pure<arith::OrIOp>(
        only(b.pure<arith::MulIOp>(byte, constant(spread)), signs),
        only(b.pure<arith::MulIOp>(byte, constant(spread >> distance)), sizes));
  } else {
    for (Bits &each : bits)
      each.word = b.pure<arith::ShLIOp>(each.word, integer(b.index(4) - each.start % 8));
    Value tops = only(bytesOf(bits, 1), 0xF000F000);
    moved = only(b.pure<arith::OrIOp>(tops, b.pure<arith::ShRSIOp>(tops, constant(distance))),
                 signs | sizes);
  }
  auto pairType = VectorType::get(2, type);
  Value pair = b.pure<simt::AsPairOp>(pairType, moved);
  if (!decoding->exponent)
    return times(pair, pairOf([&](size_t) { return real(type.isF16() ? 0x1p14 : 0x1p126); }));
  return times(pair, pairOf([&](size_t i) {
                 Value factors = b.pure<simt::AsPairOp>(pairType, values.finishedAt(sites[i]));
                 return widen(b, b.pure<simt::ExtractOp>(type, factors, 0));
               }));
}

Value Decoder::decodePair(std::array<Bits, 2> bits, std::array<Site, 2> sites) {
  Value pair = decoding->isFloat ? floatsIn(bits, sites) : integersIn(bits, sites);
  auto pairFor = [&](Value value) {
    return pairOf([&](size_t i) { return value ? values.at(value, sites[i]) : real(-0.0); });
  };
  if (!decoding->scale)
    return pair;
  if (decoding->isWide)
    return pairOf([&](size_t i) {
      return b.pure<math::FmaOp>(
          widen(b, b.pure<simt::ExtractOp>(type, pair, static_cast<int64_t>(i))),
          values.at(decoding->scale, sites[i]),
          decoding->addend ? values.at(decoding->addend, sites[i]) : real(-0.0));
    });
  return b.pure<simt::PairFmaOp>(pair, pairFor(decoding->scale), pairFor(decoding->addend));
}

SmallVector<Value> Decoder::decode(tile::DecodeOp op, Index stage) {
  SmallVector<Site> sites = sitesOf(op);
  auto bits = llvm::map_to_vector(sites, [&](const Site &site) { return read(op, stage, site); });
  SmallVector<Value> pairs, elements;
  for (size_t i = 0; i < sites.size(); i += 2)
    pairs.push_back(decoding ? decodePair({bits[i], bits[i + 1]}, {sites[i], sites[i + 1]})
                             : pairOf([&](size_t half) {
                                 return widen(b, decodeOne(bits[i + half], sites[i + half]));
                               }));
  if (decoding && decoding->exponent)
    pairs = applyLargeExponents(pairs, sites);
  for (Value pair : pairs) {
    // wgmma must not find an instruction that writes its operand after its fence.
    pair = b.emit<simt::SettleOp>(pair);
    for (int64_t half : {0, 1})
      elements.push_back(b.emit<simt::ExtractOp>(type, pair, half));
  }
  return elements;
}

} // namespace kgen
