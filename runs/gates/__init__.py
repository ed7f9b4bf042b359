"""Evaluates runs against policies and baselines."""
