"""Services that start and continue runs for the CLI, the API and the dashboard."""
