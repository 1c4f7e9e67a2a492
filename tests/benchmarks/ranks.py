"""One job's ranks, `ranks.py PLAN`, or with no plan their far end. Each rank prints its PID once it is set up."""

import ctypes
import json
import mmap
import os
import resource
import socket
import sys
import threading
import time

PORT = 41000
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
libc = ctypes.CDLL(None)


def far_end():
    listener, kept = socket.create_server(("", PORT), backlog=4096, reuse_port=True), []
    print(flush=True)
    while True:
        kept.append(listener.accept())


def rank(host, sockets, threads, talks):
    """Its sockets each move a little every second or, once it is told to go, carry a fallback."""
    threading.stack_size(1 << 16)
    for _ in range(threads):
        threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
    os.write(1, b"%d\n" % os.getpid())
    if talks:
        os.read(0, 1)
    connections = [socket.create_connection((host, talks or PORT)) for _ in range(sockets)]
    while connections:
        for connection in connections:
            connection.sendall(bytes(1 << 15 if talks else 64))
        time.sleep(0.1 if talks else 1)
    time.sleep(3600)


def job(host, ranks, sockets, library, device=os.devnull, maps=1, descriptors=15, threads=0, talks=0):
    with open(library, "rb") as file:
        for _ in range(maps):
            libc.mmap(
                None, ctypes.c_size_t(1), mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)
            )
    for path in (device, *[library] * descriptors):
        os.open(path, os.O_RDONLY)
    for number in range(ranks):
        if os.fork() == 0:
            own = len(range(ranks - 1 - number, sockets, ranks))  # the last ranks have the most
            rank(host, own, threads, talks if own else 0)
    time.sleep(3600)


job(**json.loads(sys.argv[1])) if sys.argv[1:] else far_end()
