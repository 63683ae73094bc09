"""Rewrites from graph to graph, and the analyses that they need."""
