"""Requests verdicts from a judge model and validates them."""
