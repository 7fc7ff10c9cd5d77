"""Views into a compiled program: its report, its profile and its dumps."""
