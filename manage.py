#!/usr/bin/env python
"""Django management commands, for development. Users run `evalworks`."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "evals_project.settings"
    execute_from_command_line(sys.argv)
