#include "OpText.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

namespace kgen::ast {
namespace {

constexpr llvm::StringLiteral FilesMark = "# files";

using Definitions = llvm::SetVector<const Definition *>;
using Files = llvm::SetVector<const File *>;

/// Adds `node` after all that it leads to. There are no cycles.
template <typename Node, typename Edges>
void addInOrder(const Node *node, Edges edges, llvm::SetVector<const Node *> &found) {
  if (found.contains(node))
    return;
  for (const Node *next : node->*edges)
    addInOrder(next, edges, found);
  found.insert(node);
}

Definitions reachedFrom(const Op &op) {
  Definitions reached;
  // A caller may pass any function that the file can name.
  if (std::ranges::count(op.inputs, Parameter::Kind::Function, &Declaration::kind))
    for (const auto &[name, definition] : op.name.loc.file->scope)
      if (Fn *const *fn = std::get_if<Fn *>(&definition))
        addInOrder<Definition>(*fn, &Definition::callees, reached);
  addInOrder<Definition>(&op, &Definition::callees, reached);
  return reached;
}

/// Whether `file` means something else by the name of `definition`.
bool disagrees(const File &file, const Definition &definition) {
  auto found = file.scope.find(definition.name.text);
  if (found == file.scope.end())
    return isTaken(definition.name.text) || file.builtins.contains(definition.name.text);
  return std::visit([&](const Definition *own) { return own != &definition; }, found->second);
}

std::string keepApart(const File &top, const Definitions &reached) {
  Files files;
  addInOrder(&top, &File::imported, files);
  std::string header(FilesMark), texts;
  for (const File *file : files) {
    size_t before = texts.size();
    for (const File *imported : file->imported)
      texts += "import " + partName(llvm::find(files, imported) - files.begin()) + "\n";
    for (const Definition *definition : reached)
      if (definition->name.loc.file == file)
        texts.append(definition->source).push_back('\n');
    header += " " + std::to_string(texts.size() - before);
  }
  return header + "\n" + texts;
}

} // namespace

std::string textOf(const Op &op) {
  std::string text;
  if (op.forward) {
    for (const auto *list : {&op.inputs, &op.results}) {
      text += list == &op.inputs ? "# vjp of" : " ->";
      for (const Declaration &declared : *list)
        text += " " + declared.name.text;
    }
    return text + "\n" + textOf(*op.forward);
  }
  Definitions reached = reachedFrom(op);
  Files files;
  for (const Definition *definition : reached)
    files.insert(definition->name.loc.file);
  for (const Definition *definition : reached) {
    if (llvm::any_of(files, [&](const File *file) { return disagrees(*file, *definition); }))
      return keepApart(*op.name.loc.file, reached);
    text.append(definition->source).push_back('\n');
  }
  return text;
}

std::vector<std::string> filesOf(std::string_view text) {
  llvm::StringRef rest = text;
  if (rest.starts_with("# vjp of"))
    rest = rest.split('\n').second;
  if (!rest.consume_front(FilesMark))
    return {rest.str()};
  llvm::StringRef lengths;
  std::tie(lengths, rest) = rest.split('\n');
  std::vector<std::string> files;
  for (size_t length = 0; lengths.consume_front(" ") && !lengths.consumeInteger(10, length);) {
    files.push_back(rest.take_front(length).str());
    rest = rest.substr(length);
  }
  return files;
}

} // namespace kgen::ast
