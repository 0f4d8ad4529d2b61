"""Thin adapters to vLLM, one module for each seam."""
