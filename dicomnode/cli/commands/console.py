import sys

from dicomnode.cli.environment import audit_action, load_node_settings
from dicomnode.cli.options import ConfigOption
from dicomnode.cli.output import print_line


def command(config: ConfigOption = None) -> None:
    """Print a link that opens the web console, signed in as the administrator."""
    from dicomnode.node import Node
    from dicomnode.storage.store import is_served
    from dicomnode.web.authentication import create_sign_in_link

    with Node(load_node_settings(config)) as node:
        audit_action(node.store, "sign-in link")
        print_line(create_sign_in_link(node))
        if not is_served(node.store):
            print("No node serves this directory yet: run `dicomnode serve`.", file=sys.stderr)
