"""Echoes what its client sends. Like an inference server, it has an RDMA-capable stack loaded."""

import ctypes
import socket

for library in ("libibverbs.so.1", "libmpi.so.40"):
    ctypes.CDLL(library)

with socket.create_server(("", 8000)) as listener:
    print("listening", flush=True)
    while True:
        with listener.accept()[0] as client, client.makefile("rb") as requests:
            while request := requests.read(1 << 18):
                client.sendall(request)
