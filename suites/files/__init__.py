"""Readers and writers of suite files and case files. This package has no database access."""
