"""Run execution, shared by the CLI, the server and Celery workers."""
