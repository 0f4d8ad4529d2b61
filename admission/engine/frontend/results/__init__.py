"""vLLM's own objects and JSON for logprobs, made in bulk from the engine's arrays."""
