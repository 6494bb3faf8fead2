// Distributes products to warpgroups: tensor copies feed wgmma.
//
// Blocks stay resident and take tiles in turn. One thread, the producer, fills a ring of stages;
// the consumers multiply from it. Each stage has a `full` barrier, which counts its bytes in, and
// an `empty` one, which counts the consumers out. Both sides number the steps through all their
// tiles, so step s is in stage s % stages, during phase s / stages. The blocks of a cluster take
// neighbouring rows, and each loads part of the second operand for all.
//
// Two groups of consumers either halve each tile, or in ping-pong take whole tiles in turn, so that
// one stores while the other multiplies.
#include "kgen/Lowering/Gemm.h"
#include "kgen/Schedule/Box.h"

using namespace mlir;

namespace kgen {
namespace {

constexpr int64_t GroupThreads = 128, WarpRows = 16, GroupRows = 64;

/// A nest, with the boxes that the tile pass has made tensor maps for.
struct Part {
  Problem *problem;
  Layout layout;
  /// The first operand, then the second of each sum.
  SmallVector<Box> operands;
  SmallVector<Box> stores;
};

class WarpgroupLowering {
public:
  WarpgroupLowering(Kernel &kernel, const Problems &problems, const MatrixInstruction &instruction)
      : kernel(kernel), b(kernel.b), schedule(kernel.schedule), instruction(instruction),
        shape(instruction, kernel.settings, schedule), cluster(schedule[Field::CL]),
        stages(schedule[Field::Stages]), bytes(bytesOf(instruction.a)),
        depth(schedule[Field::BK] * bytes), lane(kernel.thread % kernel.lanes) {
    for (const auto &problem : problems) {
      const Gemm &gemm = problem->structure.gemm;
      Part part{problem.get(), layoutOf(problem->nest)};
      part.operands.push_back(*operandBox(gemm.a, part.layout, MDim, shape.swizzle, 1));
      for (Value operand : gemm.b)
        part.operands.push_back(*operandBox(operand, part.layout, NDim, shape.swizzle, cluster));
      part.stores = storeBoxes(problem->structure.stores, part.layout);
      llvm::erase_if(part.stores,
                     [](const Box &box) { return !box.accesses[0].op->hasAttr(kg::MapKey); });
      parts.push_back(std::move(part));
    }
  }

  void run() {
    ring = b.allocateShared(b.getI8Type(), stages * shape.stageBytes, 1024);
    stagingStart = b.sharedBytes();
    b.allocateShared(b.getI8Type(), shape.groups * 4 * 2 * WarpgroupGemm::StagingBytes);
    barriers = b.allocateShared(b.getI64Type(), 2 * stages + 2);
    // The shuffle tells the compiler that the whole warp agrees.
    warp = b.bounded(b.emit<simt::ShuffleOp>(Value(kernel.thread / kernel.lanes), b.index(0)),
                     kernel.threads / kernel.lanes);
    block = b.index(b.pure<simt::BlockIdOp>());
    setUp();
    kernel.waitForPredecessor();

    // 384 threads start with 168 registers each, which the producer's group mostly gives up.
    bool trades = shape.groups > 1;
    kernel.lowered->setAttr(simt::MinBlocksKey, b.getI64IntegerAttr(1));
    b.when(
        warp < 4 * shape.groups,
        [&] {
          if (trades)
            b.emit<simt::RegistersAcquireOp>(240);
          consume();
        },
        [&] {
          if (trades)
            b.emit<simt::RegistersReleaseOp>(24);
          b.when(b.equal(kernel.thread, b.index(shape.groups * GroupThreads)), [&] { produce(); });
        });
  }

private:
  Value full(Index step) { return b.advance(barriers, step % stages); }
  Value empty(Index step) { return b.advance(barriers, step % stages + stages); }
  Value turn(Index group) { return b.advance(barriers, group + 2 * stages); }
  Index phase(Index step) { return step / stages % 2; }
  Value mapOf(const Box &box) {
    return kernel.lowered.getArgument(
        box.accesses[0].op->getAttrOfType<IntegerAttr>(kg::MapKey).getInt());
  }

