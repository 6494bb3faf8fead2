// Takes the input as a config string, and compiles an op of the family that it asks for.
#include "Fuzzer.h"

#include "kgen/Target/Schedule.h"

namespace kgen {
namespace {

constexpr const char *Program = R"(
op map(x: T[M, N], w: T[N]) -> (y: T[M, N]) dynamic(M) { y[m, n] = x[m, n] * w[n] }
op reduce(x: T[M, K, N]) -> (y: T[M, K, N]) dynamic(M) {
  y[m, k, n] = x[m, k, n] - mean(j: x[m, j, n])
}
op product(a: T[M, K], b: T[N, K]) -> (c: T[M, N]) dynamic(M) {
  c[m, n] = sum(k: a[m, k] * b[n, k])
}
)";

void compileWith(const std::string &config, Kind kind) {
  static const std::vector<Op> Ops = parseProgram(Program, "ops.kg", {});
  const Op &op = Ops[isGemm(kind) ? 2 : kind <= Kind::Map ? 0 : 1];
  std::map<std::string, std::vector<int64_t>> sizes = {{"M", {200}}, {"N", {136}}};
  if (kind > Kind::Map)
    sizes["K"] = {1000};
  Call call = op.exampleCall(sizes, {});
  const char *target = kind == Kind::Mfma ? "gfx942" : "sm_90";
  std::string chosen;
  try {
    chosen = generateAll(op, call, target, {.config = config});
  } catch (const ValueError &refusal) {
    return require(*refusal.what() != 0, "a refusal has a message");
  }
  require(draftPlan(op, op.bind(call), lookupTarget(target), {.config = chosen}).config == chosen,
          "a plan's config reproduces it");
}

} // namespace

void tryInput(llvm::StringRef bytes) {
  Schedule first, again;
  if (!first.parse(bytes.split('+').first).empty())
    return;
  require(again.parse(first.str()).empty() && again.str() == first.str(),
          "a schedule reads back as it printed");
  compileWith(bytes.str(), first.kind.value_or(first.lookup(Field::BM) ? Kind::Mma : Kind::Rows));
}

} // namespace kgen
