"""`ibexporter` with no command: the daemon."""

import logging
from argparse import Namespace

from ibexporter import listeners
from ibexporter.cli.main import DEFAULT_SOCKET, PORT
from ibexporter.cli.setup import build_setup, load_config, start_logging
from ibexporter.errors import UsageError
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.node import NodeSampler
from ibexporter.serve.security import Security

log = logging.getLogger(__name__)


def main(options: Namespace) -> int:
    setup = build_setup(options)
    start_logging(options.log_level)
    security = Security(options.web_config_file) if options.web_config_file else None
    if options.check:
        print("The configuration is valid.")
        return 0
    from ibexporter.serve import daemon  # This takes half of the start-up time, which a check can do without.

    tcp = [listeners.listen_tcp(address) for address in options.addresses or [f":{PORT}"]]
    unix = listeners.listen_unix(options.socket) if options.socket else None
    # Only a daemon that watches the real node speaks for it.
    if options.socket is None and setup.sysfs.live:
        try:
            unix = listeners.listen_unix(DEFAULT_SOCKET)
        except UsageError as error:
            log.info("%s; `job` and `top` will sample for themselves", error)
    daemon.run(
        [daemon.Daemon(Pipeline(NodeSampler(setup), setup.config), setup.config, security, tcp, unix)],
        lambda: load_config(options),
    )
    return 0
