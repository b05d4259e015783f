"""The names in documented_names.yaml still exist, and every name that the manual shows is among them."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import yaml

from onnxray import client
from onnxray.settings import variables
from scripts.generate_reference import SHORT_PATHS
from tests.manual.pages import (
    INVOCATION,
    OPTION,
    PAGES,
    commands,
    lines_of_code,
    options_of,
)
from tests.support.stack import Stack

LISTED = yaml.safe_load(Path(__file__).with_name("documented_names.yaml").read_text())
LISTED_ROUTES = {(method, path) for path, methods in LISTED["routes"].items() for method in methods}
# These two are for contributors, and show internals.
USER_PAGES = [page for page in PAGES if page.name not in ("architecture.md", "performance.md")]
USER_TEXT = "\n".join(page.read_text() for page in USER_PAGES)


def python_names_shown():
    names = set(re.findall(r"`(onnxray(?:\.\w+){2,})", USER_TEXT))
    for module, imported in re.findall(r"^from (onnxray\S*) import (.+)", USER_TEXT, re.MULTILINE):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    return names


def routes_shown():
    for method, path in re.findall(r"^\| `(GET|PUT|POST|DELETE) (\S+)` \|", USER_TEXT, re.MULTILINE):
        yield method, re.sub("^[A-Z]", lambda letter: SHORT_PATHS[letter[0]], path)


@pytest.mark.parametrize("name", LISTED["python"])
def test_a_listed_function_exists_and_takes_its_keywords(name):
    if name.startswith("onnxray.torch."):
        pytest.importorskip("torch", reason="PyTorch is not installed: `make torch` adds it.")
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert set(LISTED["python"][name]) <= set(parameters)


@pytest.mark.parametrize("name", LISTED["commands"])
def test_a_listed_command_exists_and_takes_its_options(name):
    first, *rest = name.split()
    command = commands()[first]
    for word in rest:
        command = command.commands[word]
    assert set(LISTED["commands"][name]) <= options_of(command)


def test_the_listed_settings_exist():
    """Those of the client are no settings of the service, so they are looked for in its source."""
    source = "".join(file.read_text() for file in Path(client.__file__).parent.glob("*.py"))
    of_the_client = re.findall(r'"(ONNXRAY_\w+)"', source)
    assert set(LISTED["settings"]) - {*variables(), *of_the_client} == set()


def test_the_listed_routes_and_addresses_exist(tmp_path):
    with Stack(tmp_path) as stack:
        described = stack.get(f"{stack.url}/openapi.json")["paths"]
        for address in LISTED["addresses"]:
            assert stack.request("GET", stack.url + address).status_code == 200, address
    assert [
        (method, path)
        for method, path in LISTED_ROUTES
        if method.lower() not in described.get(f"/api/v1{path}", {})
    ] == []


def test_the_manual_shows_only_listed_functions():
    assert python_names_shown() and python_names_shown() - set(LISTED["python"]) == set()


def test_the_manual_shows_only_listed_commands_and_options():
    options = {}
    for name, listed in LISTED["commands"].items():
        options.setdefault(name.split()[0], {"--help"}).update(listed)
    for line in (line for page in USER_PAGES for line in lines_of_code(page)):
        for name, arguments in INVOCATION.findall(line):
            assert name in options and set(OPTION.findall(arguments)) <= options[name], line
        if line.startswith("--"):
            assert set(OPTION.findall(line)) <= set().union(*options.values()), line


def test_the_manual_shows_only_listed_settings():
    assert set(re.findall(r"ONNXRAY_[A-Z_]+", USER_TEXT)) - set(LISTED["settings"]) == set()


def test_the_manual_shows_only_listed_routes():
    shown = set(routes_shown())
    assert ("DELETE", "/models/{model}/aliases/{alias}") in shown
    assert shown - LISTED_ROUTES == set()
