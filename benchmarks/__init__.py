"""Benchmarks. Each module runs as `python -m benchmarks.NAME --out FOLDER`."""
