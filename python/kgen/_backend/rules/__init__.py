"""What each of torch's operators computes, as statements. A rule that cannot say, refuses."""

from . import attention, gathers, maps, pieces, products, reductions  # noqa: F401
from .table import RULES

__all__ = ["RULES"]