  void setUp() {
    b.when(b.isZero(kernel.thread), [&] {
      for (const Part &part : parts)
        for (const Box &box : llvm::concat<const Box>(part.operands, part.stores))
          b.emit<simt::TmaPrefetchOp>(mapOf(box));
      int64_t readers = 4 * (schedule[Field::PP] ? 1 : shape.groups) * cluster;
      for (int64_t stage = 0; stage < stages; ++stage) {
        b.emit<simt::MbarrierInitOp>(full(b.index(stage)), b.index(1));
        b.emit<simt::MbarrierInitOp>(empty(b.index(stage)), b.index(readers));
      }
      for (int64_t group = 0; group < 2 * schedule[Field::PP]; ++group)
        b.emit<simt::MbarrierInitOp>(turn(b.index(group)), b.index(4));
      b.emit<simt::MbarrierInitFenceOp>();
    });
    if (cluster == 1) {
      b.emit<simt::BarrierOp>();
      return;
    }
    b.emit<simt::ClusterArriveOp>();
    b.emit<simt::ClusterWaitOp>();
  }

  /// Visits the block's tiles, with the steps and the tiles before each. Returns the steps in all.
  Index forEachTile(function_ref<void(const Part &, const GemmTile &, Index, Index)> visit) {
    Index clusters = b.index(b.pure<simt::BlockCountOp>()) / cluster, next = block / cluster;
    Builder::Values before = {b.index(0), b.index(0)};
    for (const Part &part : parts) {
      Index count = tileCount(kernel, part.layout);
      before = b.loop(next, count, clusters, before, [&](Index number, ValueRange carried) {
        GemmTile tile = locateTile(kernel, part.layout, number, block % cluster);
        Index steps = b.index(carried[0]), tiles = b.index(carried[1]);
        visit(part, tile, steps, tiles);
        return Builder::Values{steps + tile.steps, tiles + 1};
      });
      // The next nest's tiles are dealt on from where this one's stopped.
      next = (next + clusters - count % clusters) % clusters;
    }
    return b.index(before[0]);
  }

  SmallVector<Value> coordinatesOf(const Box &box, const std::array<Index, 4> &origin) {
    SmallVector<Value> at;
    for (const Box::Side &side : box.sides) {
      Index position = origin[side.dim] / kernel.size(side.run.inner);
      position = side.run.outermost ? position : position % kernel.size(side.run.extent);
      at.push_back(position * (at.empty() ? std::ssize(box.accesses) : 1));
    }
    return at;
  }

  /// Where byte `k` of row `row` of a operand is in its stage, before swizzling. K-major boxes are
  /// `swizzle` bytes deep; transposed ones are 64 rows wide. `row` is a multiple of 8, or of 64.
  Index offsetOf(const Box &box, bool second, Index row, Index k) {
    int64_t rows = schedule[second ? Field::BN : Field::BM],
            start = second ? schedule[Field::BM] * depth : 0;
    if (box.transposed)
      return row * depth + k * GroupRows + start;
    return k / shape.swizzle * (rows * shape.swizzle) + row * shape.swizzle + k % shape.swizzle +
           start;
  }

  void fetch(const Part &part, size_t operand, std::array<Index, 4> origin, Index step) {
    const Box &box = part.operands[operand];
    bool second = operand > 0;
    GemmDim dim = second ? NDim : MDim;
    int64_t rows = part.layout[dim].tile(), pieces = second ? cluster : 1;
    Index piece = block % pieces;
    for (int64_t i = 0; i < (box.transposed ? rows / GroupRows : depth / shape.swizzle); ++i) {
      Index row = box.transposed ? b.index(i * GroupRows) : piece * (rows / pieces);
      Index k = box.transposed ? piece * (depth / pieces) : b.index(i * shape.swizzle);
      std::array<Index, 4> at = origin;
      at[dim] = at[dim] + row;
      at[KDim] = at[KDim] + k / bytes;
      int64_t firstRow = second ? static_cast<int64_t>(operand - 1) * rows : 0;
      Value to = b.advance(ring, step % stages * shape.stageBytes +
                                     offsetOf(box, second, row + firstRow, k));
      if (pieces == 1)
        b.emit<simt::TmaLoadOp>(to, mapOf(box), full(step), coordinatesOf(box, at));
      else
        b.emit<simt::TmaMulticastOp>(to, mapOf(box), full(step), b.index((1 << cluster) - 1),
                                     coordinatesOf(box, at));
    }
  }

