"""Converter for promptfoo configs."""
