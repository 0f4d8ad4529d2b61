"""The decisions. No torch, no vLLM, and the clock is passed in."""
