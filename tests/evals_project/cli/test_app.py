from importlib import import_module
from pkgutil import iter_modules

import click

from evals_project.cli import commands
from evals_project.cli.app import evalworks


def test_registry_lists_every_top_level_command_under_its_name():
    defined = {
        value
        for module in iter_modules(commands.__path__, f"{commands.__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, click.Command)
    }
    subcommands = {
        command for group in defined for command in getattr(group, "commands", {}).values()
    }

    registered = {name: evalworks.get_command(None, name) for name in evalworks.list_commands(None)}

    assert registered == {command.name: command for command in defined - subcommands}
