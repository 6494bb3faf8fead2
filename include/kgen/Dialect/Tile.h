// The tile dialect. dialects/TileOps.td describes it.
#pragma once

#include "kgen/Dialect/Kg.h"
#include "kgen/Dialect/Simt.h"
#include "kgen/Target/MatrixInstruction.h"

namespace kgen {
llvm::hash_code hash_value(const TileLayout &layout); // NOLINT(readability-identifier-naming)
} // namespace kgen

#include "kgen/TileDialect.h.inc"
#include "kgen/TileEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "kgen/TileAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/TileTypes.h.inc"
#define GET_OP_CLASSES
#include "kgen/TileOps.h.inc"

namespace kgen::tile {

/// The dimensions that the rows and the columns of an operand's tile lie along.
std::array<kg::Role, 2> rolesOf(Side side);
Side sideWith(kg::Role rows, kg::Role columns);

/// The layout of a tile in shared memory or registers, which must have one.
const TileLayout &layoutOf(mlir::Value tile);
/// The dimension along which a tile in shared memory is contiguous.
TileLayout::Dimension contiguousDimensionOf(mlir::Value buffer);
/// Of one stage.
int64_t bytesOf(SharedType type);

/// Adds a program, and moves `b` into it.
void startProgram(mlir::ImplicitLocOpBuilder &b, Role role);
/// `body` takes the step and the carried tiles, and returns the next ones.
LoopOp
buildLoop(mlir::ImplicitLocOpBuilder &b, Steps steps, int64_t peeled, mlir::ValueRange first,
          llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::Value, mlir::ValueRange)> body);

/// The tensor maps that a nest stores through, in the order of their first use.
llvm::SmallVector<mlir::Value> storeMapsOf(kg::NestOp nest);
/// One box of such a map, as TMA reads it from shared memory.
SharedType stagingTypeOf(mlir::Value map);

/// Whether a buffer holds the words of a packed operand, and not its elements.
bool holdsWords(mlir::Value buffer);

} // namespace kgen::tile
