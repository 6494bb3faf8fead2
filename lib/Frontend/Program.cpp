// Loads a file with its imports.
#include "Checker.h"
#include "OpText.h"
#include "Parser.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/ConvertUTF.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace kgen {
namespace {

using ast::count, ast::File, ast::isReduction, ast::Loc, ast::MaxCallDepth, ast::MaxSourceBytes,
    ast::Module, ast::Name, ast::quote;
namespace fs = std::filesystem;

/// Leaves UTF-8 with line feeds and no byte order mark. Refuses text that is too long or is
/// invalid.
void prepareText(File &file, size_t mostBytes) {
  std::string saved = std::exchange(file.text, "");
  if (saved.starts_with("\xEF\xBB\xBF"))
    saved.erase(0, 3);
  if (saved.size() > mostBytes)
    ast::fail({&file}, "a file may have at most " + count(mostBytes, "byte"));
  if (llvm::ArrayRef<char> bytes(saved.data(), saved.size()); llvm::hasUTF16ByteOrderMark(bytes)) {
    std::string narrow;
    if (!llvm::convertUTF16ToUTF8String(bytes, narrow))
      ast::fail({&file}, "the text is not valid UTF-16");
    saved = std::move(narrow);
  }
  for (size_t at = 0; at < saved.size(); ++at)
    if (saved[at] != '\r' || saved[at + 1] != '\n')
      file.text += saved[at] == '\r' ? '\n' : saved[at];
  const auto *start = reinterpret_cast<const llvm::UTF8 *>(file.text.data()), *end = start;
  if (llvm::isLegalUTF8String(&end, start + file.text.size()))
    return;
  file.text.resize(end - start);
  Loc loc{&file};
  for (char c : file.text)
    loc = c == '\n' ? Loc{&file, loc.line + 1}
                    : Loc{&file, loc.line, loc.column + ((c & 0xC0) != 0x80)};
  fail(loc, "the text is not valid UTF-8");
}

class Loader {
public:
  Loader(Module &module, const std::vector<std::string> &folders)
      : module(module), folders(folders) {}

  File &load(const std::string &path, std::string text, size_t mostBytes = MaxSourceBytes) {
    File &file = module.files.emplace_back();
    file.path = path;
    file.text = std::move(text);
    prepareText(file, mostBytes);
    parse(file);
    chain.push_back(&file);
    for (const Name &name : file.imports)
      for (const auto &[key, definition] : file.imported.emplace_back(&loadImport(name))->scope)
        file.scope[key] = definition;
    chain.pop_back();

    std::map<std::string, Loc> own;
    auto define = [&](auto &definition) {
      const auto &[name, loc] = definition.name;
      if ((isReduction(name) || parseDType(name)) && ast::isTaken(name))
        fail(loc, quote(name) + " is already the name of a " +
                      (isReduction(name) ? "reduction" : "type"));
      if (auto [other, isNew] = own.emplace(name, loc); !isNew)
        fail(loc, quote(name) + " is also defined on line " + std::to_string(other->second.line));
      file.scope[name] = &definition;
    };
    std::ranges::for_each(file.fns, define);
    std::ranges::for_each(file.ops, define);
    check(file);
    return file;
  }

  /// Later files import it by `name`, and no folder is searched for that. It may hold the
  /// definitions of many files, so it has no limit.
  const File &loadPart(const std::string &name, std::string text) {
    const File &file = load("<" + name + ">", std::move(text), SIZE_MAX);
    parts[name] = &file;
    return file;
  }

private:
  const File &loadImport(const Name &name) {
    if (auto part = parts.find(name.text); part != parts.end())
      return *part->second;
    fs::path path = find(name);
    std::error_code error;
    auto same = [&](const File *file) { return fs::equivalent(file->path, path, error); };
    if (std::ranges::any_of(chain, same))
      fail(name.loc, quote(name.text) + " imports this file, directly or not");
    for (const File &file : module.files)
      if (same(&file))
        return file;
    if (chain.size() > MaxCallDepth)
      fail(name.loc, "imports are nested more than " + std::to_string(MaxCallDepth) + " deep");
    std::ifstream stream(path, std::ios::binary);
    // Four bytes more than the limit allow for a byte order mark and still show an excess.
    std::string text(std::min<uintmax_t>(fs::file_size(path, error), MaxSourceBytes + 4), '\0');
    if (!stream.read(text.data(), std::ssize(text)))
      fail(name.loc, "cannot read " + path.string());
    return load(path.string(), std::move(text));
  }

  /// A file is never its own import, so `rope.kg` may import the library's `rope`.
  fs::path find(const Name &name) const {
    std::vector<std::string> places = folders;
    if (chain.size() > 1)
      places.insert(places.begin(), fs::path(name.loc.file->path).parent_path().string());
    std::string sought;
    bool foundItself = false;
    for (const std::string &folder : places) {
      fs::path path = fs::path(folder) / (name.text + ".kg");
      std::error_code error;
      bool itself = fs::equivalent(path, name.loc.file->path, error);
      if (!itself && fs::is_regular_file(path, error))
        return path;
      foundItself |= itself;
      sought += (sought.empty() ? " in " : " or ") + (folder.empty() ? "." : folder);
    }
    fail(name.loc,
         foundItself ? "a file cannot import itself" : "cannot find " + name.text + ".kg" + sought);
  }

  Module &module;
  const std::vector<std::string> &folders;
  std::vector<const File *> chain;
  std::map<std::string, const File *> parts;
};

} // namespace

Op::Op(std::shared_ptr<const ast::Module> module, const ast::Op *definition)
    : owner(std::move(module)), node(definition) {}

const std::string &Op::name() const { return node->name.text; }
const std::vector<Parameter> &Op::parameters() const { return node->parameters; }
const std::vector<std::string> &Op::resultNames() const { return node->resultNames; }
const std::vector<std::string> &Op::dynamicSizes() const { return node->dynamicSizes; }

const std::string &Op::text() const {
  std::call_once(node->textOnce, [&] { node->text = textOf(*node); });
  return node->text;
}

std::vector<Op> parseProgram(const std::string &text, const std::string &path,
                             const std::vector<std::string> &importFolders) {
  auto module = std::make_shared<Module>();
  std::vector<Op> ops;
  for (const ast::Op &op : Loader(*module, importFolders).load(path, text).ops)
    ops.emplace_back(module, &op);
  return ops;
}

Op parseOpText(const std::string &text) {
  auto module = std::make_shared<Module>();
  const std::vector<std::string> noFolders;
  Loader loader(*module, noFolders);
  const File *last = nullptr;
  for (auto [index, part] : llvm::enumerate(ast::filesOf(text)))
    last = &loader.loadPart(ast::partName(index), part);
  if (!last || last->ops.empty())
    throw ValueError("the stored text of an op defines none");
  return {module, &last->ops.back()};
}

std::string_view sourceLine(const Op &op, const std::string &path, int line) {
  for (const File &file : op.module().files)
    if (file.path == path)
      return ast::lineAt({&file, line, 1});
  return {};
}

void throwCompileError(const Op &op, const std::string &path, int line, int column,
                       const std::string &cause) {
  for (const File &file : op.module().files)
    if (file.path == path)
      ast::fail({&file, line, column}, cause);
  fail(op.definition().name.loc, cause);
}

} // namespace kgen
