#include "kgen/Dialect/Simt.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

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
