// Picks a loader for each operand, and overlaps the loads with the matrix instructions.
#include "Pipelining.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_PIPELINETILES
#include "kgen/Passes.h.inc"

std::optional<SerialProgram> SerialProgram::match(tile::ProgramOp program) {
  auto ops = llvm::to_vector(llvm::make_pointer_range(*program.getBody()));
  if (program.getRole() != tile::Role::All || ops.size() != 3 || !isa<tile::LoopOp>(ops[1]) ||
      !isa<tile::StoreOp>(ops[2]))
    return std::nullopt;
  auto loop = cast<tile::LoopOp>(ops[1]);
  SerialProgram serial{program,
                       loop,
                       llvm::to_vector(loop.getOps<tile::StageOp>()),
                       llvm::to_vector(loop.getOps<tile::MmaOp>()),
                       cast<tile::StoreOp>(ops[2]),
                       Problem(cast<kg::NestOp>(program->getParentOp())).structure.gemm};
  if (!loop.getFirst().empty() || serial.slices.empty() ||
      !llvm::all_of(
          *loop.getBody(),
          llvm::IsaPred<tile::StageOp, tile::ReadOp, tile::DecodeOp, tile::MmaOp, tile::YieldOp>) ||
      !llvm::all_of(serial.slices, [](tile::MmaOp op) { return op.isSelected(); }) ||
      !llvm::all_of(serial.stages,
                    [](tile::StageOp op) { return op.getBuffer().getType().getLayout(); }))
    return std::nullopt;
  return serial;
}

namespace {

LogicalResult pipeline(tile::ProgramOp program) {
  FailureOr<Schedule> schedule = scheduleOf(program->getParentOfType<kg::GroupOp>());
  if (failed(schedule))
    return failure();
  bool isChain = !program->getBlock()->getOps<tile::KeysOp>().empty();
  if (isChain && succeeded(pipelineChain(program, *schedule)))
    return success();
  std::optional<SerialProgram> serial = SerialProgram::match(program);
  if (!serial)
    return program.emitOpError(
        "is not one loop that stages and multiplies its operands; run kgen-select-mma first");
  (schedule->kind == Kind::Wgmma ? specializeWarps : pipelineInSoftware)(*serial, *schedule);
  return success();
}

struct PipelineTiles : impl::PipelineTilesBase<PipelineTiles> {
  void runOnOperation() override {
    llvm::SetVector<tile::ProgramOp> open;
    getOperation().walk(
        [&](tile::StageOp op) { open.insert(op->getParentOfType<tile::ProgramOp>()); });
    if (!llvm::all_of(open, [](tile::ProgramOp program) { return succeeded(pipeline(program)); }))
      signalPassFailure();
  }
};

} // namespace
} // namespace kgen
