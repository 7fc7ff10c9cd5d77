"""From Python code to a `Graph`, and knowing when that code would trace to another."""
