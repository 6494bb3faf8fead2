// Stands in for a HIPRTC and a comgr that know gfx950, by running clang. CLANG names that, and OCML
// AMD's library of mathematical functions.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace {

struct Program {
  std::string source, log, code;
};

/// The switches that comgr would link in for that library.
constexpr const char *Switches = R"(
#define SWITCH(type, name, value) \
  extern "C" __attribute__((constant, used)) const type __oclc_##name = value;
SWITCH(bool, unsafe_math_opt, false)
SWITCH(bool, finite_only_opt, false)
SWITCH(bool, correctly_rounded_sqrt32, true)
SWITCH(int, ISA_version, 9500)
)";

std::string read(const std::string &path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

} // namespace

extern "C" {

int amd_comgr_get_isa_count(size_t *count) { return *count = 1, 0; }
int amd_comgr_get_isa_name(size_t, const char **name) { return *name = "hsa--gfx950", 0; }

int hiprtcCreateProgram(Program **program, const char *source) {
  return *program = new Program{source}, 0;
}
int hiprtcDestroyProgram(Program **program) { return delete *program, 0; }

int hiprtcCompileProgram(Program *program, int count, const char **flags) {
  std::string folder = std::filesystem::temp_directory_path() / "kgen-clang-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    return 1;
  std::ofstream(folder + "/kernel.hip") << program->source << Switches;
  std::string command = "cd '" + folder +
                        "' && '" CLANG "' kernel.hip -o code -nogpulib --cuda-device-only "
                        "--no-gpu-bundle-output -Xclang -mlink-builtin-bitcode -Xclang '" OCML "'";
  for (int index = 0; index < count; ++index)
    if (std::string flag = flags[index]; !flag.starts_with("--hiprtc"))
      command += " " + flag;
  int status = std::system((command + " 2>log").c_str());
  program->log = read(folder + "/log");
  program->code = read(folder + "/code");
  std::filesystem::remove_all(folder);
  return status;
}

int hiprtcGetProgramLogSize(Program *program, size_t *size) {
  return *size = program->log.size(), 0;
}
int hiprtcGetProgramLog(Program *program, char *to) { return program->log.copy(to, -1), 0; }
int hiprtcGetCodeSize(Program *program, size_t *size) { return *size = program->code.size(), 0; }
int hiprtcGetCode(Program *program, char *to) { return program->code.copy(to, -1), 0; }
const char *hiprtcGetErrorString(int) { return "clang's error"; }

} // extern "C"
