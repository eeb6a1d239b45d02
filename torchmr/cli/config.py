"""`--config`: a command's options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection, Token
from cyclopts.config import Toml

ADDED_UP = ("--set", "--follow-set", "--column")  # the command line adds to these, and replaces the others


class _Options(Toml):
    """A table in the file stands for an option that takes KEY=VALUE entries."""

    def _load_config(self, path: Path) -> dict[str, Any]:
        options = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        options = options.get("scan", options)
        return {key: _entries(value) if isinstance(value, dict) else value for key, value in options.items()}


def _entries(table: dict[str, Any], prefix: str = "") -> list[str]:
    entries = []
    for key, value in table.items():
        if isinstance(value, dict):
            entries += _entries(value, f"{prefix}{key}.")
        else:
            entries.append(f"{prefix}{key}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return entries


def from_config(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    paths = [token.value for argument in arguments if argument.name == "--config" for token in argument.tokens]
    if not paths:
        return
    typed: dict[str, list[Token]] = {}
    for argument in arguments:
        if argument.name in ADDED_UP:
            typed[argument.name], argument.tokens = argument.tokens, []
    _Options(paths[-1], must_exist=True, use_commands_as_keys=False)(app, commands, arguments)
    for argument in arguments:
        argument.tokens += typed.get(argument.name, [])
