"""Streaming XLSX reader.

Spreadsheet libraries keep all shared strings or the whole sheet in memory, and cannot stop inside
an oversized cell. This package parses the XML with expat and enforces the file limits.
"""
