// Compiles HIP source to an AMD code object.
#include "KernelCompiler.h"
#include "RtcLibrary.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Paths.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/BinaryFormat/ELF.h"
#include "llvm/BinaryFormat/MsgPackDocument.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Path.h"

#include <cstdlib>
#include <cstring>
#include <mutex>

#include <fcntl.h>
#include <unistd.h>

namespace kgen {
namespace {

/// Saves most of a compile's time. ROCm has it from 6.3.
constexpr llvm::StringLiteral NoHeaderFlag = "--hiprtc-no-builtin-header";
/// With that flag, a later ROCm would include clang's HIP headers, which need not be installed.
constexpr llvm::StringLiteral NoIncludesFlag = "-nogpuinc";
constexpr std::array<llvm::StringLiteral, 4> Flags = {NoHeaderFlag, NoIncludesFlag, "-std=c++17",
                                                      "-O3"};

/// The record at `offset`, with zeros for what lies past the end.
template <typename Record> Record recordAt(llvm::StringRef bytes, uint64_t offset) {
  Record record{};
  llvm::StringRef part = bytes.substr(offset, sizeof(Record));
  std::memcpy(&record, part.data(), part.size());
  return record;
}

/// The MessagePack note in which a code object describes its kernels.
llvm::StringRef findMetadata(llvm::StringRef binary) {
  namespace elf = llvm::ELF;
  auto file = recordAt<elf::Elf64_Ehdr>(binary, 0);
  for (uint64_t index = 0; index < file.e_phnum; ++index) {
    auto segment = recordAt<elf::Elf64_Phdr>(binary, file.e_phoff + index * file.e_phentsize);
    if (segment.p_type != elf::PT_NOTE)
      continue;
    for (llvm::StringRef notes = binary.substr(segment.p_offset, segment.p_filesz);
         !notes.empty();) {
      auto note = recordAt<elf::Elf64_Nhdr>(notes, 0);
      notes = notes.substr(sizeof(note) + llvm::alignTo(note.n_namesz, 4));
      if (note.n_type == elf::NT_AMDGPU_METADATA)
        return notes.take_front(note.n_descsz);
      notes = notes.substr(llvm::alignTo(note.n_descsz, 4));
    }
  }
  return "";
}

void readResourceUse(Kernel &kernel) {
  llvm::msgpack::Document document;
  if (!document.readFromBlob(findMetadata(kernel.binary), /*Multi=*/false) ||
      !document.getRoot().isMap())
    throw ToolchainError("HIPRTC made a code object with no metadata for " + kernel.key);
  auto &kernels = document.getRoot().getMap()["amdhsa.kernels"].getArray(/*Convert=*/true);
  auto &facts = kernels[0].getMap(/*Convert=*/true);
  auto number = [&](llvm::StringRef name) {
    llvm::msgpack::DocNode node = facts[name];
    bool known = !node.isEmpty() && node.getKind() == llvm::msgpack::Type::UInt;
    return known ? static_cast<int>(node.getUInt()) : 0;
  };
  // Where accumulators share the register file, the count includes them.
  kernel.registers = number(".vgpr_count");
  kernel.spillBytes = 4 * number(".vgpr_spill_count");
  kernel.scratchBytes = number(".private_segment_fixed_size");
}

/// HIPRTC crashes on an architecture that its comgr does not know.
void checkArchitecture(const std::string &comgrPath, const Target &target) {
  SharedLibrary comgr(comgrPath);
  int (*count)(size_t *) = nullptr;
  int (*nameAt)(size_t, const char **) = nullptr;
  comgr.bind(count, "amd_comgr_get_isa_count");
  comgr.bind(nameAt, "amd_comgr_get_isa_name");
  size_t size = 0;
  count(&size);
  std::vector<llvm::StringRef> known;
  for (size_t index = 0; index < size; ++index)
    if (const char *name = nullptr; nameAt(index, &name) == 0)
      known.push_back(llvm::StringRef(name).split("--").second);
  llvm::StringRef chip = llvm::StringRef(target.architecture).split(':').first;
  if (!llvm::is_contained(known, chip))
    throw ToolchainError("this ROCm (" + comgrPath + ") cannot compile for " + chip.str() +
                         ", which needs ROCm " + spellVersion(target.oldestToolkit) +
                         " or later. Install one, and name its folder in ROCM_PATH");
}

/// comgr reads TMPDIR itself, expands no '~', and takes each '%' for a place to put a random digit.
/// While this lives, such a variable names the same folder in a plain way.
class PlainTemporaryFolder {
public:
  PlainTemporaryFolder() {
    const char *given = std::getenv("TMPDIR");
    if (!given || std::strpbrk(given, "%~") == nullptr)
      return;
    int opened = open(temporaryFolder().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (opened < 0)
      throw ToolchainError(std::string("HIPRTC cannot use the folder ") + given +
                           " (see TMPDIR): " + std::generic_category().message(errno));
    // One number stays open for good, since another thread may read the variable meanwhile.
    static const int descriptor = opened;
    if (opened != descriptor) {
      dup3(opened, descriptor, O_CLOEXEC);
      close(opened);
    }
    original = given;
    setenv("TMPDIR",
           ("/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor)).c_str(), 1);
  }
  PlainTemporaryFolder(const PlainTemporaryFolder &) = delete;
  ~PlainTemporaryFolder() {
    if (!original.empty())
      setenv("TMPDIR", original.c_str(), 1);
  }

private:
  std::string original;
};

class Hiprtc final : public KernelCompiler {
public:
  Hiprtc(std::string path, std::string comgrPath)
      : path(std::move(path)), comgrPath(std::move(comgrPath)) {}

  std::string identity() const override {
    return "hiprtc " + fingerprintOf(path) + " " + fingerprintOf(comgrPath) + " " +
           llvm::join(Flags, " ");
  }

  void compile(const KernelSource &source, const Target &target, Kernel &kernel) const override {
    // comgr runs one action at a time anyway, and sets itself up without a lock.
    static std::mutex mutex;
    Lock lock(mutex);
    // This also loads comgr, which HIPRTC then finds by name.
    checkArchitecture(comgrPath, target);
    PlainTemporaryFolder folder;
    std::vector<std::string> flags(Flags.begin(), Flags.end());
    flags.push_back("--offload-arch=" + target.architecture);
    RtcLibrary(SharedLibrary(path), "hiprtc", "Code").compile(flags, kernel, NoHeaderFlag);
    readResourceUse(kernel);
  }

private:
  std::string path, comgrPath;
};

} // namespace

std::shared_ptr<const KernelCompiler> findHiprtc() {
  const std::vector<std::string> names = {"libhiprtc.so.[6-9]", "libhiprtc.so"};
  for (const std::string &path : findLibraries(names)) {
    std::vector<std::string> comgr =
        expandPattern(literalPattern(llvm::sys::path::parent_path(path)) + "/libamd_comgr.so*");
    if (!comgr.empty())
      return std::make_shared<Hiprtc>(path, comgr.front());
  }
  throw ToolchainError("HIPRTC was not found with libamd_comgr beside it; ROCm 6 or later has "
                       "both. kgen " +
                       describeSearch(names));
}

} // namespace kgen