  void produce() {
    // A fresh barrier counts as having finished the phase before its first.
    auto awaitEmpty = [&](Index step) {
      b.emit<simt::MbarrierWaitOp>(empty(step), phase(step) ^ b.index(1));
    };
    Index steps = forEachTile([&](const Part &part, const GemmTile &tile, Index before, Index) {
      Index rows = b.index(schedule[Field::BM]);
      if (const Box::Side *side = part.operands[0].shrinkingSide())
        rows = minimum(rows, kernel.size(side->run.extent));
      b.loop(b.index(0), tile.steps, b.index(1), [&](Index k) {
        Index step = before + k;
        awaitEmpty(step);
        b.emit<simt::MbarrierExpectOp>(full(step), (rows + schedule[Field::BN]) * depth);
        std::array<Index, 4> origin = tile.origin;
        origin[KDim] = origin[KDim] + k * (schedule[Field::BK] * schedule[Field::SK]);
        for (size_t operand = 0; operand < part.operands.size(); ++operand)
          fetch(part, operand, origin, step);
      });
    });
    // The block must stay until its peers have sent their last signal here.
    if (cluster > 1)
      b.loop(steps, steps + stages, b.index(1), awaitEmpty);
  }

  void consume() {
    Type type = isInteger(instruction.a) ? Type(b.getI32Type()) : b.getF32Type();
    auto registers = b.getType<simt::RegistersType>(
        shape.rowsPerGroup * schedule[Field::BN] / GroupThreads, type);
    Index group = warp / 4;
    firstRow = schedule[Field::PP] ? b.index(0) : group * shape.rowsPerGroup;

    forEachTile([&](const Part &part, const GemmTile &tile, Index before, Index tiles) {
      b.when(schedule[Field::PP] ? b.equal(tiles % 2, group) : b.boolean(true), [&] {
        // New for each tile, so that the epilogue can reuse the registers of the sums it has
        // stored.
        accumulators = b.emit<simt::RegistersOp>(registers);
        totals = shape.promotes ? Value(b.emit<simt::RegistersOp>(registers)) : accumulators;
        Epilogue epilogue(kernel, *part.problem, part.layout, tile, totals,
                          part.layout[NDim].tile() / 2);
        SmallVector<Chunk> chunks = chunksOf(part);
        // Loads for one chunk are in flight while the one before is stored, if registers allow.
        bool looksAhead =
            shape.accumulators + 2 * epilogue.prefetchRegisters(chunks[0].elements) <= 200;
        if (looksAhead)
          epilogue.prefetch(chunks[0].elements);
        if (schedule[Field::PP])
          b.emit<simt::MbarrierWaitOp>(turn(group), (tiles / 2 + group + 1) % 2);
        multiply(part, tile, before);
        slabs = 0;
        for (auto [index, chunk] : llvm::enumerate(chunks)) {
          epilogue.prefetch(chunks[std::min(index + looksAhead, chunks.size() - 1)].elements);
          storeChunk(part, tile, epilogue, chunk);
        }
      });
    });
    if (llvm::any_of(parts, [](const Part &part) { return !part.stores.empty(); }))
      b.when(b.isZero(lane), [&] { b.emit<simt::TmaWaitOp>(0); });
  }

  void release(Index step) {
    b.when(lane < cluster, [&] {
      if (cluster > 1)
        b.emit<simt::MbarrierArrivePeerOp>(empty(step), lane);
      else
        b.emit<simt::MbarrierArriveOp>(empty(step));
    });
  }

