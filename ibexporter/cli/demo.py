"""`ibexporter demo`"""

import time
from argparse import Namespace

from ibexporter.cli.main import PORT
from ibexporter.cli.serve import serve
from ibexporter.cli.setup import load_config
from ibexporter.demo.stand_in import DemoSampler


def main(options: Namespace) -> int:
    config = load_config(options)
    return serve(
        DemoSampler(config, time.monotonic()), config, options, f"127.0.0.1:{PORT}", default_socket=""
    )
