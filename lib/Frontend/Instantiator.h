// The state shared by the files that turn a bound op into IR. Instantiate.cpp makes the function
// and its tensors, InlineCall.cpp inlines calls, EmitNest.cpp emits assignments, EmitAddition.cpp
// those with `+=`, and EmitReduction.cpp reductions.
#pragma once

#include "Coverage.h"
#include "ScalarBuilder.h"
#include "Sizes.h"

namespace kgen {

/// A tensor as one op sees it: its declared axes over the memory of an argument or temporary.
struct TensorView {
  /// One declared dim.
  struct Dim {
    std::vector<Span> spans;
    bool star = false;
  };
  struct Axis {
    Size extent, stride;
  };

  /// The part that is one segment; the whole if `index` is negative.
  TensorView segment(int index) const;
  size_t segmentCount() const;
  std::vector<Span> spans() const;

  mlir::Value root;
  /// The terms of a sum.
  std::vector<Size> offset;
  DType type = DType::F32;
  std::vector<Dim> dims;
  /// An omitted tensor has no root, and is this everywhere. It has no dims if a size is open.
  const ast::Expr *constant = nullptr;
  bool typeIsOpen = false, shapeIsOpen = false;
  /// Whether it is the result of a call, and so rounded before it is stored.
  bool rounds = false;
  /// The same elements of its gradient, or of its saved copy; each names the mark that it becomes.
  std::vector<TensorView> twins;
  llvm::StringRef mark;
};

/// One op being expanded: the outermost, or a callee.
struct Frame {
  struct Scalar {
    DType type;
    /// An argument of the function, or else an expression in the frame `scope`.
    mlir::Value argument;
    const ast::Expr *value = nullptr;
    Frame *scope = nullptr;
  };

  std::optional<DType> findType(const std::string &name) const;
  DType requireType(const ast::Name &name) const;
  const std::vector<Size> &requireSize(const ast::Name &name) const;
  /// The axes of `declared` at this frame's sizes, with no memory and no strides yet.
  TensorView shapeOf(const ast::Declaration &declared) const;
  TensorView omitted(const ast::Declaration &declared, const ast::Expr *constant) const;

  const ast::Op &op;
  const Frame *caller = nullptr;
  SizeValues sizes;
  std::map<std::string, DType> types;
  std::map<std::string, TensorView> tensors;
  std::map<std::string, Scalar> scalars;
  std::map<std::string, ast::Function> functions;
  /// For its results and the temporaries that it assigns, one per segment.
  std::map<std::string, std::vector<ast::Coverage>> coverage;
};

class Instantiator {
public:
  explicit Instantiator(mlir::MLIRContext &context) : builder(&context), scalar(builder) {}
  mlir::OwningOpRef<mlir::ModuleOp> run(const ast::Op &op, const Binding &binding);

private:
  using Axis = TensorView::Axis;

  mlir::Location locate(ast::Loc loc);
  kg::SizeAttr attributeOf(const Size &size);
  /// The axes of each subscript.
  std::vector<std::vector<Axis>> subscriptsOf(const TensorView &view);
  kg::TensorType typeOf(const TensorView &view, int64_t alignment);
  /// The type and the offset of a `kg.view`.
  std::pair<kg::TensorType, mlir::ArrayAttr> layoutOf(const TensorView &view);
  /// Tells differentiation where the twins of a load or store are.
  void markTwins(mlir::Operation *access, const TensorView &view);
  /// The frame of the forward op, over the arguments of its gradient.
  Frame forwardFrame(const Frame &gradient);
  /// The root itself where it has just these axes, and otherwise a `kg.view`.
  mlir::Value valueOf(const TensorView &view, ast::Loc loc);
  void allocate(TensorView &view, const ast::Name &name);
  void track(Frame &frame, const std::string &name);
  void addParameter(Frame &frame, size_t slot, const Binding &binding);
  void addTensor(Frame &frame, const ast::Declaration &declared, size_t slot,
                 const TensorSpec &spec);
  mlir::Value addArgument(const ast::Name &name, size_t slot, mlir::Type type);
  void declareSymbols();

