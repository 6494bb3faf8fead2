// The kg dialect. dialects/KgOps.td and KgTypes.td describe it.
#pragma once

#include "kgen/Support/DType.h"
#include "kgen/Target/Schedule.h"
#include "kgen/Target/Target.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace kgen {
llvm::hash_code hash_value(const Schedule &schedule); // NOLINT(readability-identifier-naming)
} // namespace kgen

#include "kgen/KgDialect.h.inc"
#include "kgen/KgEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "kgen/KgAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/KgTypes.h.inc"
#define GET_OP_CLASSES
#include "kgen/KgOps.h.inc"

namespace kgen::kg {

/// Attributes of an operator's function and of its arguments.
constexpr llvm::StringLiteral SymbolsKey = "kg.symbols", NameKey = "kg.name", SlotKey = "kg.slot",
                              OutputKey = "kg.output", InoutKey = "kg.inout";

/// On a `kg.alloc` that a pass made: why its value goes through memory. On a `kg.axis` of a
/// batch-invariant op, unit: it may count the rows.
constexpr llvm::StringLiteral ReasonKey = "kg.reason", RowsKey = "kg.rows";

/// On a `kg.reduce`, unit: one thread does all of it, though it is not among the shortest.
constexpr llvm::StringLiteral UnrolledKey = "kg.unrolled";
/// The most terms that such a reduction has.
constexpr int64_t MostUnrolled = 64;

/// On a `kg.reduce`, unit: it is the first GEMM of a chain, or a reduction over such scores. See
/// `Analysis/Chain.h`. On a GEMM that could not be one, `kg.reason` says why.
constexpr llvm::StringLiteral ScoresKey = "kg.scores", ChainedKey = "kg.chained";

/// The attributes of a statement's nest move to its store and reductions when nests are joined.
constexpr llvm::StringLiteral ClauseKey = "kg.clause", ClauseLocKey = "kg.clause_loc";

/// Attributes of a kernel's function, and of its arguments; see `kg.launch`.
constexpr llvm::StringLiteral ThreadsKey = "kg.threads", WideKey = "kg.wide",
                              LeastSharedKey = "kg.least_shared", FollowedKey = "kg.followed",
                              ReversedKey = "kg.reversed", SymbolKey = "kg.symbol",
                              IndependentKey = "kg.independent";

/// Attributes of the module: the target's name, and the `CompileOptions` that are set. Any of the
/// `CardFigures` that differs from the chip's row is one too.
constexpr llvm::StringLiteral TargetKey = "kg.target", DiesKey = "kg.dies", ConfigKey = "kg.config",
                              Tf32Key = "kg.tf32", BatchInvariantKey = "kg.batch_invariant",
                              FastAccumulateKey = "kg.fp8_fast_accumulate";

/// On the module, unit: the kernels and temporaries stay as fusion makes them, since a config or a
/// tuned result was written for those.
constexpr llvm::StringLiteral LiteralPlanKey = "kg.literal_plan";

mlir::Type toType(mlir::MLIRContext *context, DType type);
/// Empty for a type that no tensor can hold.
std::optional<DType> toDType(mlir::Type type);
/// The lowest and the highest value.
std::pair<int64_t, int64_t> limitsOf(mlir::Type integer);

/// The type that elements of `storage` compute in: f32, i32 or i64.
mlir::Type computeType(mlir::Type storage);

/// The argument or temporary whose memory `tensor` names.
mlir::Value rootOf(mlir::Value tensor);

/// The types of the fields in a reduction's state.
llvm::SmallVector<mlir::Type> stateOf(Reduction kind, mlir::Type operand);

/// The chip of the module around an op.
Target targetOf(mlir::Operation *op);

/// How far the passes have taken a function.
enum class Stage : uint8_t { Statements, Groups, Tiled, Threads };
Stage stageOf(mlir::func::FuncOp function);

/// Checks that a function's ops are where they belong at its stage, and that their types and
/// symbols are known. The verifier does this for a function that has a nest or a `kg` attribute.
mlir::LogicalResult verifyFunction(mlir::func::FuncOp function);

/// The invariants of nests and groups that take an analysis to check. The analyses lie above the
/// dialect, so `lib/Schedule/Verify.cpp` supplies this part of the two ops' verifiers.
struct AnalysisVerifier : mlir::DialectInterface::Base<AnalysisVerifier> {
  explicit AnalysisVerifier(mlir::Dialect *dialect) : Base(dialect) {}
  virtual mlir::LogicalResult verify(NestOp nest) const = 0;
  virtual mlir::LogicalResult verify(GroupOp group) const = 0;
};

/// What the symbols of the function around an op are known to be.
class Symbols {
public:
  explicit Symbols(mlir::Operation *op);

  SymbolAttr lookup(mlir::StringAttr name) const;
  /// The size in this call.
  int64_t valueOf(SizeAttr size) const;
  /// A number that divides the size in every call that shares the kernel; 0 if the size is 0.
  int64_t multipleOf(SizeAttr size) const;

private:
  mlir::DictionaryAttr table;
};

} // namespace kgen::kg
