"""Steps before a run is created: drafts, validation, estimates and probes."""
