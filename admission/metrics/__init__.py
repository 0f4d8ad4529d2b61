"""The metrics: their names, the tally that carries them, and the log line."""