  /// The descriptor of a operand's rows from `row` on, at byte `k` of a step.
  Value descriptorOf(const Box &box, bool second, Index step, Index row, int64_t k) {
    int64_t mode = box.rowBytes == 128 ? 1 : box.rowBytes == 64 ? 2 : 3;
    int64_t betweenGroups = 8 * box.rowBytes,
            betweenSlabs = box.transposed ? depth * GroupRows : 16;
    auto fields = static_cast<int64_t>(static_cast<uint64_t>(mode) << 62) |
                  betweenGroups >> 4 << 32 | betweenSlabs >> 4 << 16;
    // Only a constant differs between the instructions of a step.
    Index offset = step % stages * shape.stageBytes + offsetOf(box, second, row, b.index(k));
    Value start = b.pure<simt::DescriptorOp>(b.advance(ring, offset + -offset.offset),
                                             b.constant(b.getI64IntegerAttr(fields)));
    return b.pure<arith::AddIOp>(start, b.constant(b.getI64IntegerAttr(offset.offset >> 4)));
  }

  void multiply(const Part &part, const GemmTile &tile, Index before) {
    const Box &first = part.operands[0], &second = part.operands[1];
    int64_t columns = schedule[Field::BN],
            count = cast<simt::RegistersType>(totals.getType()).getCount();

    b.loop(b.index(0), tile.steps, b.index(1), [&](Index k) {
      Index step = before + k;
      Value later = b.index(0) < k;
      b.emit<simt::MbarrierWaitOp>(full(step), phase(step));
      b.emit<simt::WgmmaFenceOp>();
      for (int64_t at = 0; at < depth; at += 32)
        for (int64_t row = 0; row < shape.rowsPerGroup; row += GroupRows)
          b.emit<simt::WgmmaOp>(accumulators, descriptorOf(first, false, step, firstRow + row, at),
                                descriptorOf(second, true, step, b.index(0), at),
                                at > 0 || shape.promotes ? b.boolean(at > 0) : later,
                                row * columns / GroupThreads, instruction.name, columns,
                                first.transposed, second.transposed);
      b.emit<simt::WgmmaCommitOp>();
      if (!shape.promotes) {
        // This step's products run on while the stage before is handed back.
        b.emit<simt::WgmmaWaitOp>(1);
        return b.when(later, [&] { release(step - b.index(1)); });
      }
      b.emit<simt::WgmmaWaitOp>(0);
      b.emit<simt::PinOp>(accumulators);
      release(step);
      for (int64_t i = 0; i < count; ++i) {
        auto get = [&](Value registers) {
          return b.emit<simt::GetOp>(b.getF32Type(), registers, i);
        };
        b.emit<simt::SetOp>(b.emit<arith::AddFOp>(get(totals), get(accumulators)), totals, i);
      }
    });
    if (schedule[Field::PP])
      b.when(b.isZero(lane),
             [&] { b.emit<simt::MbarrierArriveOp>(turn((warp / 4) ^ b.index(1))); });
    if (!shape.promotes) {
      b.emit<simt::WgmmaWaitOp>(0);
      b.emit<simt::PinOp>(accumulators);
      release(before + tile.steps - b.index(1));
    }
  }

  /// A warp's 16 rows of some columns.
  struct Chunk {
    Index row;
    int64_t column;
    SmallVector<Epilogue::Element> elements;
  };

  SmallVector<Chunk> chunksOf(const Part &part) {
    int64_t columns = part.layout[NDim].tile(), width = part.stores.empty() ? 32 : 0;
    for (const Box &box : part.stores)
      width = std::max(width, box.sides[0].length);
    SmallVector<Chunk> chunks;
    for (int64_t row = 0; row < shape.rowsPerGroup; row += GroupRows)
      for (int64_t from = 0; from < columns; from += width) {
        Chunk chunk{firstRow + warp % 4 * WarpRows + row, from};
        for (int64_t column = from; column < std::min(from + width, columns);
             column += instruction.n)
          for (int64_t r = 0; r < 4; ++r)
            chunk.elements.push_back({chunk.row + placeOf(instruction.resultRow, lane, r),
                                      placeOf(instruction.resultColumn, lane, r) + column,
                                      row * schedule[Field::BN] / GroupThreads + column / 2 + r});
        chunks.push_back(std::move(chunk));
      }
    return chunks;
  }

