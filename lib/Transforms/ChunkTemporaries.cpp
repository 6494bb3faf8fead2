// Runs the kernels around a huge temporary on one chunk of an axis at a time.
#include "Statements.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
#define GEN_PASS_DEF_CHUNKTEMPORARIES
#include "kgen/Passes.h.inc"

namespace {

constexpr int64_t HugeBytes = 1 << 30, ChunkBytes = 192 << 20, MostChunks = 32;
/// Shorter chunks would starve a GEMM's tiles, or spend its time on adding up the chunks' sums.
constexpr int64_t ShortestChunk = 1024, ShortestSummed = 4096, TileMultiple = 256;

int64_t bytesOf(Value tensor) {
  auto type = cast<kg::TensorType>(tensor.getType());
  kg::Symbols symbols(tensor.getDefiningOp());
  int64_t bytes = type.getElementBytes();
  for (kg::SizeAttr extent : type.getShape())
    bytes *= symbols.valueOf(extent);
  return bytes;
}

std::optional<size_t> placeOf(Value axis, const Access &access) {
  auto found = llvm::find(access.subscripts, axis);
  return found == access.subscripts.end()
             ? std::nullopt
             : std::optional<size_t>(found - access.subscripts.begin());
}

/// A nest that takes part.
struct Member {
  /// Null unless every store of the nest keeps `axis`, or all come after one sum over it.
  static std::optional<Member> match(kg::NestOp nest, Value axis) {
    FreeAxes free;
    Member member{axis};
    for (const Access &access : accessesOf(nest))
      if (llvm::count_if(access.subscripts, [&](Value subscript) {
            return llvm::is_contained(free.of(subscript), axis);
          }) != placeOf(axis, access).has_value())
        return std::nullopt;
    for (auto reduce : nest.getOps<kg::ReduceOp>()) {
      bool sweeps = llvm::is_contained(reduce.getAxes(), axis);
      if (isChained(reduce) ||
          (sweeps && (member.sum || reduce.getKind() != kg::Reduction::Sum ||
                      !reduce.getType().isF32() || !reduce.getBounds().empty())))
        return std::nullopt;
      member.sum = sweeps ? reduce : member.sum;
    }
    bool fits =
        llvm::all_of(axis.getUsers(),
                     llvm::IsaPred<kg::LoadOp, kg::StoreOp, kg::ReduceOp, arith::IndexCastOp>) &&
        llvm::all_of(accessesOf(storesOf(nest)), [&](const Access &store) {
          return member.sum ? !placeOf(axis, store) && !store.isIrregular()
                            : placeOf(axis, store).has_value();
        });
    if (member.sum)
      fits &= llvm::count_if(nest.getOps<kg::ReduceOp>(), isMajor) == isMajor(member.sum) &&
              sameSet(free.of(member.sum.getResult()), free.domainOf(storesOf(nest).front()));
    return fits && !nest.getClauseAttr() ? std::optional(member) : std::nullopt;
  }

  Value axis;
  kg::ReduceOp sum;
  /// With a `sum`, the temporary in which the chunks add theirs up, and its subscripts.
  Value total;
  Axes kept;
};

/// The temporaries that shrink to one chunk, and all the nests that touch them.
class Chunking {
public:
  Chunking(func::FuncOp function, kg::SizeAttr extent, bool isEager)
      : function(function), extent(extent), isEager(isEager), b(function.getContext()) {}

  /// Adds `temporary` if that is possible, and then the other large ones of its nests.
  bool shrink(Value temporary, size_t place) {
    if (shrunk.contains(temporary) || isInout(temporary) ||
        cast<kg::TensorType>(temporary.getType()).getShape()[place] != extent ||
        !chunkTypeOf(temporary, place, 1))
      return false;
    llvm::MapVector<Operation *, Member> joined = members;
    for (Operation *user : temporary.getUsers()) {
      std::optional<Access> access = Access::of(user);
      Value axis = access ? access->subscripts[place] : Value();
      if (!axis || !axis.getDefiningOp<kg::AxisOp>() || extentOf(axis) != extent)
        return false;
      std::optional<Member> member = Member::match(cast<kg::NestOp>(user->getParentOp()), axis);
      if (!member || joined.try_emplace(user->getParentOp(), *member).first->second.axis != axis)
        return false;
    }
    members = joined;
    shrunk[temporary] = place;
    for (auto &[nest, member] : joined)
      for (const Access &access : accessesOf(cast<kg::NestOp>(nest)))
        if (std::optional<size_t> along = placeOf(member.axis, access);
            along && access.tensor.getDefiningOp<kg::AllocOp>() &&
            (isEager || bytesOf(access.tensor) > ChunkBytes))
          shrink(access.tensor, *along);
    return true;
  }

