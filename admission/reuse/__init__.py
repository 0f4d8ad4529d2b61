"""Scores that are already known, and which request may borrow them."""
