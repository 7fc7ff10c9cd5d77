"""Models from other libraries' files."""
