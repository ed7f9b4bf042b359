import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import engine.assertions
from engine.assertions import TYPE_MODULES, get_assertion_type, get_assertion_types
from engine.assertions.base import Assertion


def run_script(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True).split()


def list_concrete_classes():
    """Return the public assertion classes of the package that can be instantiated."""
    modules = pkgutil.walk_packages(engine.assertions.__path__, "engine.assertions.")
    return {
        member
        for module in modules
        for name, member in inspect.getmembers(import_module(module.name), inspect.isclass)
        if issubclass(member, Assertion) and member is not Assertion
        if not (name.startswith("_") or inspect.isabstract(member))
    }


def test_registry_has_exactly_the_concrete_classes():
    classes = list_concrete_classes()

    # Also fails for a class that has no `type_name` of its own, or repeats another's.
    assert set(get_assertion_types().values()) == classes
    assert {f"engine.assertions.{module}" for module in TYPE_MODULES} == {
        assertion_class.__module__ for assertion_class in classes
    }


def test_every_indexed_name_is_defined_in_its_module():
    for module, names in TYPE_MODULES.items():
        for name in names:
            assert get_assertion_type(name).__module__ == f"engine.assertions.{module}"


def test_type_that_is_not_indexed_is_found():
    script = (
        "import engine.assertions as registry;"
        "registry.TYPE_MODULES = dict.fromkeys(registry.TYPE_MODULES, ());"
        "print(registry.get_assertion_type('human').__name__, registry.get_assertion_type('x'))"
    )
    assert run_script(script) == ["Human", "None"]


def test_parsing_imports_only_the_module_of_the_type():
    script = (
        "import sys; from engine.assertions import parse_assertion;"
        "parse_assertion({'type': 'regex', 'value': 'a'});"
        "print(*sorted(name for name in sys.modules if name.startswith('engine.assertions.')))"
    )
    assert run_script(script) == ["engine.assertions.base", "engine.assertions.text"]


def test_listing_types_imports_no_slow_library():
    script = (
        "import sys; from engine.assertions import get_assertion_types; get_assertion_types();"
        "print(*{'regex', 'jsonschema', 'rapidfuzz'} & set(sys.modules))"
    )
    assert run_script(script) == []