  void storeChunk(const Part &part, const GemmTile &tile, Epilogue &epilogue, const Chunk &chunk) {
    SmallVector<Operation *> direct = part.problem->structure.stores;
    for (const Box &box : part.stores) {
      for (const Access &access : box.accesses)
        llvm::erase(direct, access.op);
      int64_t width = box.sides[0].length;
      for (int64_t from = 0; from < std::ssize(chunk.elements) * 2; from += width) {
        std::array<Index, 4> origin = tile.origin;
        origin[MDim] = origin[MDim] + chunk.row;
        origin[NDim] = origin[NDim] + (chunk.column + from);
        storeSlab(box, origin, epilogue, ArrayRef(chunk.elements).slice(from / 2, width / 2));
      }
    }
    epilogue.store(direct, chunk.elements, b.boolean(true));
  }

  /// Each warp alternates between two buffers of its own, so it waits for no other warp.
  void storeSlab(const Box &box, const std::array<Index, 4> &origin, Epilogue &epilogue,
                 ArrayRef<Epilogue::Element> elements) {
    kg::TensorType type = box.accesses[0].type();
    int64_t size = type.getElementBytes(), perChunk = 16 / size, members = std::ssize(box.accesses);
    Value memory =
        b.pure<simt::SharedOp>(b.getType<simt::PointerType>(type.getElementType()), stagingStart);
    Index buffer = (warp * 2 + slabs % 2) * (WarpgroupGemm::StagingBytes / size);

    SmallVector<std::pair<Value, Index>> writes;
    for (auto [index, element] : llvm::enumerate(elements))
      for (auto [member, access] : llvm::enumerate(box.accesses)) {
        Index row = placeOf(instruction.resultRow, lane, static_cast<int64_t>(index % 4));
        Index column =
            (element.column + -elements[0].column.offset) * members + static_cast<int64_t>(member);
        Index chunk = column / perChunk ^ row / (128 / box.rowBytes) % (box.rowBytes / 16);
        writes.emplace_back(epilogue.valueOf(access.op, element),
                            buffer + row * (box.rowBytes / size) + chunk * perChunk +
                                column % perChunk);
      }

    // A tile's first slab cannot know which buffer the tile before used last.
    b.when(b.isZero(lane), [&] { b.emit<simt::TmaWaitOp>(slabs == 0 ? 0 : 1); });
    b.emit<simt::WarpBarrierOp>();
    for (auto &[value, offset] : writes)
      b.store(value, memory, offset, b.boolean(true));
    b.emit<simt::AsyncFenceOp>();
    b.emit<simt::WarpBarrierOp>();
    b.when(b.isZero(lane), [&] {
      b.emit<simt::TmaStoreOp>(b.advance(memory, buffer), mapOf(box), coordinatesOf(box, origin));
      b.emit<simt::TmaCommitOp>();
    });
    ++slabs;
  }

  Kernel &kernel;
  Builder &b;
  const Schedule &schedule;
  const MatrixInstruction &instruction;
  WarpgroupGemm shape;
  /// `depth` is BK in bytes.
  int64_t cluster, stages, bytes, depth;
  SmallVector<Part, 1> parts;
  Index lane, warp, block, firstRow;
  Value ring, barriers, accumulators, totals;
  int64_t stagingStart = 0;
  /// Those stored so far of the current tile.
  int64_t slabs = 0;
};

} // namespace

void lowerWarpgroupGemms(Kernel &kernel, const Problems &problems, StringRef instruction) {
  WarpgroupLowering(kernel, problems, *MatrixInstruction::named(instruction)).run();
}

} // namespace kgen
