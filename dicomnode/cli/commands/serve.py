import logging

from dicomnode.cli.options import ConfigOption


def command(config: ConfigOption = None) -> None:
    """Run the node until it is stopped."""
    from dicomnode.cli.serving import install_stop_handlers, print_endpoints
    from dicomnode.service import start_service
    from dicomnode.settings import load_settings
    from dicomnode.settings.file import list_exposed_secrets
    from dicomnode.util.logs import configure_logging

    configure_logging()
    stop = install_stop_handlers()
    settings = load_settings(config)
    with start_service(settings) as service:
        for path in list_exposed_secrets(settings, config):
            logging.warning("%s holds a secret that every user may read: chmod o-r", path)
        print_endpoints(service)
        service.run_until(stop)