  /// Chooses the chunks. Returns the bytes that they save, or 0 if they are wrong or do not pay.
  int64_t plan() {
    int64_t whole = 0, totals = 0, count = extent.getFactor();
    for (Value temporary : shrunk.keys())
      whole += bytesOf(temporary);
    FreeAxes free;
    for (Member &member : members.values())
      totals += member.sum ? 4 * countOf(free.of(member.sum.getResult())) : 0;
    // Few choices, so that dynamic sizes lead to few kernels.
    int64_t chunks =
        std::min<int64_t>(llvm::PowerOf2Ceil(divideCeilSigned(whole, ChunkBytes)), MostChunks);
    length = std::max<int64_t>(llvm::alignTo(divideCeilSigned(count, chunks), TileMultiple),
                               totals > 0 ? ShortestSummed : ShortestChunk);
    if (isEager)
      length = divideCeilSigned(count, 3);
    int64_t left = whole / count * length + totals;
    if (length >= count || (!isEager && 4 * left > whole) || !keepsOrder())
      return 0;
    return std::max<int64_t>(whole - left, 1);
  }

  void apply() {
    b.setInsertionPoint(*function.getOps<kg::GroupOp>().begin());
    SmallVector<kg::NestOp> nests = orderedMembers();
    FreeAxes free;
    for (auto &[nest, member] : members)
      if (member.sum) {
        member.kept = sortLike(largestOf(accessesOf(storesOf(cast<kg::NestOp>(nest)))),
                               free.of(member.sum.getResult()));
        member.total = allocate("total", b.getF32Type(), member.kept);
        member.total.getDefiningOp()->setAttr(kg::InoutKey, b.getUnitAttr());
      }
    for (auto [temporary, place] : shrunk)
      temporary.setType(chunkTypeOf(temporary, place, length));

    Operation *last = nests.back()->getParentOp();
    b.setInsertionPointAfter(last);
    if (llvm::any_of(members.values(), [](Member &member) {
          return llvm::any_of(member.axis.getUsers(), llvm::IsaPred<arith::IndexCastOp>);
        }))
      numberPositions();
    for (int64_t first = 0; first < extent.getFactor(); first += length)
      for (kg::NestOp nest : nests)
        addChunk(nest, first);
    for (kg::NestOp nest : nests)
      (llvm::hasSingleElement(*nest->getBlock()) ? nest->getParentOp() : nest)->erase();
  }

private:
  /// Dense, with the axes in the same order. Null if the temporary is padded along another axis.
  static kg::TensorType chunkTypeOf(Value temporary, size_t place, int64_t length) {
    auto type = cast<kg::TensorType>(temporary.getType());
    kg::Symbols symbols(temporary.getDefiningOp());
    auto order = llvm::to_vector(llvm::reverse(llvm::seq<size_t>(type.getRank())));
    llvm::stable_sort(order, [&](size_t x, size_t y) {
      return symbols.valueOf(type.getStrides()[x]) < symbols.valueOf(type.getStrides()[y]);
    });
    SmallVector<kg::SizeAttr> shape(type.getShape()), strides(shape.size());
    shape[place] = kg::SizeAttr::get(type.getContext(), length);
    auto stride = kg::SizeAttr::get(type.getContext(), 1);
    for (auto [rank, each] : llvm::enumerate(order)) {
      if (size_t inner = rank > 0 ? order[rank - 1] : place;
          inner != place && type.getStrides()[each] != type.getStrides()[inner] * shape[inner])
        return {};
      strides[each] = std::exchange(stride, stride * shape[each]);
    }
    return kg::TensorType::get(type.getContext(), type.getElementType(), shape, strides, 16);
  }

