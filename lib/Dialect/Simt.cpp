#include "kgen/Dialect/Simt.h"

#include "kgen/Dialect/Kg.h"
#include "kgen/Target/MatrixInstruction.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "kgen/SimtDialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/SimtTypes.cpp.inc"
#define GET_OP_CLASSES
#include "kgen/SimtOps.cpp.inc"

void kgen::simt::SimtDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "kgen/SimtOps.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "kgen/SimtTypes.cpp.inc"
      >();
}

namespace kgen::simt {
namespace {

LogicalResult verifyElements(Operation *op, Type value, PointerType pointer) {
  if (getElementTypeOrSelf(value) != pointer.getElementType())
    return op->emitOpError() << "needs elements of the pointer's type, "
                             << pointer.getElementType();
  return success();
}

LogicalResult verifyRegisters(Operation *op, RegistersType type, uint64_t first, int64_t count,
                              Type element) {
  if (first >= static_cast<uint64_t>(type.getCount()) ||
      static_cast<int64_t>(first) + count > type.getCount() || element != type.getElementType())
    return op->emitOpError() << "takes " << count << " of " << element << " from position " << first
                             << ", but there are " << type.getCount() << " registers of "
                             << type.getElementType();
  return success();
}

LogicalResult verifyConversion(Operation *op, Type narrow, Type wide) {
  if (!kg::toDType(narrow) || narrow.getIntOrFloatBitWidth() >= 32 ||
      wide != kg::computeType(narrow))
    return op->emitOpError(
        "converts between an 8- or 16-bit element and the f32 or i32 that it computes in");
  return success();
}

Type accumulatorOf(MLIRContext *context, const MatrixInstruction &instruction) {
  return kg::computeType(kg::toType(context, instruction.a));
}

} // namespace

LogicalResult LoadOp::verify() { return verifyElements(*this, getType(), getPointer().getType()); }
LogicalResult StoreOp::verify() {
  return verifyElements(*this, getValue().getType(), getPointer().getType());
}
LogicalResult WidenOp::verify() {
  return verifyConversion(*this, getElement().getType(), getType());
}
LogicalResult NarrowOp::verify() {
  return verifyConversion(*this, getType(), getNumber().getType());
}
LogicalResult GetOp::verify() {
  return verifyRegisters(*this, getRegisters().getType(), getPosition(), 1, getType());
}
LogicalResult SetOp::verify() {
  return verifyRegisters(*this, getRegisters().getType(), getPosition(), 1, getValue().getType());
}

LogicalResult ExtractOp::verify() {
  VectorType type = getVector().getType();
  if (getPosition() >= static_cast<uint64_t>(type.getNumElements()) ||
      getType() != type.getElementType())
    return emitOpError(
        "needs a position within its vector, and a result of the vector's element type");
  return success();
}

LogicalResult PackOp::verify() {
  Type element = getType().getElementType();
  int64_t count = getType().getNumElements(),
          bits = kg::toDType(element) ? element.getIntOrFloatBitWidth() : 64;
  if (llvm::count(getElements().getTypes(), element) != count || getNumOperands() != count ||
      bits > 32 || count * bits % 32 != 0)
    return emitOpError("needs one operand for each element, and whole words of them");
  return success();
}

LogicalResult LdmatrixOp::verify() {
  if (failed(verifyElements(*this, getType(), getPointer().getType())))
    return failure();
  int64_t bits = getType().getElementTypeBitWidth();
  if (!llvm::is_contained<std::initializer_list<int64_t>>({64, 128},
                                                          getType().getNumElements() * bits) ||
      (getTranspose() && bits != 16))
    return emitOpError("reads two or four words, and transposes only 16-bit elements");
  return success();
}

LogicalResult MmaOp::verify() {
  const MatrixInstruction *row = MatrixInstruction::named(getInstruction());
  if (!row || row->form == MatrixInstruction::Form::Warpgroup)
    return emitOpError("names no matrix instruction of a warp");
  auto fragment = [&](int side, DType type) {
    return VectorType::get(row->operands[side].sizeOf(TileLayout::Register),
                           kg::toType(getContext(), type));
  };
  if (getA().getType() != fragment(0, row->a) || getB().getType() != fragment(1, row->b))
    return emitOpError() << "needs operands of " << fragment(0, row->a) << " and "
                         << fragment(1, row->b);
  return verifyRegisters(*this, getRegisters().getType(), getPosition(),
                         row->result.sizeOf(TileLayout::Register),
                         accumulatorOf(getContext(), *row));
}

LogicalResult WgmmaOp::verify() {
  const MatrixInstruction *row = MatrixInstruction::named(getInstruction());
  if (!row || row->form != MatrixInstruction::Form::Warpgroup || getColumns() % 8 != 0 ||
      getColumns() - 1 >= 256)
    return emitOpError("needs a wgmma instruction, and a multiple of 8 columns up to 256");
  if (auto fragment = dyn_cast<VectorType>(getA().getType());
      fragment && (kg::toDType(fragment.getElementType()) != row->a || getTransposeA()))
    return emitOpError("needs a fragment of its instruction's type, which it cannot transpose");
  return verifyRegisters(*this, getRegisters().getType(), getPosition(),
                         static_cast<int64_t>(getColumns() / 2), accumulatorOf(getContext(), *row));
}

} // namespace kgen::simt
