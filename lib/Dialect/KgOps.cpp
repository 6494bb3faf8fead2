// Verifiers, folders and syntax of the kg ops.
#include "kgen/Dialect/Kg.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace kgen::kg {
namespace {

/// Subscripts are `index` unless a type follows them: `%b, %position : i32`.
ParseResult parseSubscripts(OpAsmParser &parser,
                            SmallVectorImpl<OpAsmParser::UnresolvedOperand> &subscripts,
                            SmallVectorImpl<Type> &types) {
  do {
    OpAsmParser::UnresolvedOperand subscript;
    OptionalParseResult parsed = parser.parseOptionalOperand(subscript);
    if (!parsed.has_value())
      return success();
    subscripts.push_back(subscript);
    types.push_back(parser.getBuilder().getIndexType());
    if (failed(*parsed) ||
        (succeeded(parser.parseOptionalColon()) && parser.parseType(types.back())))
      return failure();
  } while (succeeded(parser.parseOptionalComma()));
  return success();
}

void printSubscripts(OpAsmPrinter &printer, Operation *, ValueRange subscripts, TypeRange) {
  llvm::interleaveComma(subscripts, printer, [&](Value subscript) {
    printer << subscript;
    if (!subscript.getType().isIndex())
      printer << " : " << subscript.getType();
  });
}

LogicalResult verifyAccess(Operation *op, TensorType type, ValueRange subscripts) {
  if (subscripts.size() != type.getRank())
    return op->emitOpError() << "has " << subscripts.size() << " subscripts for a tensor of rank "
                             << type.getRank();
  for (Value subscript : subscripts)
    if (subscript.getType().isIndex() && !subscript.getDefiningOp<AxisOp>() &&
        !matchPattern(subscript, m_Constant()))
      return op->emitOpError("has an index subscript that is neither an axis nor a constant");
  return success();
}

LogicalResult verifyPartials(Operation *op, Reduction kind, ValueRange fields,
                             ValueRange subscripts) {
  size_t wanted = stateOf(kind, Float32Type::get(op->getContext())).size();
  // A variance may have a residue, and a mean may be merged from the state of a variance.
  bool mayBeVariance = kind == Reduction::Var || (isa<MergeOp>(op) && kind == Reduction::Mean);
  bool counted =
      fields.size() == wanted || (mayBeVariance && (fields.size() == 3 || fields.size() == 4));
  if (counted && llvm::all_of(fields.getTypes(), [&](Type field) {
        auto type = cast<TensorType>(field);
        return type.getRank() == subscripts.size() + 1 && type.getShape().back().isStatic() &&
               type.getShape().back().getFactor() > 0;
      }))
    return success();
  return op->emitOpError() << "needs " << wanted
                           << " tensors, each with a last, static axis for the partials";
}

} // namespace

Value rootOf(Value tensor) {
  auto view = tensor.getDefiningOp<ViewOp>();
  return view ? view.getSource() : tensor;
}

void AllocOp::getAsmResultNames(OpAsmSetValueNameFn name) { name(getResult(), getName()); }
void AxisOp::getAsmResultNames(OpAsmSetValueNameFn name) { name(getResult(), getName()); }

SmallVector<NestOp, 2> GroupOp::getNests() { return llvm::to_vector<2>(getOps<NestOp>()); }

LogicalResult ViewOp::verify() {
  if (getSource().getDefiningOp<ViewOp>())
    return emitOpError("cannot view a view");
  if (getSource().getType().getElementType() != getType().getElementType())
    return emitOpError("cannot change the element type");
  return success();
}

OpFoldResult ExtentOp::fold(FoldAdaptor) {
  if (!getSize().isStatic())
    return {};
  return IntegerAttr::get(getType(), getSize().getFactor());
}

OpFoldResult LiteralOp::fold(FoldAdaptor) {
  return FloatAttr::get(getType(), getValue().convertToDouble());
}

LogicalResult LoadOp::inferReturnTypes(MLIRContext *, std::optional<Location>, Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  auto tensor = dyn_cast<TensorType>(adaptor.getTensor().getType());
  if (!tensor)
    return failure();
  types.push_back(computeType(tensor.getElementType()));
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getTensor().getType(), getSubscripts());
}

LogicalResult StoreOp::verify() {
  if (Type computed = computeType(getTensor().getType().getElementType());
      getValue().getType() != computed)
    return emitOpError() << "needs a value of type " << computed;
  if (getSums() && (!getTensor().getDefiningOp<AllocOp>() || (*this)->getParentOfType<GroupOp>() ||
                    getValue().getType() != getTensor().getType().getElementType()))
    return emitOpError("can sum only into a temporary of its value's type, and only until fusion");
  if (getSums() && llvm::any_of(getSubscripts(), [&](Value subscript) {
        return subscript.getType().isIndex() &&
               (!subscript.getDefiningOp<AxisOp>() || llvm::count(getSubscripts(), subscript) > 1);
      }))
    return emitOpError("sums, so its index subscripts must be different axes");
  return verifyAccess(*this, getTensor().getType(), getSubscripts());
}

