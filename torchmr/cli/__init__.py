"""The command line. It imports torch only once a command runs, so that help is quick."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from cyclopts import App

from torchmr import __version__
from torchmr.cli.fit import fit
from torchmr.cli.prepare import prepare
from torchmr.cli.report import report
from torchmr.cli.scan import merge, scan
from torchmr.cli.sensitivity import sensitivity
from torchmr.cli.shared import Failed
from torchmr.cli.simulate import simulate

app = App(
    name="torchmr",
    help="Mendelian randomization from GWAS summary statistics.",
    version=__version__,
    help_format="plaintext",
    result_action="return_none",
)
app.command(fit)
app.command(prepare)
app.command(scan)
app.command(merge)
app.command(report)
app.command(sensitivity)
app.command(simulate)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A wrong call or file gives a one-line message and the exit code 1; failed pairs give 3."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # printed tables are read back as UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    log, handler = logging.getLogger("torchmr"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(_with_config(sys.argv[1:] if arguments is None else list(arguments)))
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (ValueError, OSError) as error:
            print(f"torchmr: error: {error}", file=sys.stderr)
            return 1
        except Failed as error:
            print(f"torchmr: {error}", file=sys.stderr)
            return 3
        except KeyboardInterrupt:
            return 130
        finally:
            log.removeHandler(handler)
    return 0


def _with_config(arguments: list[str]) -> list[str]:
    """Add the options of a scan's `--config` file that the command line does not give."""
    words = [
        word for argument in arguments for word in (argument.split("=", 1) if argument[:2] == "--" else [argument])
    ]
    if words[:1] != ["scan"] or "--config" not in words[:-1]:
        return arguments
    import tomllib

    path = words[words.index("--config") + 1]
    try:
        with open(path, encoding="utf-8-sig") as stream:
            options = tomllib.loads(stream.read())
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from None
    added = []
    for key, value in options.get("scan", options).items():
        flag, values = f"--{key.replace('_', '-')}", _entries(value)
        if flag in ("--method", "--follow-up", "--traits", "--stages"):
            values = [",".join(values)]
        # Entries such as pcmr.clusters=3 add up, and of two for one option the later wins.
        if (flag not in words or flag in ("--set", "--follow-set", "--column")) and value is not False:
            added += [flag] if value is True else [f"{flag}={each}" for each in values]
    return [arguments[0], *added, *arguments[1:]]


def _entries(value: Any, key: str = "") -> list[str]:
    """A TOML value as the command line would have it: a table's entries are KEY=VALUE."""
    if isinstance(value, dict):
        return [entry for name, inner in value.items() for entry in _entries(inner, f"{key}.{name}".lstrip("."))]
    values = list(map(str, value if isinstance(value, list) else [value]))
    return [f"{key}={','.join(values)}"] if key else values


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"torchmr: warning: {message}", file=sys.stderr)
