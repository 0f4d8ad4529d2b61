"""Bytes from shapes alone: plain arithmetic, with no torch and no vLLM."""
