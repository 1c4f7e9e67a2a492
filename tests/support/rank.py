"""A stand-in for a job's process: it maps what it is told to, and moves real bytes over real sockets.

It prints its PID once it is set up, and what it counted once its flows have ended.
"""

import ctypes
import json
import mmap
import os
import socket
import struct
import sys
import threading
import time

PR_SET_NAME = 15
CHUNK = 64 * 1024
SERVER_PORTS = {"echo": 40001, "download": 40002, "sink": 40003, "call_back": 40004}
SERVICE_ECHO_PORT = 9000


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def set_name(name):
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def answer(kind, connection):
    with connection:
        if kind == "call_back":
            host, port = connection.recv(100).decode().split()
            answer("echo", socket.create_connection((host, int(port))))
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while data := connection.recv(CHUNK):
                connection.sendall(
                    {"echo": data, "download": bytes(CHUNK) * (kind == "download"), "sink": b""}[kind]
                )
        except OSError:
            pass


def serve(kind, port):
    with socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
    ) as listener:
        while True:
            in_thread(answer, kind, listener.accept()[0])


def connect(host, kind, port, mapped, accept_on):
    if accept_on:
        listener = socket.create_server((accept_on, 0))
        kept.append(listener)
        with socket.create_connection((host, SERVER_PORTS["call_back"])) as request:
            request.sendall(f"{accept_on} {listener.getsockname()[1]}".encode())
            return listener.accept()[0]
    if mapped:
        connection = socket.socket(socket.AF_INET6)
        connection.connect((f"::ffff:{host}", port or SERVER_PORTS[kind]))
        return connection
    return socket.create_connection((host, port or SERVER_PORTS[kind]))


def flow(host, kind="echo", port=0, size=CHUNK, pause=0.04, seconds=600, delay=0, burst=0, **how):
    connection = connect(host, kind, port, how.get("mapped"), how.get("accept_on"))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if how.get("fork") and os.fork() == 0:
        time.sleep(600)
    time.sleep(delay)
    request, reply = {"echo": (size, size), "download": (1, CHUNK), "sink": (size, 0)}[kind]

    def exchange():
        connection.sendall(bytes(request))
        received = len(connection.recv(reply, socket.MSG_WAITALL)) if reply else 0
        with lock:
            counted["sent"] += request
            counted["received"] += received

    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        exchange()
        time.sleep(pause)
    for _ in range(burst):
        exchange()
    if how.get("abort"):
        time.sleep(5)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if how.get("keep"):
        kept.append(connection)
    else:
        connection.close()


def hold_name(name):
    set_name(name)
    time.sleep(600)


kept, lock, counted = [], threading.Lock(), {"sent": 0, "received": 0}

if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    if plan.get("serve"):
        for server in (*SERVER_PORTS.items(), ("echo", SERVICE_ECHO_PORT)):
            in_thread(serve, *server)
        time.sleep(0.2)
    for path in plan.get("maps", ()):
        with open(path, "rb") as file:
            kept.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    kept += [os.open(path, os.O_RDONLY) for path in plan.get("opens", ())]
    for thread_name in plan.get("threads", ()):
        in_thread(hold_name, thread_name)
        time.sleep(0.1)
    set_name(plan.get("name", "app"))
    print(os.getpid(), flush=True)
    if "output" in plan:
        os.dup2(os.open(plan["output"], os.O_WRONLY | os.O_CREAT), 1)
        time.sleep(600)
    sys.stdin.readline()
    for running in [in_thread(lambda spec=spec: flow(**spec)) for spec in plan.get("flows", ())]:
        running.join()
    print(json.dumps(counted), flush=True)
    sys.stdin.readline()
