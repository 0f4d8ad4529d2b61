"""Whether a call may run: its checks, its price in host memory, and its wait."""
