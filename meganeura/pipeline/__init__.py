"""The stages from a graph to a plan, and the cache of their results."""
