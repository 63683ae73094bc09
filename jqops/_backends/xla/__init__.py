"""What XLA compiles better for one CPU than the reference. It does not shard, so other platforms get the reference."""

from . import arithmetic, conv_gradient

__all__ = ["arithmetic", "conv_gradient"]
