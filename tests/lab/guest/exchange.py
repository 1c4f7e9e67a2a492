"""Two MPI ranks exchange messages, and each prints what it counted as a line of JSON."""

import argparse
import json
import os
import random
import socket
import time

from mpi4py import MPI

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=15)
parser.add_argument("--size", type=int, default=256 * 1024)
parser.add_argument("--pause", type=float, default=0, help="seconds between messages")
parser.add_argument("--burst", type=int, help="about so many messages between compute phases")
parser.add_argument("--compute", type=float, default=2, help="about so many seconds for each phase")
parser.add_argument("--until", help="a file whose appearance ends the run early")
parser.add_argument("--start", help="a file to wait for before the first message")
parser.add_argument("--connect", help="a file to wait for before the first rank greets the second")
args = parser.parse_args()

world = MPI.COMM_WORLD
other = 1 - world.rank
outgoing, incoming = bytearray(args.size), bytearray(args.size)


def report(**facts):
    print(json.dumps({"node": socket.gethostname(), "rank": world.rank, **facts}), flush=True)


def exchange():
    requests = [world.Irecv(incoming, other), world.Isend(outgoing, other)]
    # MPI would spin here, and several jobs share one emulated CPU.
    while not MPI.Request.Testall(requests):
        time.sleep(0.0005)


if args.connect:
    report(initialised=True)
    while not os.path.exists(args.connect):
        time.sleep(0.1)
    greeting = (world.Irecv if world.rank else world.Isend)(incoming, other)
    while not greeting.Test():
        time.sleep(0.1)

if args.start:
    exchange()
    report(ready=True, pid=os.getpid())
    while not os.path.exists(args.start):
        time.sleep(0.1)

report(started=True)
deadline = time.monotonic() + args.seconds
messages = 0
chance = random.Random(args.size)  # the same on both ranks
next_phase = args.burst
# The first byte of a message says "this is my last", so both ranks stop together.
while not (messages and (outgoing[0] or incoming[0])):
    outgoing[0] = time.monotonic() > deadline or bool(args.until and os.path.exists(args.until))
    exchange()
    messages += 1
    time.sleep(args.pause)
    if messages == next_phase:
        time.sleep(args.compute * chance.uniform(0.5, 1.5))
        next_phase += round(args.burst * chance.uniform(0.5, 1.5))
report(bytes=(messages + bool(args.start)) * args.size)
