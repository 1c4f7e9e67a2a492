"""One job's ranks for the footprint benchmark, each with sockets that all move each second; or their far end."""

import mmap
import os
import resource
import socket
import sys
import time

PORT = 41000
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

if sys.argv[1] == "far":
    listener, kept = socket.create_server(("", PORT), backlog=4096, reuse_port=True), []
    print(flush=True)
    while True:
        kept.append(listener.accept())

host, ranks, sockets, library, device = sys.argv[1:]
with open(library, "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
# About as many descriptors as an Open MPI rank has, apart from its sockets.
files = [os.open(device, os.O_RDONLY), *(os.open(os.devnull, os.O_RDONLY) for _ in range(15))]
for rank in range(int(ranks)):
    if os.fork() == 0:
        count = len(range(rank, int(sockets), int(ranks)))
        connections = [socket.create_connection((host, PORT)) for _ in range(count)]
        os.write(1, b"%d\n" % os.getpid())
        while True:
            for connection in connections:
                connection.send(bytes(64))
            time.sleep(1)
time.sleep(3600)
