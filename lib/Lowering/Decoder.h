// Lowers `tile.decode`: turns packed words in shared memory into an operand's fragments.
#pragma once

#include "StepValues.h"
#include "kgen/Schedule/PackedTile.h"

namespace kgen {

class Decoder {
public:
  Decoder(Kernel &kernel, const PackedTile &tile, StepValues &values, Index warp);

  /// Before the loop.
  void expect(tile::DecodeOp op);
  /// The thread's elements, in the order of its registers.
  SmallVector<Value> decode(tile::DecodeOp op, Index stage);

private:
  /// 32 bits of the buffer, and where something starts in them.
  struct Bits {
    Value word;
    Index start;
  };

  SmallVector<Site> sitesOf(tile::DecodeOp op);
  /// The word of an element, and with a `Decoding` its field.
  Bits read(tile::DecodeOp op, Index stage, const Site &site);
  Value decodeOne(Bits bits, const Site &site);
  Value decodePair(tile::DecodeOp op, std::array<Bits, 2> bits, std::array<Site, 2> sites);
  Value integersIn(std::array<Bits, 2> bits, std::array<Site, 2> sites);
  Value lookUp(tile::DecodeOp op, std::array<Bits, 2> bits);
  Value bytesOf(std::array<Bits, 2> bits, int64_t place);
  Value pairOf(llvm::function_ref<Value(size_t)> element);
  Value elementOf(Value pair, size_t i);
  Value integer(Index value);
  Value integer(int64_t value) { return integer(b.index(value)); }
  Value real(double value) { return b.number(b.getF32Type(), value); }
  Value times(Value pair, Value factors);
  Value factorsOf(Value exponent);
  Builder::Values applyExponents(ArrayRef<Value> pairs, ArrayRef<Site> sites);

  Kernel &kernel;
  Builder &b;
  const PackedTile &tile;
  StepValues &values;
  Index warp;
  Type type;
  std::optional<Decoding> decoding;
  llvm::DenseMap<std::tuple<Value, Value, int64_t>, Value> words;
};

} // namespace kgen
