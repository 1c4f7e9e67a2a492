"""`ibexporter inspector`"""

import signal
import sys
from argparse import Namespace

from ibexporter.inspector import service


def main(options: Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    service.serve(service.listen(options.inspector), options.procfs)
    return 0
