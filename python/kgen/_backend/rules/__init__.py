"""What each of torch's operators computes, as statements. A rule that cannot say, refuses."""

from . import attention, convolutions, gathers, maps, pieces, products, reductions  # noqa: F401
from .table import FALLBACKS, RULES

__all__ = ["FALLBACKS", "RULES"]
