"""Tells the runtime where a Python environment keeps the vendors' libraries."""

import os
import sys

from . import _core

# NVIDIA's wheels for CUDA 13 and 12, AMD's wheels, and the ROCm that torch brings along.
_IN_PACKAGES = ("nvidia/cu[0-9]*/lib", "nvidia/cuda_nvrtc/lib", "_rocm_sdk_core/lib", "torch/lib")
# A conda environment, and where tools/dev installs ROCm.
_IN_PREFIX = ("lib", "rocm/lib")


def _literal(folder: str) -> str:
    """A pattern that matches only `folder`."""
    return "".join(f"[{letter}]" if letter in "*?[" else letter for letter in folder)


def search_python_environment() -> None:
    """Puts the environment's folders before the system's. It reads no file."""
    beside_kgen = os.path.dirname(os.path.dirname(__file__))
    roots = [path for path in sys.path if str(path).endswith("-packages")] + [beside_kgen]
    folders = [f"{_literal(str(root))}/{part}" for root in roots for part in _IN_PACKAGES]
    folders += [f"{_literal(sys.prefix)}/{part}" for part in _IN_PREFIX]
    _core.set_library_folders(list(dict.fromkeys(folders + _core.library_folders())))
