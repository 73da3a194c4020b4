from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.output import print_line, print_lines

_DEFAULT_DIRECTORY = Path("dicomnode-demo")


def command(
    folder: Annotated[Path, typer.Option(help="For its data and pictures.")] = _DEFAULT_DIRECTORY,
    stop: Annotated[bool, typer.Option("--exit", help="Stop after the answers.")] = False,
) -> None:
    """Start a node, send it a synthetic archive and its reports, ask it, and keep serving."""
    from dicomnode.cli.demo.directory import prepare_demo_directory
    from dicomnode.cli.demo.steps import format_console_route, run_demo
    from dicomnode.cli.serving import install_stop_handlers, print_endpoints
    from dicomnode.service import start_service
    from dicomnode.web.authentication import create_sign_in_link

    folder = folder.absolute()
    with start_service(prepare_demo_directory(folder)) as service:
        answer = run_demo(service, folder)
        if stop:
            return
        stop_event = install_stop_handlers()
        print_line()
        print_endpoints(service)
        config = folder / "dicomnode.toml"
        print_line(f"Other commands take --config {config}. Ctrl-C stops the node.")
        print_lines(["", "Open this answer in the console, signed in:"])
        print_line(
            create_sign_in_link(service.node, service.web.port, format_console_route(answer))
        )
        service.run_until(stop_event)
