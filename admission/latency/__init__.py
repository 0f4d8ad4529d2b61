"""Time: the price of a step, the target for the gap between tokens, and turns."""
