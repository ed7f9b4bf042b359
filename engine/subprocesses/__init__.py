"""Execution of user Python code in subprocesses of the user's interpreter."""
