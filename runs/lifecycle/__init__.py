"""Creation, state transitions, amendment and deletion of runs."""
