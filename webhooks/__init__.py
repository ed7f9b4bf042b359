"""Webhooks that notify other systems when a run ends or its gate changes."""
