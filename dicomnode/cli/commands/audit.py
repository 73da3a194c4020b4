import json
import re
import sys
from datetime import datetime
from typing import Annotated

import typer

from dicomnode.cli.environment import load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line

DayOption = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d", "%Y%m%d"], help="A UTC day.")
]


def command(
    uid: Annotated[str, typer.Option(help="Only lines that name this study or object.")] = "",
    who: Annotated[str, typer.Option(help="Only lines of this peer, user or token.")] = "",
    action: Annotated[str, typer.Option(help="Only this action, such as store.")] = "",
    since: DayOption = None,
    until: DayOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who stored, asked for, saw or removed what, oldest first."""
    from dicomnode.storage.audit import AuditLog

    data_directory = load_node_settings(config, must_exist=True).data
    days = (f"{day:%Y-%m-%d}" if day else "" for day in (since, until))
    lines = (
        line
        for line in AuditLog(data_directory / "audit").iterate_records(*days)
        if (not who or who in _list_actor_aliases(line["who"]))
        and action in ("", line["action"])
        and (not uid or json.dumps(uid) in json.dumps(line))
    )
    if as_json:
        print_json(list(lines))
        return
    line = None
    for line in lines:
        prefix = [line.pop(key) for key in ("time", "who", "action")]
        details = [f"{key}={json.dumps(value)}" for key, value in line.items()]
        print_line("  ".join(prefix + details))
    if line is None:
        print("No line matches.", file=sys.stderr)


def _list_actor_aliases(actor: str) -> set[str]:
    """Return the names of `actor`: for "web:ann@10.0.0.5" also "web:ann", "ann" and "10.0.0.5".

    A directory user, "web:oidc:ann#3f9a@10.0.0.5", also matches "ann", "ann#3f9a" and "3f9a".
    """
    caller, _, address = actor.rpartition("@") if "@" in actor else (actor, "", "")
    user = re.fullmatch(r"web:oidc:((.*)#([0-9a-f]+))", caller)
    return {actor, caller, caller.partition(":")[2], address, *(user.groups() if user else ())}
