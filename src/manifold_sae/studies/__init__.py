"""The sweep engine and the named studies."""
