"""The cache of compiled kernels."""

from . import _core

__all__ = ["stats"]


def stats() -> _core.CacheStats:
    """How many kernels this process has compiled, read from disk, and found in memory."""
    return _core.cache_stats()
