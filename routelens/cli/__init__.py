"""The `routelens` command. Each module of `commands` adds to it, and imports torch only once it runs."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NoReturn

import click

from routelens import __version__
from routelens.analyses.catalogue import built_in_analyses
from routelens.cli import commands
from routelens.cli.analysis_command import analysis_command
from routelens.errors import InputError, JobError
from routelens.kernels.memory import keep_freed_memory


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Treat an unknown name as a plugin's analysis. The plugin itself runs later, when the options are read."""
        if args[0] not in self.commands and any(each.partition("=")[0] == "--plugin" for each in args):
            return args[0], analysis_command(args[0]), args[1:]
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def cli() -> None:
    """See what routing does inside a capsule network. Start with `routelens demo`."""


for module in iter_modules(commands.__path__):
    cli.add_command(import_module(f"{commands.__name__}.{module.name}").command)
for name in built_in_analyses().keys() - cli.commands.keys():
    cli.add_command(analysis_command(name))
for command in cli.commands.values():  # click would cut each description off at the end of one line
    command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a progress bar stands in for it while it runs.
        print(record.getMessage(), file=sys.stderr)


def main(args: list[str] | None = None) -> NoReturn:
    """Exit with 0 when done, 1 for findings or a failed job, and 2 for bad usage or input."""
    keep_freed_memory()
    if args is None:  # the process is ours, and need not spend half a second collecting torch's objects as it ends
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no λ
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("routelens")
    log.setLevel(logging.INFO)
    log.handlers = [_ToStandardError()]
    try:
        sys.exit(cli.main(args, prog_name="routelens", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(2)
    except click.ClickException as error:
        _stop(error.format_message(), 2)
    except InputError as error:
        _stop(str(error), 2)
    except JobError as error:
        _stop(str(error), 1)
    except OSError as error:
        bad_path = isinstance(
            error,
            FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError,
        )
        reason = "it is a file, where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
        _stop(f"{error.filename}: {reason}" if error.filename else str(error), 2 if bad_path else 1)
    except click.Abort:
        _stop("interrupted", 130)
    except (MemoryError, RuntimeError) as error:
        # torch's allocators say so only in words.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error):
            _stop("out of memory; try a smaller --batch-size, --size or --limit", 1)
        raise
    finally:
        if "triton" in sys.modules:  # it would list each of its objects that was left uncollected as a leak
            atexit.unregister(gc.freeze)


def _stop(message: str, status: int) -> NoReturn:
    click.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