static bool isMultipleOf(Value term, std::array<Value, 2> factors) {
  Operation *op = term.getDefiningOp();
  if (isa_and_present<arith::MulFOp, arith::MulIOp>(op) &&
      std::ranges::is_permutation(factors, std::array{op->getOperand(0), op->getOperand(1)}))
    return true;
  return isa_and_present<arith::MulFOp, arith::DivFOp>(op) &&
         llvm::any_of(op->getOperands(), [&](Value each) { return isMultipleOf(each, factors); });
}

LogicalResult GemmOp::verify() {
  if (getB().empty() || getNumOperands() % 2 == 0 ||
      !llvm::hasSingleElement((*this)->getBlock()->getOps<GemmOp>()))
    return emitOpError("must be its nest's only one, with a sum for each second operand");
  for (auto [b, value] : llvm::zip(getB(), getSums())) {
    auto sum = value.getDefiningOp<ReduceOp>();
    if (!sum || sum.getKind() != Reduction::Sum || !isMultipleOf(sum.getValue(), {getA(), b}))
      return emitOpError("needs sums of the products of its operands");
  }
  return success();
}

LogicalResult WeightOp::verify() {
  if (!getRate().isFiniteNonZero() || getRate().isNegative())
    return emitOpError("needs a positive, finite rate");
  return success();
}

LogicalResult PartialOp::verify() {
  auto reduce = getValue().getDefiningOp<ReduceOp>();
  if (!reduce)
    return emitOpError("must save the result of a kg.reduce");
  return verifyPartials(*this, reduce.getKind(), getFields(), getSubscripts());
}

LogicalResult MergeOp::verify() {
  return verifyPartials(*this, getKind(), getFields(), getSubscripts());
}

LogicalResult TileOp::verify() {
  constexpr uint64_t Largest = 1024;
  if (static_cast<int64_t>(getBlocks()) < 0 ||
      std::min({getUnroll(), getThreads(), getVector()}) < 1 ||
      std::max({getUnroll(), getThreads(), getVector()}) > Largest ||
      llvm::any_of(getAxes(), [](Value axis) { return !axis.getDefiningOp<AxisOp>(); }))
    return emitOpError() << "needs axes, and an unroll, threads and a vector from 1 to " << Largest;
  return success();
}

LogicalResult RoundOp::inferReturnTypes(MLIRContext *, std::optional<Location> loc, Adaptor adaptor,
                                        SmallVectorImpl<Type> &types) {
  if (!toDType(adaptor.getTo()))
    return emitOptionalError(loc, "cannot round to ", adaptor.getTo());
  types.push_back(computeType(adaptor.getTo()));
  return success();
}

OpFoldResult RoundOp::fold(FoldAdaptor adaptor) {
  Value value = getValue();
  auto load = value.getDefiningOp<LoadOp>();
  auto round = value.getDefiningOp<RoundOp>();
  if (value.getType() == getTo() || (round && round.getTo() == getTo()) ||
      (load && load.getTensor().getType().getElementType() == getTo()))
    return value;
  if (auto integer = dyn_cast_if_present<IntegerAttr>(adaptor.getValue());
      integer && getTo().isF32())
    return FloatAttr::get(getType(), static_cast<float>(integer.getInt()));
  return {};
}

LogicalResult ReduceOp::inferReturnTypes(MLIRContext *context, std::optional<Location>,
                                         Adaptor adaptor, SmallVectorImpl<Type> &types) {
  types.push_back(adaptor.getKind() == Reduction::ArgMax ? IntegerType::get(context, 32)
                                                         : adaptor.getValue().getType());
  return success();
}

LogicalResult ReduceOp::verify() {
  for (Value axis : getAxes())
    if (!axis.getDefiningOp<AxisOp>())
      return emitOpError("can only reduce over axes");
  if (!getBounds().empty() && getBounds().size() != getAxes().size())
    return emitOpError("needs no bounds or one for each axis");
  if (!getStarts().empty() && getStarts().size() != getBounds().size())
    return emitOpError("needs no starts or one for each bound");
  if ((getKind() == Reduction::Mean || getKind() == Reduction::Var) && !getType().isF32())
    return emitOpError("takes the mean and variance of f32 only");
  return success();
}

} // namespace kgen::kg

#define GET_OP_CLASSES
#include "kgen/KgOps.cpp.inc"
