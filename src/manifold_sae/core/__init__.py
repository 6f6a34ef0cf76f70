"""Utilities shared by all packages: specs, seeds, file I/O and errors."""
