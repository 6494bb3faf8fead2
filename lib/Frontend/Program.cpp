// Loads a file with its imports.
#include "Checker.h"
#include "Parser.h"

#include "llvm/Support/ConvertUTF.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace kgen {
namespace {

using ast::count, ast::Declaration, ast::Definition, ast::File, ast::Fn, ast::isReduction, ast::Loc,
    ast::MaxCallDepth, ast::MaxSourceBytes, ast::Module, ast::Name, ast::quote;
namespace fs = std::filesystem;

/// Drops a byte order mark, and refuses text that is too long or is not UTF-8.
void prepareText(File &file) {
  if (file.text.starts_with("\xEF\xBB\xBF"))
    file.text.erase(0, 3);
  if (file.text.size() > MaxSourceBytes) {
    file.text.clear();
    ast::fail({&file}, "a file may have at most " + count(MaxSourceBytes, "byte"));
  }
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

  File &load(const std::string &path, std::string text) {
    File &file = module.files.emplace_back();
    file.path = path;
    file.text = std::move(text);
    prepareText(file);
    parse(file);
    chain.push_back(&file);
    for (const Name &name : file.imports)
      for (const auto &[key, definition] : loadImport(name).scope)
        file.scope[key] = definition;
    chain.pop_back();

    std::map<std::string, Loc> own;
    auto define = [&](auto &definition) {
      const auto &[name, loc] = definition.name;
      if (isReduction(name) || parseDType(name))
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

private:
  const File &loadImport(const Name &name) {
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
};

void appendText(const Definition &definition, std::set<const Definition *> &seen,
                std::string &text) {
  if (!seen.insert(&definition).second)
    return;
  for (const Definition *callee : definition.callees)
    appendText(*callee, seen, text);
  text.append(definition.source).push_back('\n');
}

std::string textOf(const ast::Op &op) {
  std::string text;
  if (op.forward) {
    for (const auto *list : {&op.inputs, &op.results}) {
      text += list == &op.inputs ? "# vjp of" : " ->";
      for (const Declaration &declared : *list)
        text += " " + declared.name.text;
    }
    return text + "\n" + textOf(*op.forward);
  }
  std::set<const Definition *> seen;
  // A caller may pass any function that the file can name.
  if (std::ranges::count(op.inputs, Parameter::Kind::Function, &Declaration::kind))
    for (const auto &[name, definition] : op.name.loc.file->scope)
      if (Fn *const *fn = std::get_if<Fn *>(&definition))
        appendText(**fn, seen, text);
  appendText(op, seen, text);
  return text;
}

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

void throwCompileError(const Op &op, const std::string &path, int line, int column,
                       const std::string &cause) {
  for (const File &file : op.module().files)
    if (file.path == path)
      ast::fail({&file, line, column}, cause);
  fail(op.definition().name.loc, cause);
}

} // namespace kgen
