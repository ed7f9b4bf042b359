"""Targets, assertions and grading. Uses plain values and never imports Django."""
