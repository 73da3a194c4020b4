"""The `dicomnode` program: registers the commands, and prints an input error as one line."""

import pkgutil
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from dicomnode.cli import commands
from dicomnode.storage.suspension import install_suspension_handlers
from dicomnode.util.imports import defer_garbage_collection
from dicomnode.util.logs import silence_libraries
from retrieval.errors import InputError, ReportableError


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"dicomnode {version('dicomnode-retrieval')}")
        raise typer.Exit


def _reject_misplaced_config(path: str | None) -> None:
    if path is not None:
        raise InputError(f"--config goes after the command: dicomnode COMMAND --config {path}")


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
    config: Annotated[
        str | None, typer.Option("--config", callback=_reject_misplaced_config, hidden=True)
    ] = None,
) -> None:
    pass


def create_cli_app() -> typer.Typer:
    app = typer.Typer(
        help="Similar-case search inside a PACS. It shows earlier cases and makes no diagnosis.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_declare_global_options)
    for module in pkgutil.iter_modules(commands.__path__):
        name = module.name.rstrip("_").replace("_", "-")
        command = import_module(f"{commands.__name__}.{module.name}").command
        if isinstance(command, typer.Typer):  # it has subcommands
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    install_suspension_handlers()
    defer_garbage_collection()
    silence_libraries()
    if isinstance(sys.stdout, TextIOWrapper):  # a name may hold letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(create_cli_app()(sys.argv[1:] or ["--help"], "dicomnode", standalone_mode=False))
    except typer.TyperException as error:
        sys.exit(f"dicomnode: {error.format_message()}")
    except typer.Abort:
        sys.exit("dicomnode: stopped")
    except (ReportableError, OSError) as error:
        sys.exit(f"dicomnode: {error}")
