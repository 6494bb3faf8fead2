#include "CodeTable.h"

#include "kgen/Lowering/Evaluator.h"
#include "kgen/Lowering/Scalars.h"

using namespace mlir;

namespace kgen {

CodeTable::CodeTable(Kernel &kernel, tile::DecodeOp op, const Packed &packed,
                     const Decoding &decoding)
    : kernel(kernel), b(kernel.b), packed(packed), decoding(decoding),
      element(decoding.isWide ? b.getF32Type() : storageTypeOf(packed.operand)),
      width(Decoding::TableRowBytes * 8 / element.getIntOrFloatBitWidth()),
      start(b.pure<simt::SharedOp>(
          b.getType<simt::PointerType>(element),
          op.getTable().getDefiningOp<tile::BufferOp>().getOffset().value_or(0))) {}

bool CodeTable::readsTensors() const {
  kg::LoadOp words = packed.words;
  return llvm::any_of(sliceOf(decoding.lookedUp.getDefiningOp(),
                              [&](Value value) { return value == words.getResult(); }),
                      [&](Operation *op) { return isa<kg::LoadOp>(op) && op != words; });
}

void CodeTable::fill() {
  constexpr int64_t Pieces = Decoding::TableRowBytes / 16;
  int64_t codes = int64_t{1} << decoding.bits;
  kg::LoadOp words = packed.words;
  auto codeOf = [&](Index field) {
    Value word =
        b.pure<arith::ShLIOp>(b.pure<arith::IndexCastOp>(b.getI32Type(), Value(field)),
                              b.number(b.getI32Type(), static_cast<double>(decoding.shifts[0])));
    if (Type stored = words.getTensor().getType().getElementType(); stored != word.getType())
      word = widen(b, b.pure<simt::NarrowOp>(stored, word));
    FreeAxes free;
    Evaluator evaluator(kernel, free);
    evaluator.provide(words, [word](const Point &) { return word; });
    Point first = {{Axes(free.of(decoding.lookedUp)), b.index(0), b.boolean(true)}};
    return narrow(b, evaluator.at(decoding.lookedUp, first), element);
  };
  Index row = kernel.thread;
  b.when(row < codes * codes, [&] {
    std::array pair = {codeOf(row % codes), codeOf(row / codes)};
    SmallVector<Value> piece;
    for (int64_t i = 0; i < width / Pieces; ++i)
      piece.push_back(pair[(i + isDescending()) % 2]);
    Value vector = b.pure<simt::PackOp>(VectorType::get(width / Pieces, element), piece);
    // Neighbouring threads start in different banks.
    for (int64_t i = 0; i < Pieces; ++i)
      b.store(vector, start, row * width + (row + i) % Pieces * (width / Pieces), b.boolean(true));
  });
}

Value CodeTable::read(Value word, Index byte) {
  return b.emit<simt::LookUpOp>(VectorType::get(2, element),
                                b.advance(start, kernel.thread % (width / 2) * 2), word,
                                Value(byte));
}

} // namespace kgen
