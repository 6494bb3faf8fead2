"""`kgen cache`."""

import argparse
import collections
import time
from collections.abc import Callable
from typing import Any

from .. import _core
from .._cache.bundle import export_bundle, import_bundle
from .._cache.files import BUNDLED, TUNED, Entry, entries, shelf


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _tally(counts: collections.Counter[str]) -> str:
    return f"kernels: {counts['kernel']}, plans: {counts['plan']}, tuned results: {counts['tuned']}"


def _matching(text: str) -> list[Entry]:
    return [it for it in entries() if text in it.path.name]


def _list(args: argparse.Namespace) -> int:
    found = _matching(args.text)
    for entry in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        line = f"{entry.kind:6} {_size(entry.size):>8} {used} {entry.path.stem}"
        if entry.kind != "kernel" and (read := entry.read()):
            line += " {target} {call} -> {config}".format_map(read[1])
        print(line + " (bundled)" * entry.bundled)
    print(_tally(collections.Counter(it.kind for it in found)), end="; ")
    total, cap = sum(it.size for it in found), _core.cache_size_cap()
    print(f"{_size(total)} in {shelf('')}, whose cap is {_size(cap)}")
    return 0


def _show(args: argparse.Namespace) -> int:
    found = _matching(args.key)
    found = [it for it in found if it.path.stem == args.key] or found
    if not found:
        raise ValueError(f"no entry's key holds '{args.key}'")
    if len(keys := sorted({it.path.stem for it in found})) > 1:
        raise ValueError("\n  ".join([f"{len(keys)} keys hold '{args.key}':", *keys[:20]]))
    if not (read := found[0].read()):
        raise ValueError(f"{found[0].path} is damaged")
    fields = read[1]
    long_texts = {name: fields.pop(name, "") for name in ("log", "text", "source")}
    for name, value in fields.items():
        for each in value if isinstance(value, list) else [value]:
            print(f"{name.replace('_', ' ')}: {each}")
    for name, text in long_texts.items():
        if text:
            print(f"\n{name}:\n{str(text).rstrip()}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    everything = entries()
    read = {
        it.path: (it.read() or (b"", {}))[1].get("kernels", []) for it in everything if it.bundled
    }
    faults = {it.path: "damaged" for it in everything if not it.read()}
    # A plan that was made here just has a lost kernel compiled again.
    kernels = {it.path.stem for it in everything if it.kind == "kernel" and it.path not in faults}
    faults |= {path: "lacks a kernel" for path, keys in read.items() if not kernels >= set(keys)}
    for path, fault in faults.items():
        if args.remove:
            path.unlink(missing_ok=True)
        print(f"{path}: {fault}" + ", removed" * args.remove)
    print(f"{len(everything) - len(faults)} of {len(everything)} entries are sound")
    return int(bool(faults) and not args.remove)


def _prune(args: argparse.Namespace) -> int:
    limit = _core.cache_size_cap() if args.size is None else _core.parse_byte_count(args.size)
    if limit is None:
        raise ValueError(f"--size takes a size such as 500M, not '{args.size}'")
    before = entries()
    _core.trim_cache(limit)
    for name in [BUNDLED] * args.bundled + [TUNED] * args.tuned:
        for path in shelf(name).glob("*"):
            path.unlink(missing_ok=True)
    gone = [it for it in before if not it.path.exists()]
    tally = _tally(collections.Counter(it.kind for it in gone))
    print(f"removed {tally}; {_size(sum(it.size for it in gone))}")
    return 0


def _export(args: argparse.Namespace) -> int:
    def wanted(fields: dict[str, Any]) -> bool:
        target = fields["target"]
        if args.op and fields["op"] not in args.op:
            return False
        if args.targets:
            return any(target == it or target.startswith(f"{it}:") for it in args.targets)
        return not target.startswith("emu:")

    counts = export_bundle(args.file, wanted)
    print(f"exported {_tally(counts)}")
    if counts["incomplete"]:
        print(f"plans left out, since a kernel of theirs has gone: {counts['incomplete']}")
    return 0


def _import(args: argparse.Namespace) -> int:
    print(f"imported {_tally(import_bundle(args.file))}")
    return 0


def add_flags(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="verb", required=True)

    def command(action: Callable[[argparse.Namespace], int], summary: str) -> Callable[..., Any]:
        sub = commands.add_parser(action.__name__[1:], help=summary, description=summary)
        sub.set_defaults(action=action)
        return sub.add_argument

    add = command(_list, "list the entries, the least recently used first")
    add("text", nargs="?", default="", help="only those whose key holds this")
    add = command(_show, "print an entry's config, resource use and source")
    add("key", help="any part of a key that no other has")
    add = command(_verify, "check every entry")
    add("--remove", action="store_true", help="remove those that fail")
    add = command(_prune, "remove the least recently used entries")
    add("--size", help="what may stay, such as 500M or 0; default: the cap")
    add("--bundled", action="store_true", help="also remove all that was imported")
    add("--tuned", action="store_true", help="also remove all tuned results")
    add = command(_export, "write a bundle of plans, kernels and tuned results")
    add("file")
    add("--op", action="append", metavar="NAME", help="only this op; may be repeated")
    summary = "only this target; may be repeated; default: all but the emulator's"
    add("--target", action="append", default=[], dest="targets", metavar="TARGET", help=summary)
    add = command(_import, "check a bundle, and add it to the cache")
    add("file")
