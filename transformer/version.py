"""The version of this package, which saved files record."""

import tomllib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_PACKAGE_NAME = "transformer"
_PROJECT_FILE = Path(__file__).parents[1] / "pyproject.toml"


@cache
def get_package_version() -> str:
    """From pyproject.toml in a source checkout, which may be newer than an installed copy; else the installed one."""
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads(_PROJECT_FILE.read_text("utf-8"))["project"]
        if project["name"] == _PACKAGE_NAME:
            return project["version"]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(_PACKAGE_NAME)
    return "unknown"
