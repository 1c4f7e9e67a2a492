"""`ibexporter` with no command: the daemon."""

import logging
from argparse import Namespace

from ibexporter import listeners
from ibexporter.cli.main import DEFAULT_SOCKET, PORT
from ibexporter.cli.setup import build_setup, start_logging
from ibexporter.config import Config
from ibexporter.errors import UsageError
from ibexporter.sampler.loop import Sampler
from ibexporter.sampler.node import NodeSampler
from ibexporter.serve.daemon import Daemon
from ibexporter.serve.security import Security

log = logging.getLogger(__name__)


def main(options: Namespace) -> int:
    setup = build_setup(options)
    # Only a daemon that watches the real node speaks for it.
    return serve(
        NodeSampler(setup), setup.config, options, f":{PORT}", DEFAULT_SOCKET if setup.sysfs.live else ""
    )


def serve(
    sampler: Sampler, config: Config, options: Namespace, default_address: str, default_socket: str
) -> int:
    start_logging(options.log_level)
    security = Security(options.web_config_file) if options.web_config_file else None
    tcp = [listeners.listen_tcp(address) for address in options.addresses or [default_address]]
    unix = listeners.listen_unix(options.socket) if options.socket else None
    if options.socket is None and default_socket:
        try:
            unix = listeners.listen_unix(default_socket)
        except UsageError as error:
            log.info("%s; `job` and `top` will sample for themselves", error)
    Daemon(sampler, config, security).run(tcp, unix)
    return 0
