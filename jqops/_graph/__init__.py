"""The frozen integer graph: capture, run, compare, export."""