  SmallVector<kg::NestOp> orderedMembers() {
    SmallVector<kg::NestOp> nests;
    function.walk([&](kg::NestOp nest) {
      if (members.contains(nest))
        nests.push_back(nest);
    });
    return nests;
  }

  /// A call may write a result over an input of the same shape.
  static bool mayMeet(const Access &store, const Access &other) {
    Value x = kg::rootOf(store.tensor), y = kg::rootOf(other.tensor);
    auto shapeOf = [](Value root) { return cast<kg::TensorType>(root.getType()).getShape(); };
    return x == y || (isa<BlockArgument>(x) && isa<BlockArgument>(y) && !other.writes() &&
                      shapeOf(x) == shapeOf(y));
  }

  /// Whether the members can interleave, and all wait for the other nests that lie between them.
  bool keepsOrder() {
    SmallVector<std::pair<Access, Member *>> earlier;
    auto conflict = [](const Access &store, Member *writer, const Access &other, Member *reader) {
      if (!store.writes() || store.op == other.op || !mayMeet(store, other))
        return false;
      if (!writer || !reader)
        return true;
      // The last chunk stores a sum, after all the loads that came before it.
      if (writer->sum)
        return writer != reader && kg::rootOf(store.tensor) == kg::rootOf(other.tensor);
      return placeOf(writer->axis, store) != placeOf(reader->axis, other) ||
             (store.tensor != other.tensor &&
              (store.tensor.getDefiningOp() || other.tensor.getDefiningOp()));
    };
    Operation *last = orderedMembers().back()->getParentOp();
    for (auto group : function.getOps<kg::GroupOp>()) {
      for (kg::NestOp nest : group.getNests()) {
        Member *member = members.contains(nest) ? &members[nest] : nullptr;
        for (const Access &access : accessesOf(nest)) {
          for (auto &[other, owner] : earlier)
            if (conflict(access, member, other, owner) || conflict(other, owner, access, member))
              return false;
          if (member)
            earlier.emplace_back(access, member);
        }
      }
      if (group == last)
        break;
    }
    return true;
  }

  Value allocate(StringRef name, Type element, ArrayRef<Value> axes) {
    return temporaryBefore(*function.getOps<kg::GroupOp>().begin(), shrunk.front().first.getLoc(),
                           element, shapeOf(axes), name,
                           "the kernels take a huge temporary in chunks");
  }

  /// A chunk loads its positions along the axis. Constant offsets would give each chunk kernels of
  /// its own to compile.
  void numberPositions() {
    Location loc = shrunk.front().first.getLoc();
    auto inside = ImplicitLocOpBuilder::atBlockEnd(loc, kg::GroupOp::create(b, loc).getBody());
    inside.setInsertionPointToEnd(kg::NestOp::create(inside).getBody());
    Value axis = kg::AxisOp::create(inside, "position", extent);
    positions = allocate("positions", b.getI32Type(), axis);
    kg::StoreOp::create(inside, arith::IndexCastOp::create(inside, b.getI32Type(), axis), positions,
                        axis);
  }

  /// `count` positions from `first` on, along one axis of a tensor.
  Value slice(Value tensor, size_t place, int64_t first, kg::SizeAttr count) {
    auto type = cast<kg::TensorType>(tensor.getType());
    SmallVector<kg::SizeAttr> shape(type.getShape());
    if (std::exchange(shape[place], count) == count)
      return tensor;
    SmallVector<Attribute> offset;
    if (auto view = tensor.getDefiningOp<kg::ViewOp>())
      llvm::append_range(offset, view.getOffset());
    kg::SizeAttr stride = type.getStrides()[place];
    if (first > 0)
      offset.push_back(stride * first);
    int64_t alignment = std::gcd(type.getAlignment(), kg::Symbols(function).multipleOf(stride) *
                                                          length * type.getElementBytes());
    OpBuilder top(*function.getOps<kg::GroupOp>().begin());
    return top.createOrFold<kg::ViewOp>(tensor.getLoc(),
                                        kg::TensorType::get(b.getContext(), type.getElementType(),
                                                            shape, type.getStrides(), alignment),
                                        kg::rootOf(tensor), b.getArrayAttr(offset));
  }

