"""Activation collection, concept probes and steering for causal language models."""
