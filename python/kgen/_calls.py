"""The name under which pickles call `rebuild`."""

from ._op import rebuild

__all__ = ["rebuild"]
