"""The `kgen` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import _core
from . import cache_command, doctor, op_commands, tune


class _Single(argparse.Action):
    """A flag with one value. Another value is never dropped in silence."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: Any,
        flag: str | None = None,
    ) -> None:
        earlier = vars(args).setdefault("_given", {}).get(self.dest, value)
        if earlier != value:
            clash = f"{flag} is given as {earlier} and {value}"
            if flag == "--target":
                parser.error(f"{clash}, but this command takes one target")
            print(f"kgen: {clash}; only the last counts", file=sys.stderr)
        args._given[self.dest] = value
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # With abbreviations, a new flag could break a script that had shortened an old one.
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _Single)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kgen", description="Compiles and runs .kg programs.")
    parser.add_argument("--version", action="version", version=f"kgen {_core.version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    op_commands.add_commands(command)
    tune.add_flags(command("tune", "find and keep the fastest schedule"))
    cache_command.add_flags(command("cache", "look after the cache; bundles"))
    doctor.add_flags(command("doctor", "say what kgen finds here, and what to install"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            # Names an unknown target before a missing GPU.
            for target in getattr(args, "targets", [getattr(args, "target", None)]):
                _core.Options(target=target)
            return int(args.action(args))
    except _core.CompileError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"kgen: {cause}", file=sys.stderr)
    except (RuntimeError, ValueError, TypeError, MemoryError) as error:
        print(f"kgen: {error}", file=sys.stderr)
    return 1
