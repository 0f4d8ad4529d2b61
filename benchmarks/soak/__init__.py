"""Seeded mixed traffic, with a gap target and fair turns, while things go wrong.

A neighbour comes and goes, readers stall, callers hang up, the weights change
unannounced, and allocations fail. Every value is checked against transformers.
"""
