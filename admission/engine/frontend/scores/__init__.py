"""Scores as arrays: `prompt_scores`, `prompt_scores_async` and /v1/prompt_scores."""
