"""The real daemon and its umad helper, on a simulated fabric with a real subnet manager."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import daemon
from tests.support.tree import write
from tests.support.waiting import wait_for

# The width is given as its bit in PortInfo.
FABRIC = """Switch 4 "switch"
[1] "hca1"[1] w={width}

Hca 1 "hca1"
[1] "switch"[1] w={width}
"""
PARTITIONS = "Default=0x7fff : ALL=full ;\nfast=0x0002 : ALL=full ;\nslow=0x0003 : ALL=limited ;\n"
WAITS = {"0": 7, "1": 1234, "3": 40000}


class Fabric:
    def __init__(self, processes, directory, width):
        settings = "qos TRUE\nqos_sl2vl 0,3,2,1,0,1,2,3,0,1,2,3,0,1,2,15"
        write(
            directory,
            {
                "fabric": FABRIC.format(width={1: 1, 4: 2}[width]),
                "partitions": PARTITIONS,
                "opensm.conf": settings,
            },
        )
        self.directory, name = directory, f"test{os.getpid()}-{width}"
        self.environment = os.environ | {"IBSIM_SOCKNAME": name, "OSM_CACHE_DIR": ".", "OSM_TMP_DIR": "."}
        self.console = processes.start(
            ["ibsim", "-s", directory / "fabric"],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        ).stdin
        wait_for(lambda: name in Path("/proc/net/unix").read_text())
        library = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"))
        self.environment |= {"SIM_HOST": "hca1", "LD_PRELOAD": str(library)}
        self.ask("opensm", "-o", "-F", "opensm.conf", "-P", "partitions", "-f", "opensm.log")

    def ask(self, *command):
        options = {"capture_output": True, "text": True, "check": True, "timeout": 120}
        return subprocess.run(command, env=self.environment, cwd=self.directory, **options).stdout

    def fields(self, *command):
        return dict(re.findall(r"^(\w+):\.+(.*)", self.ask(*command), re.MULTILINE))


@pytest.mark.needs("ibsim", "opensm", "perfquery", "smpquery")
@pytest.mark.parametrize(("width", "problems"), [(4, set()), (1, {"below_capability"})])
def test_readings_equal_perfquery_and_smpquery(processes, tree, tmp_path, width, problems):
    fabric = Fabric(processes, tmp_path, width)
    info = fabric.fields("smpquery", "-D", "portinfo", "0")
    lid = info["Lid"]
    for lane, ticks in WAITS.items():
        print(
            f'PerformanceSet "hca1"[1] PortVLXmitWaitCounters.PortVLXmitWaitCounters{lane}={ticks}',
            file=fabric.console,
            flush=True,
        )
    waits = wait_for(
        lambda: "40000" in (f := fabric.fields("perfquery", "--vlxmitcounters", lid, "1")).values() and f
    )

    # ibsim shows its own sysfs only to C programs, so the kernel's part is made up from what the tools say.
    assert info["LinkWidthActive"] == f"{width}X"
    tree.device(
        "ibsim0", "", lid=lid, rate=f"{width * float(info['LinkSpeedActive'].split()[0])} Gb/sec ({width}X)"
    )
    write(tree.sys / "class/infiniband_mad/umad0", {"ibdev": "ibsim0", "port": 1})
    flags = (*daemon.on(tree), "--path.umad", tmp_path / "umad")
    processes.start([*daemon.COMMAND, "umad", *flags], env=fabric.environment, cwd=tmp_path)
    wait_for((tmp_path / "umad").exists)
    running = daemon.Daemon(processes, *flags)
    metrics = wait_for(lambda: (m := running.scrape()).find("ib_vl_transmit_wait_total") and m, every=0.3)

    ours = {sample.labels["vl"]: sample.value for sample in metrics.find("ib_vl_transmit_wait_total")}
    assert ours == {lane: int(waits[f"PortVLXmitWait{lane}"]) for lane in ours}
    assert {lane: ticks for lane, ticks in ours.items() if ticks} == WAITS
    lanes = [sample.labels["vl"] for sample in metrics.find("ib_sl_vl_info")]
    assert lanes == re.findall(r"\| ?(\d+)", fabric.ask("smpquery", "sl2vl", lid).splitlines()[-1])
    assert lanes[:4] == ["0", "3", "2", "1"]
    keys = set(re.findall(r"0x\w{4}", fabric.ask("smpquery", "pkeys", lid))) - {"0x0000"}
    assert metrics.labels("ib_port_pkey_info", "pkey") == keys == {"0xffff", "0x8002", "0x0003"}
    assert metrics.value("ib_port_mtu_bytes") == int(info["NeighborMTU"])
    speeds = re.findall(r"([\d.]+) Gbps", f"{info['LinkSpeedSupported']} {info['LinkSpeedExtSupported']}")
    widest = max(map(int, re.findall(r"(\d+)X", info["LinkWidthSupported"])))
    assert metrics.value("ib_supported_rate_bytes_per_second") == widest * max(map(float, speeds)) * 125e6
    assert metrics.labels("ib_port_problem", "problem") - {"below_supported"} == problems


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        (b'{"device": "../../x", "port": 1}', b'{"status":"no_umad_module","counters":{},"tables":null}'),
        (b'{"device": "mlx5_0", "port": 1, "lid": 7}', b""),
        (b"\x01\x81\x01\x02" + bytes(252), b""),
    ],
    ids=["no such port", "another node", "a datagram"],
)
def test_the_helper_takes_only_the_name_of_a_local_port(processes, tree, tmp_path, question, reply):
    write(tree.sys / "class/infiniband_mad/umad0", {"ibdev": "mlx5_0", "port": 1})
    helper = processes.start([*daemon.COMMAND, "umad", *daemon.on(tree), "--path.umad", tmp_path / "umad"])
    with socket.socket(socket.AF_UNIX) as connection:
        wait_for(lambda: connection.connect_ex(str(tmp_path / "umad")) == 0)
        connection.sendall(question)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            assert (stream.read(), helper.poll()) == (reply, None)
