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
from torchmr.cli.config import from_config
from torchmr.cli.fit import fit
from torchmr.cli.ldsc import ldsc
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
    config=from_config,
)
app.command(fit)
app.command(prepare)
app.command(scan)
app.command(merge)
app.command(ldsc)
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
            app(sys.argv[1:] if arguments is None else list(arguments))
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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"torchmr: warning: {message}", file=sys.stderr)