  void addChunk(kg::NestOp original, int64_t first) {
    Member &member = members[original];
    auto count = b.getAttr<kg::SizeAttr>(std::min(length, extent.getFactor() - first));
    IRMapping copies;
    auto inside = ImplicitLocOpBuilder::atBlockEnd(
        original.getLoc(), kg::GroupOp::create(b, original.getLoc()).getBody());
    auto nest = cast<kg::NestOp>(inside.clone(*original, copies));
    Value axis = copies.lookup(member.axis);
    axis.getDefiningOp<kg::AxisOp>().setExtentAttr(count);

    DenseMap<std::pair<Value, size_t>, Value> slices;
    for (const Access &access : accessesOf(nest))
      if (std::optional<size_t> place = placeOf(axis, access)) {
        Value &part = slices[{access.tensor, *place}];
        if (!part)
          part = slice(access.tensor, *place, shrunk.contains(access.tensor) ? 0 : first, count);
        access.op->replaceUsesOfWith(access.tensor, part);
      }
    for (Operation *user : llvm::to_vector(axis.getUsers()))
      if (auto cast = dyn_cast<arith::IndexCastOp>(user)) {
        inside.setInsertionPoint(cast);
        Value position = kg::LoadOp::create(inside, slice(positions, 0, first, count), axis);
        cast.replaceAllUsesWith(inside.createOrFold<kg::RoundOp>(position, cast.getType()));
      }
    if (member.sum)
      addUp(nest, copies, member, first);
    eraseDeadOps(nest);
  }

  /// Only the last chunk goes on to the nest's own stores.
  void addUp(kg::NestOp nest, IRMapping &copies, Member &member, int64_t first) {
    Value sum = copies.lookup(member.sum.getResult()), total = sum;
    auto kept = llvm::map_to_vector(member.kept, [&](Value axis) { return copies.lookup(axis); });
    ImplicitLocOpBuilder after(sum.getLoc(), b.getContext());
    after.setInsertionPointAfterValue(sum);
    if (first > 0) {
      total = arith::AddFOp::create(after, sum, kg::LoadOp::create(after, member.total, kept));
      sum.replaceAllUsesExcept(total, total.getDefiningOp());
    }
    if (first + length >= extent.getFactor())
      return;
    for (Operation *store : storesOf(nest))
      store->erase();
    after.setInsertionPointToEnd(nest.getBody());
    kg::StoreOp::create(after, total, member.total, kept);
  }

  func::FuncOp function;
  kg::SizeAttr extent;
  bool isEager;
  OpBuilder b;
  llvm::MapVector<Operation *, Member> members;
  /// Each with the place of the axis.
  llvm::MapVector<Value, size_t> shrunk;
  int64_t length = 0;
  Value positions;
};

struct ChunkTemporaries : impl::ChunkTemporariesBase<ChunkTemporaries> {
  void runOnOperation() override {
    // Chunks change the order of sums with the number of rows.
    if (getOperation()->hasAttr(kg::LiteralPlanKey) ||
        getOperation()->hasAttr(kg::BatchInvariantKey))
      return;
    bool isEager = std::getenv("KGEN_CHUNK_ALL") != nullptr;
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (kg::AllocOp temporary : llvm::to_vector(function.getOps<kg::AllocOp>()))
        if (!temporary->use_empty() && bytesOf(temporary) > (isEager ? 0 : HugeBytes))
          chunk(function, temporary, isEager);
  }

  static void chunk(func::FuncOp function, kg::AllocOp temporary, bool isEager) {
    std::optional<Chunking> best;
    int64_t most = 0;
    for (auto [place, extent] : llvm::enumerate(temporary.getType().getShape())) {
      Chunking chunking(function, extent, isEager);
      if (!extent.isStatic() || !chunking.shrink(temporary, place))
        continue;
      if (int64_t saved = chunking.plan(); saved > most) {
        most = saved;
        best.emplace(std::move(chunking));
      }
    }
    if (best)
      best->apply();
  }
};

} // namespace
} // namespace kgen
