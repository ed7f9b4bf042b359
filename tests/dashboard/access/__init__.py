"""The access table. Each module defines `ROWS` for one area, which test_access.py collects."""
