"""The web dashboard: thin views over the services of the lower-level apps."""
