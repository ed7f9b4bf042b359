"""Read-only queries that find runs and list their cases."""
