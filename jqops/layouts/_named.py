"""The layouts that have names."""

from __future__ import annotations

import re

from .._arrays.layout import Layout

_LAYOUTS = {
    name: Layout(axes, index_map)
    for name, axes, index_map in [
        # Hexagon. The separator of a -2d form parts the chunk's address from the place within the chunk.
        ("nhwc-8h2w32c2w-2d", "nhwc", "n h/8 w/4 c/32 | h%8 w%4/2 c%32 w%2"),
        ("nhwc-8h2w32c2w-1d", "nhwc", "n h/8 w/4 c/32 h%8 w%4/2 c%32 w%2"),
        ("nhwc-4h2w32c2w-2d", "nhwc", "n h/4 w/4 c/32 | h%4 w%4/2 c%32 w%2"),
        ("nhwc-4h4w32c-2d", "nhwc", "n h/4 w/4 c/32 | h%4 w%4 c%32"),
        ("nhwc-4h4w32c-1d", "nhwc", "n h/4 w/4 c/32 h%4 w%4 c%32"),
        ("nhwc-8h8w32c-2d", "nhwc", "n h/8 w/8 c/32 | h%8 w%8 c%32"),
        ("n11c-1024c-2d", "nhwc", "n h%1 w%1 c/1024 | c%1024"),
        ("n11c-1024c-1d", "nhwc", "n h%1 w%1 c/1024 c%1024"),
        ("n11c-2048c-2d", "nhwc", "n h%1 w%1 c/2048 | c%2048"),
        ("nhwc-1024c-2d", "nhwc", "n h w c/1024 | c%1024"),
        ("nhwc-2048c-2d", "nhwc", "n h w c/2048 | c%2048"),
        ("nc-512c-2d", "nc", "n c/512 | c%512"),
        ("nc-512c-1d", "nc", "n c/512 c%512"),
        ("nc-1024-2d", "nc", "n c/1024 | c%1024"),
        ("nc-1024c-2d", "nc", "n c/1024 | c%1024"),
        ("nc-2048-2d", "nc", "n c/2048 | c%2048"),
        ("nc-2048c-2d", "nc", "n c/2048 | c%2048"),
        ("nhw-32h16w-2d", "nhw", "n h/32 w/16 | h%32 w%16"),
        ("ncw-32c64w-2d", "ncw", "n c/32 w/64 | c%32 w%64"),
        ("nchw-32c8h8w-2d", "nchw", "n c/32 h/8 w/8 | c%32 h%8 w%8"),
        ("nchw-32c8h4w-2d", "nchw", "n c/32 h/8 w/4 | c%32 h%8 w%4"),
        ("iohw-16i32o2i-1d", "hwio", "i/32 o/32 h w i%32/2 o%32 i%2"),
        ("ohwi32o-1d", "hwio", "o/32 h w i o%32"),
        ("nhwc8h8w32c", "nhwc", "n h/8 w/8 c/32 h%8 w%8 c%32"),
        ("ncw", "ncw", "n c w"),
        # Ethos-U
        ("NHWC", "nhwc", "n h w c"),
        ("NHCWB16", "nhwc", "n h c/16 w c%16"),
    ]
}

NAMES = tuple(_LAYOUTS)


def get_layout(layout: str | Layout) -> Layout:
    """Looks up one of `NAMES`, or NCHWc with its block size, as in "NCHW8c".

    >>> from jqops import layouts
    >>> layouts.get_layout("NCHW16c")
    Layout(axes='nchw', index_map='n c/16 h w c%16')
    """
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, str) and (match := re.fullmatch(r"NCHW([1-9]\d*)c", layout)):
        return Layout("nchw", f"n c/{match[1]} h w c%{match[1]}")
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(
            f"Unknown layout {layout!r}. Give a layouts.Layout, NCHWc with its block size (such as 'NCHW8c'), "
            f"or one of {', '.join(NAMES)}."
        )
    return _LAYOUTS[layout]