  void emitBody(Frame &frame);
  void emit(Frame &frame, const ast::CallStatement &call);
  void bindSignature(Frame &callee, Frame &frame, const ast::CallStatement &call);
  void passArgument(Frame &callee, Frame &frame, const ast::Declaration &parameter,
                    const std::optional<ast::CallStatement::Argument> &argument);
  std::vector<Span> pair(const TensorView &given, const ast::Declaration &declared,
                         ast::Pairing pairing);
  TensorView reinterpret(const Frame &callee, const ast::Declaration &declared,
                         const TensorView &given, ast::Pairing pairing);
  void copy(const Frame &frame, const TensorView &from, const TensorView &to, ast::Loc loc);

  void emit(Frame &frame, const ast::Assignment &statement);
  void beginNest(const Frame &frame, ast::Loc loc);
  void endNest(const TensorView &target);
  mlir::Value newAxis(const std::string &name, const Size &extent, ast::Loc loc);
  std::vector<Size> extentsOf(const Frame &frame, const ast::Variable &variable);
  void bindVariable(Frame &frame, size_t id);
  /// Emits the second half of a `+=`, whose nest has been begun and whose value is `added`.
  void emitAddition(Frame &frame, const ast::Expr &target, mlir::Value added);
  /// A temporary with the axes of `like`, and no twins.
  TensorView allocateLike(const TensorView &like, DType type, const ast::Name &name);
  llvm::SmallVector<mlir::Value> newAxes(const TensorView &view, ast::Loc loc);
  void declareTemporary(Frame &frame, const ast::Assignment &statement, mlir::Type type);
  void widenTemporary(TensorView &view, mlir::Type type, const ast::Expr &target);
  void store(mlir::Value value, const TensorView &target, mlir::ValueRange subscripts,
             ast::Loc loc);
  mlir::Value emitValue(Frame &frame, const ast::Expr &value, mlir::ValueRange arguments = {});
  mlir::Value emitOperation(Frame &frame, const ast::Expr &value, mlir::ValueRange arguments);
  mlir::Value emitScalar(const Frame::Scalar &parameter, const ast::Expr &use);
  mlir::Value emitSize(const Size &size, mlir::Location loc);
  mlir::Value emitPosition(size_t variable, mlir::Location loc);
  /// `padding`, if any, is its value out of range.
  mlir::Value emitLoad(Frame &frame, const ast::Expr &access, const ast::Expr *padding = nullptr);
  /// An i64: the first position past an upper bound, or the first within a lower one.
  mlir::Value emitBound(Frame &frame, const ast::Expr &binder, const ast::Expr &bound);
  mlir::Value emitReduction(Frame &frame, const ast::Expr &value);
  /// One `kg.reduce` over the variables of `value`, whose terms `toTerm` makes from its body.
  mlir::Value emitReduce(Frame &frame, const ast::Expr &value, kg::Reduction kind,
                         llvm::function_ref<mlir::Value(mlir::Value)> toTerm);
  llvm::SmallVector<mlir::Value> emitSubscripts(Frame &frame, const ast::Expr &access,
                                                const TensorView &view);
  /// The longest chain of ops that ends in `value`.
  size_t heightOf(mlir::Value value);
  /// Counts one step of expansion against the limit.
  void spend(ast::Loc loc);

  mlir::OpBuilder builder;
  ScalarBuilder scalar;
  mlir::func::FuncOp function;
  SymbolTable table;
  /// For the symbols that may be known to be multiples, the numbers to try.
  std::map<std::string, std::set<int64_t, std::greater<>>> widths;
  llvm::DenseMap<std::tuple<mlir::Value, mlir::Attribute, mlir::Type>, mlir::Value> views;
  size_t statements = 0, steps = 0, depth = 0;
  bool isGradient = false;

  /// The nest being built, its statement, and the axes and extents of each variable.
  kg::NestOp nest;
  const ast::Assignment *assignment = nullptr;
  std::vector<llvm::SmallVector<mlir::Value>> axes;
  std::vector<std::vector<Size>> extents;
  /// What each variable is where its axis is 0; null for 0.
  std::vector<mlir::Value> origins;
  /// For each name that an axis has, how many axes have asked for it.
  std::map<std::string, int> axisNames;
  llvm::DenseMap<mlir::Value, size_t> heights;
};

} // namespace kgen
