#include "Prelude.h"

#include "kgen/Dialect/Kg.h"
#include "kgen/Dialect/Simt.h"

#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

constexpr const char *Common =
#include "common.h.inc"
    ;
constexpr const char *Convert =
#include "convert.h.inc"
    ;
constexpr const char *Cuda =
#include "cuda.h.inc"
    ;
constexpr const char *Hopper =
#include "hopper.h.inc"
    ;
constexpr const char *Hip =
#include "hip.h.inc"
    ;

const MatrixInstruction &instructionOf(Operation *op) {
  return *MatrixInstruction::named(op->getAttrOfType<StringAttr>("instruction").strref());
}

/// `pattern` for `count` numbers from `first` on, with commas between.
std::string list(const char *pattern, int64_t count, int64_t first = 0) {
  return llvm::join(llvm::map_range(llvm::seq(first, first + count),
                                    [&](int64_t i) { return formatv(false, pattern, i).str(); }),
                    ", ");
}

int64_t wordsOf(Value vector) {
  auto type = cast<VectorType>(vector.getType());
  return type.getNumElements() * type.getElementTypeBitWidth() / 32;
}

const char *sumTypeOf(const MatrixInstruction &row) { return isInteger(row.a) ? "int" : "float"; }
const char *sumOperandOf(const MatrixInstruction &row) {
  return isInteger(row.a) ? "\"+r\"(d[{0}])" : "\"+f\"(d[{0}])";
}

std::string amdStatements(const MatrixInstruction &row) {
  int64_t sums = row.result.sizeOf(TileLayout::Register);
  // mfma ends in three fields that broadcast lanes. Integer WMMA asks which operands are signed,
  // and whether to clamp.
  const char *arguments = row.form == MatrixInstruction::Form::Wave ? "x, y, c, 0, 0, 0"
                          : isInteger(row.a)                        ? "true, x, true, y, c, false"
                                                                    : "x, y, c";
  return formatv("  const kg_operand<decltype(a)> x = {{a};\n"
                 "  const kg_operand<decltype(b)> y = {{b};\n"
                 "  const kg_native<{0}, {1}> c = {{{2}};\n"
                 "  const auto sum = __builtin_amdgcn_{3}({4});\n  {5};\n",
                 sumTypeOf(row), sums, list("d[{0}]", sums), StringRef(row.name).split('.').first,
                 arguments, list("d[{0}] = sum[{0}]", sums));
}

std::string fmaStatements(const MatrixInstruction &row) {
  int64_t run = row.result.runAlong(TileLayout::Columns);
  const char *pattern =
      isInteger(row.a) ? "  d[{0}] += a.word[{1}] * b.word[{2}];\n"
                       : "  d[{0}] = kg_fma(kg_extract<{1}>(a), kg_extract<{2}>(b), d[{0}]);\n";
  std::string statements;
  for (int64_t i = 0; i < run * run; ++i)
    statements += formatv(pattern, i, i / run, i % run);
  return statements;
}

std::string wrapperOf(simt::MmaOp op) {
  const MatrixInstruction &row = instructionOf(op);
  int64_t a = wordsOf(op.getA()), b = wordsOf(op.getB()),
          d = row.result.sizeOf(TileLayout::Register);
  std::string statements =
      row.isAmd() ? amdStatements(row)
      : row.form == MatrixInstruction::Form::Scalar
          ? fmaStatements(row)
          : formatv("  asm(\"{0} {{{1}}, {{{2}}, {{{3}}, {{{1}};\"\n      : {4} : {5}, {6});\n",
                    row.name, list("%{0}", d), list("%{0}", a, d), list("%{0}", b, d + a),
                    list(sumOperandOf(row), d), list("\"r\"(a.word[{0}])", a),
                    list("\"r\"(b.word[{0}])", b))
                .str();
  return formatv("template <> KG_DEVICE void {0}({1} *d, {2} a, {3} b) {{\n{4}}\n", spellMma(op),
                 sumTypeOf(row), spell(op.getA().getType()), spell(op.getB().getType()),
                 statements);
}

std::string wrapperOf(simt::WgmmaOp op) {
  const MatrixInstruction &row = instructionOf(op);
  auto sums = static_cast<int64_t>(op.getColumns() / 2);
  std::string name = row.name, flags = isInteger(row.a) ? "" : ", 1, 1";
  name.replace(name.find('N'), 1, std::to_string(op.getColumns()));
  bool isFragment = isa<VectorType>(op.getA().getType());
  int64_t words = isFragment ? wordsOf(op.getA()) : 1;
  if (bytesOf(row.a) == 2)
    flags += formatv(false, isFragment ? ", {1:d}" : ", {0:d}, {1:d}", op.getTransposeA(),
                     op.getTransposeB());
  std::string first = list("%{0}", words, sums);
  return formatv(
      "template <> KG_DEVICE void {0}({1} *d, {8} a, long long b, bool keep) {{\n"
      "  asm volatile(\"{{.reg .pred keep; setp.ne.b32 keep, %{2}, 0; {3} {{{4}}, {5}, %{9}, "
      "keep{6};}\"\n"
      "      : {7} : {10}, \"l\"(b), \"r\"(int{{keep}));\n}\n",
      spellMma(op), sumTypeOf(row), sums + words + 1, name, list("%{0}", sums),
      isFragment ? "{" + first + "}" : first, flags, list(sumOperandOf(row), sums),
      spell(op.getA().getType()), sums + words,
      isFragment ? list("\"r\"(a.word[{0}])", words) : "\"l\"(a)");
}

