"""Statistical and judge-based comparison of two runs."""
