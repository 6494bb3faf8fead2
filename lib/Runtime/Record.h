// The form that the cache's files share: a line that names the format, then numbers of 8
// little-endian bytes and texts with their lengths in front, then the XXH3 checksum of all that.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/xxhash.h"

#include <string>
#include <vector>

namespace kgen {

constexpr size_t NumberBytes = 8;

class RecordWriter {
public:
  explicit RecordWriter(llvm::StringRef magic = "") : bytes(magic) {}

  template <typename Number> void number(Number value) {
    bytes.resize(bytes.size() + NumberBytes);
    llvm::support::endian::write64le(&bytes[bytes.size() - NumberBytes],
                                     static_cast<uint64_t>(value));
  }
  void text(llvm::StringRef value) {
    number(value.size());
    bytes += value;
  }
  /// `each` writes one item.
  template <typename Item, typename Each> void list(const std::vector<Item> &items, Each each) {
    number(items.size());
    for (const Item &item : items)
      each(item);
  }
  std::string finish() {
    number(llvm::xxh3_64bits(bytes));
    return std::move(bytes);
  }

private:
  std::string bytes;
};

/// Has the writer's methods, so that one function can describe a format to both. After a fault it
/// reads zeros.
class RecordReader {
public:
  RecordReader(llvm::StringRef bytes, llvm::StringRef magic) {
    sound = bytes.size() >= magic.size() + NumberBytes && bytes.starts_with(magic);
    if (!sound)
      return;
    llvm::StringRef body = bytes.drop_back(NumberBytes);
    sound = llvm::support::endian::read64le(body.end()) == llvm::xxh3_64bits(body);
    rest = body.drop_front(magic.size());
  }

  template <typename Number> void number(Number &value) {
    llvm::StringRef part = take(NumberBytes);
    uint64_t bits = sound ? llvm::support::endian::read64le(part.begin()) : 0;
    value = static_cast<Number>(bits);
    sound &= static_cast<uint64_t>(value) == bits;
  }
  void text(std::string &value) {
    size_t size = 0;
    number(size);
    value = take(size).str();
  }
  template <typename Item, typename Each> void list(std::vector<Item> &items, Each each) {
    size_t size = 0;
    number(size);
    for (size_t index = 0; sound && index < size; ++index)
      each(items.emplace_back());
  }
  void fail() { sound = false; }
  /// Whether the checksum held, and the fields used up the bytes.
  bool finish() const { return sound && rest.empty(); }

private:
  llvm::StringRef take(size_t size) {
    sound &= size <= rest.size();
    llvm::StringRef part = rest.take_front(size);
    rest = rest.substr(size);
    return sound ? part : "";
  }

  llvm::StringRef rest;
  bool sound;
};

} // namespace kgen
