"""Groundedness: extracts an answer's claims and verifies each against the context."""
