"""`kgen tune`, with the flags and files of ROCm Triton's tune_gemm.py."""

import argparse

from . import flags


def _run(args: argparse.Namespace) -> int:
    from .command import main

    return main(args)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_run)
    flags.add_flags(parser)
