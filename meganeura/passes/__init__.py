"""Passes from one graph to another, other than the e-graph's."""
