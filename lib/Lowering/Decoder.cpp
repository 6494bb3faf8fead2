// A pair of integer codes takes three instructions. One moves each field's byte to its half of a
// word. The next masks the fields, and sets the exponent at which a unit in the last place is 1.
// The third, an FMA, undoes that exponent and the field's place in its byte, and subtracts the zero
// point. Which byte and which bits depend only on the lane, so those operands are made before the
// loop. Other codes come from a `CodeTable`.
#include "Decoder.h"

#include "CodeTable.h"
#include "kgen/Lowering/Scalars.h"

#include <cmath>

using namespace mlir;

namespace kgen {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

/// Two to any power beyond this, either way, is 0 or infinite in f32.
constexpr int64_t RareBias = 256;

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
  // In this form, it shows which fields are neighbours.
  if (decoding->lookedUp && llvm::all_of(llvm::enumerate(decoding->shifts), [&](auto each) {
        return std::cmp_equal(each.value(), decoding->shifts[0] + each.index() * decoding->bits);
      }))
    return {word, start + shift + place * decoding->bits};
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

Value Decoder::elementOf(Value pair, size_t i) {
  return widen(b, b.pure<simt::ExtractOp>(cast<VectorType>(pair.getType()).getElementType(), pair,
                                          static_cast<int64_t>(i)));
}

Value Decoder::times(Value pair, Value factors) {
  return b.pure<simt::PairFmaOp>(pair, factors, pairOf([&](size_t) { return real(-0.0); }));
}

// Two to the power in both halves, if that is a normal number. Otherwise the exponent less
// `RareBias`, which is negative.
Value Decoder::factorsOf(Value exponent) {
  int64_t top = type.isF16() ? 15 : 127, unit = type.isF16() ? 1 << 10 : 1 << 7;
  Value clamped = b.pure<arith::MinSIOp>(b.pure<arith::MaxSIOp>(exponent, integer(1 - RareBias)),
                                         integer(RareBias - 1));
  Value biased = b.pure<arith::AddIOp>(clamped, integer(top - 1));
  return b.select(
      b.pure<arith::CmpIOp>(arith::CmpIPredicate::ult, biased, integer(2 * top)),
      b.pure<arith::MulIOp>(b.pure<arith::AddIOp>(biased, integer(1)), integer(unit * 0x10001)),
      b.pure<arith::SubIOp>(clamped, integer(RareBias)));
}

Builder::Values Decoder::applyExponents(ArrayRef<Value> pairs, ArrayRef<Site> sites) {
  llvm::SetVector<Value> factors;
  for (const Site &site : sites)
    factors.insert(values.finishedAt(site));
  auto isRare = [&](Value word) {
    return b.pure<arith::CmpIOp>(arith::CmpIPredicate::slt, word, integer(0));
  };
  auto halfOf = [&](Value word, size_t i) {
    return elementOf(b.pure<simt::AsPairOp>(VectorType::get(2, type), word), i);
  };
  auto placeOf = [&](size_t i) {
    return llvm::find(factors, values.finishedAt(sites[i])) - factors.begin();
  };
  Value any = integer(0);
  for (Value each : factors)
    any = b.pure<arith::OrIOp>(any, each);
  Builder::Values usual(factors.getArrayRef());
  usual.append(pairs.begin(), pairs.end());
  // The rare way scales in f32, and leaves factors of 1.
  Builder::Values found = b.replaceIf(isRare(any), usual, [&] {
    Builder::Values rare(factors.size(), factorsOf(integer(0)));
    for (auto [index, pair] : llvm::enumerate(pairs))
      rare.push_back(pairOf([&](size_t i) {
        Value word = factors[placeOf(2 * index + i)];
        Value exponent =
            b.pure<arith::SIToFPOp>(b.getF32Type(), b.pure<arith::AddIOp>(word, integer(RareBias)));
        return b.pure<arith::MulFOp>(
            elementOf(pair, i),
            b.select(isRare(word), b.pure<math::Exp2Op>(exponent), halfOf(word, 0)));
      }));
    return rare;
  });
  Builder::Values scaled;
  for (auto [index, pair] : llvm::enumerate(ArrayRef(found).drop_front(factors.size())))
    scaled.push_back(
        times(pair, pairOf([&](size_t i) { return halfOf(found[placeOf(2 * index + i)], i); })));
  return scaled;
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

Value Decoder::lookUp(tile::DecodeOp op, std::array<Bits, 2> bits) {
  CodeTable table(kernel, op, tile.packed, *decoding);
  int64_t width = decoding->bits;
  auto field = [&](Bits from, int64_t count) {
    return b.pure<arith::AndIOp>(b.pure<arith::ShRSIOp>(from.word, integer(from.start)),
                                 integer((1 << count) - 1));
  };
  auto [low, high] =
      table.isDescending() ? std::pair(bits[1], bits[0]) : std::pair(bits[0], bits[1]);
  if (low.word != high.word || low.start.base != high.start.base ||
      low.start.offset + width != high.start.offset)
    return table.read(
        b.pure<arith::OrIOp>(field(low, width),
                             b.pure<arith::ShLIOp>(field(high, width), integer(width))),
        b.index(0));
  if (width == 4 && b.multipleOf(low.start) % 8 == 0)
    return table.read(low.word, low.start / 8);
  return table.read(field(low, 2 * width), b.index(0));
}

Value Decoder::decodePair(tile::DecodeOp op, std::array<Bits, 2> bits, std::array<Site, 2> sites) {
  Value pair = decoding->lookedUp ? lookUp(op, bits) : integersIn(bits, sites);
  auto pairFor = [&](Value value) {
    return pairOf([&](size_t i) { return value ? values.at(value, sites[i]) : real(-0.0); });
  };
  if (!decoding->scale)
    return pair;
  if (decoding->isWide)
    return pairOf([&](size_t i) {
      return b.pure<math::FmaOp>(elementOf(pair, i), values.at(decoding->scale, sites[i]),
                                 decoding->addend ? values.at(decoding->addend, sites[i])
                                                  : real(-0.0));
    });
  return b.pure<simt::PairFmaOp>(pair, pairFor(decoding->scale), pairFor(decoding->addend));
}

SmallVector<Value> Decoder::decode(tile::DecodeOp op, Index stage) {
  SmallVector<Site> sites = sitesOf(op);
  auto bits = llvm::map_to_vector(sites, [&](const Site &site) { return read(op, stage, site); });
  SmallVector<Value> pairs, elements;
  for (size_t i = 0; i < sites.size(); i += 2)
    pairs.push_back(decoding ? decodePair(op, {bits[i], bits[i + 1]}, {sites[i], sites[i + 1]})
                             : pairOf([&](size_t half) {
                                 return widen(b, decodeOne(bits[i + half], sites[i + half]));
                               }));
  if (decoding && decoding->exponent)
    pairs = applyExponents(pairs, sites);
  for (Value pair : pairs) {
    // wgmma must not find an instruction that writes its operand after its fence.
    pair = b.emit<simt::SettleOp>(pair);
    for (int64_t half : {0, 1})
      elements.push_back(b.emit<simt::ExtractOp>(type, pair, half));
  }
  return elements;
}

} // namespace kgen
