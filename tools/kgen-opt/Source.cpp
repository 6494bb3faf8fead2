#include "Source.h"

#include "kgen/Frontend/Instantiate.h"
#include "kgen/Support/Error.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace llvm;

namespace kgen {
namespace {

using Words = cl::list<std::string>;

struct Flags {
  cl::OptionCategory category{"The call that a .kg op is bound to"};
  cl::opt<std::string> op{"op", cl::desc("The op; by default the last"), cl::cat(category)};
  Words sizes{"size", cl::desc("Sizes, as B=4,S=32,32"), cl::CommaSeparated, cl::cat(category)};
  Words types{"type", cl::desc("Type variables, as T=f16"), cl::CommaSeparated, cl::cat(category)};
  Words strides{"strides", cl::desc("Strides of inputs, as x=1,64"), cl::CommaSeparated,
                cl::cat(category)};
  Words functions{"fn", cl::desc("Function parameters, as act=silu"), cl::CommaSeparated,
                  cl::cat(category)};
  Words omitted{"omit", cl::desc("Optional parameters to leave out"), cl::CommaSeparated,
                cl::cat(category)};
  cl::opt<bool> vjp{"vjp", cl::desc("Read the op's gradient instead"), cl::cat(category)};
  Words wrt{"wrt", cl::desc("Inputs to take gradients of; by default all float tensors"),
            cl::CommaSeparated, cl::cat(category)};
  Words saved{"saved", cl::desc("Results that the forward call saved"), cl::CommaSeparated,
              cl::cat(category)};
  Words folders{"I", cl::desc("A further folder to import from"), cl::Prefix, cl::cat(category)};
};

Flags flags; // NOLINT(bugprone-throwing-static-initialization): options register themselves.

/// "a=1,2,b=3" as {a: [1, 2], b: [3]}.
std::map<std::string, std::vector<std::string>> assignmentsOf(const Words &words) {
  std::map<std::string, std::vector<std::string>> assigned;
  std::string name;
  for (StringRef word : words) {
    if (word.contains('=')) {
      name = word.split('=').first.str();
      word = word.split('=').second;
      assigned[name].clear();
    }
    if (name.empty())
      throw ValueError(formatv("--{0} takes NAME=VALUE, not '{1}'", words.ArgStr, word));
    assigned[name].push_back(word.str());
  }
  return assigned;
}

std::map<std::string, std::vector<int64_t>> numbersOf(const Words &words) {
  std::map<std::string, std::vector<int64_t>> numbers;
  for (const auto &[name, values] : assignmentsOf(words))
    for (StringRef value : values)
      for (StringRef part : split(value, 'x'))
        if (part.getAsInteger(10, numbers[name].emplace_back()))
          throw ValueError(formatv("--{0}: '{1}' is not an integer", words.ArgStr, value));
  return numbers;
}

/// The spellings are those of the `kgen` command.
DType typeNamed(StringRef name) {
  std::string lower = name.lower();
  if (std::optional<DType> type = parseDType(StringSwitch<StringRef>(lower)
                                                 .Cases({"fp16", "float16", "half"}, "f16")
                                                 .Cases({"fp32", "float32", "float"}, "f32")
                                                 .Case("bfloat16", "bf16")
                                                 .Case("float8_e4m3fn", "f8e4m3")
                                                 .Case("float8_e5m2", "f8e5m2")
                                                 .Case("float8_e4m3fnuz", "f8e4m3fnuz")
                                                 .Case("float8_e5m2fnuz", "f8e5m2fnuz")
                                                 .Case("int8", "i8")
                                                 .Case("uint8", "u8")
                                                 .Case("int32", "i32")
                                                 .Case("int64", "i64")
                                                 .Default(lower)))
    return *type;
  throw ValueError(formatv("--type: '{0}' is not a type", name));
}

std::map<std::string, DType> typesGiven() {
  std::map<std::string, DType> types;
  for (const auto &[name, values] : assignmentsOf(flags.types))
    types[name] = typeNamed(values.back());
  return types;
}

Call callOf(const Op &op) {
  Call call = op.exampleCall(numbersOf(flags.sizes), typesGiven());

  auto argument = [&](const std::string &name) -> ArgumentSpec & {
    for (auto [parameter, spec] : zip(op.parameters(), call.arguments))
      if (parameter.name == name)
        return spec;
    throw ValueError(formatv("{0} has no parameter '{1}'", op.name(), name));
  };
  for (const auto &[name, strides] : numbersOf(flags.strides)) {
    auto *tensor = std::get_if<TensorSpec>(&argument(name));
    if (!tensor || tensor->shape.size() != strides.size())
      throw ValueError(
          formatv("--strides: '{0}' is not a tensor of rank {1}", name, strides.size()));
    tensor->strides = strides;
  }
  for (const auto &[name, values] : assignmentsOf(flags.functions))
    argument(name) = values.back();
  for (const std::string &name : flags.omitted)
    argument(name) = {};
  return call;
}

Op gradientOf(const Op &op) {
  std::vector<std::string> wrt = flags.wrt;
  Call call = op.exampleCall(numbersOf(flags.sizes), typesGiven());
  for (auto [parameter, argument] : zip(op.parameters(), call.arguments))
    if (const auto *tensor = std::get_if<TensorSpec>(&argument);
        flags.wrt.empty() && tensor && !isInteger(tensor->type) &&
        !is_contained(flags.omitted, parameter.name))
      wrt.push_back(parameter.name);
  return op.gradient(wrt, flags.saved);
}

/// The file's own folder, those of -I, and the library of the Python package that this is installed
/// with.
std::vector<std::string> importFoldersFor(const std::string &path) {
  StringRef own = sys::path::parent_path(path);
  std::vector<std::string> folders = {own.empty() ? "." : own.str()};
  append_range(folders, flags.folders);
  std::string program = sys::fs::getMainExecutable("kgen-opt", nullptr);
  std::string prefix = sys::path::parent_path(sys::path::parent_path(program)).str();
  folders.push_back(prefix + "/python/kgen/library");
  std::error_code error;
  for (sys::fs::directory_iterator entry(prefix + "/lib", error), end; entry != end && !error;
       entry.increment(error))
    folders.push_back(entry->path() + "/site-packages/kgen/library");
  erase_if(folders, [](const std::string &folder) { return !sys::fs::is_directory(folder); });
  return folders;
}

} // namespace

bool readsGradient() { return flags.vjp; }

mlir::OwningOpRef<mlir::ModuleOp> readSource(mlir::MLIRContext &context, StringRef text,
                                             const std::string &path) {
  std::vector<Op> ops = parseProgram(text.str(), path, importFoldersFor(path));
  auto found =
      find_if(reverse(ops), [](const Op &op) { return flags.op.empty() || op.name() == flags.op; });
  if (found == ops.rend())
    throw ValueError(flags.op.empty() ? path + " defines no op"
                                      : path + " defines no op '" + flags.op + "'");
  Op op = flags.vjp ? gradientOf(*found) : *found;
  return instantiate(context, op, op.bind(callOf(op)));
}

} // namespace kgen