std::string tensorCopyWrapper(Operation *op, int64_t count) {
  bool stores = isa<simt::TmaStoreOp>(op),
       multicasts = isa<simt::TmaMulticastOp, simt::TmaIm2colMulticastOp>(op),
       isIm2col = isa<simt::TmaIm2colOp, simt::TmaIm2colMulticastOp>(op);
  int64_t rank = isIm2col ? count / 2 + 1 : count;
  std::string parameters = "void *shared, const kg_tensor_map &map";
  std::string operands = "\"r\"(kg_address(shared)), \"l\"(&map), " + list("\"r\"(at{0})", rank);
  std::string box = "[%1, {" + list("%{0}", rank, 2) + "}]",
              text = "global.shared::cta.bulk_group " + box + ", [%0]";
  if (!stores) {
    parameters += multicasts ? ", long long *barrier, int ranks" : ", long long *barrier";
    operands += multicasts ? R"(, "r"(kg_address(barrier)), "h"(short(ranks)))"
                           : R"(, "r"(kg_address(barrier)))";
    std::string last;
    if (isIm2col) {
      operands += ", " + list(R"("h"(short(at{0})))", count - rank, rank);
      last = ", {" + list("%{0}", count - rank, rank + 3 + multicasts) + "}";
    }
    text = formatv("shared::cluster.global{4}.mbarrier::complete_tx::bytes{0} [%0], {1}, [%{2}]{3}",
                   multicasts ? ".multicast::cluster" : "", box, rank + 2,
                   last + (multicasts ? ", %" + std::to_string(rank + 3) : ""),
                   isIm2col ? ".im2col" : "");
  }
  return formatv(
      "template <> KG_DEVICE void kg_{0}({1}, {2}) {{\n"
      "  asm volatile(\"cp.async.bulk.tensor.{3}d.{4};\"\n      :: {5} : \"memory\");\n}\n",
      op->getName().stripDialect(), parameters, list("int at{0}", count), rank, text, operands);
}

} // namespace

std::string spell(Type type) {
  if (auto vector = dyn_cast<VectorType>(type))
    return formatv("kg_vec<{0}, {1}>", spell(vector.getElementType()), vector.getNumElements());
  if (auto pointer = dyn_cast<simt::PointerType>(type))
    return spell(pointer.getElementType()) + " *";
  if (isa<kg::TensorMapType>(type))
    return "KG_TENSOR_MAP";
  std::optional<DType> element = kg::toDType(type);
  if (!element)
    return "bool";
  if (bytesOf(*element) < 4)
    return "kg_" + std::string(nameOf(*element));
  return element == DType::F32 ? "float" : element == DType::I32 ? "int" : "long long";
}

std::string spellMma(Operation *op) {
  const MatrixInstruction &row = instructionOf(op);
  auto element = [&](DType type) {
    return row.tf32 ? "kg_tf32" : spell(kg::toType(op->getContext(), type));
  };
  if (auto wgmma = dyn_cast<simt::WgmmaOp>(op))
    return formatv("kg_wgmma<{0}, {1}, {2}, {3}, {4}>", wgmma.getColumns(), element(row.a),
                   element(row.b), wgmma.getTransposeA(), wgmma.getTransposeB());
  return formatv("kg_mma<{0}, {1}, {2}, {3}, {4}>", row.m, row.n, row.k, element(row.a),
                 element(row.b));
}

std::string preludeFor(func::FuncOp kernel, const Target &target) {
  bool hip = target.backend == Backend::Hip;
  std::string text = hip ? "#define KG_DEVICE __attribute__((device, always_inline)) inline\n"
                         : "#define KG_DEVICE __device__ __forceinline__\n";
  text.append(hip ? formatv("#define KG_LANES {0}\n", target.lanes).str() : "")
      .append(Common)
      .append(hip ? Hip : Cuda)
      .append(target.hasDependentLaunch ? Hopper : "")
      .append(Convert);

  std::set<std::string> products, wrappers;
  kernel.walk([&](Operation *op) {
    TypeSwitch<Operation *>(op)
        .Case<simt::MmaOp, simt::WgmmaOp>([&](auto product) {
          if (products.insert(spellMma(op) + spell(product.getA().getType())).second)
            wrappers.insert(wrapperOf(product));
        })
        .Case<simt::TmaLoadOp, simt::TmaMulticastOp, simt::TmaIm2colOp, simt::TmaIm2colMulticastOp,
              simt::TmaStoreOp>(
            [&](auto copy) { wrappers.insert(tensorCopyWrapper(op, std::ssize(copy.getAt()))); });
  });
  return text + llvm::join(wrappers, "") + "\n";
}

} // namespace kgen
