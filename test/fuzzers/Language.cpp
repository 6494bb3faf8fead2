// Parses the input as `.kg` text, and compiles its last op if it has one.
#include "Fuzzer.h"

#include "Frontend/Ast.h"

void kgen::tryInput(llvm::StringRef bytes) {
  try {
    std::vector<Op> ops = parseProgram(bytes.str(), "input.kg", {KGEN_LIBRARY});
    if (ops.empty())
      return;
    const Op &op = ops.back();
    // The text alone decides the call, so that a finding can be replayed.
    constexpr std::array<int64_t, 7> Extents = {16, 3, 64, 2, 130, 1, 8};
    std::map<std::string, std::vector<int64_t>> sizes;
    for (const auto &[name, isStar] : op.definition().sizes)
      sizes[name] = {Extents[name.front() % Extents.size()]};
    generateAll(op, op.exampleCall(sizes, {}), op.name().size() % 2 == 0 ? "sm_90" : "gfx942");
  } catch (const CompileError &error) {
    require(error.line >= 1 && error.column >= 1, "an error has a place");
  } catch (const std::invalid_argument &refusal) {
    require(*refusal.what() != 0, "a refusal has a message");
  }
}
