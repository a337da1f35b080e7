"""The testbed: its links, its variables, and that it leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.support.commands import NIMBLE, need_testbed, run
from tests.support.ranks import topology_file

TESTBED = [*NIMBLE, "testbed"]
LEAF_SPINE = {"kind": "leaf_spine", "nodes_per_group": 1, "oversubscription": 180}
DRAGONFLY = {"kind": "dragonfly", "nodes_per_group": 1, "bandwidth": "50 kB/s"}
# Each sender streams 100 kB to its receiver, which reports when the last byte came.
STREAMS = """
import json, os, socket, sys, time
from nimble_moe.bench.testbed.wiring import rank_address
rank = int(os.environ["RANK"])
server = socket.create_server(("", 7000))
def connect(peer):
    while True:
        try:
            return socket.create_connection((rank_address(peer), 7000))
        except ConnectionRefusedError:
            time.sleep(0.02)
pairs = json.loads(sys.argv[1])
sent = [connect(b) for a, b in pairs if a == rank]
for stream in sent:
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    print("sent", time.time(), flush=True)
    stream.sendall(bytes(100_000))
for stream in [server.accept()[0] for a, b in pairs if b == rank]:
    assert len(stream.makefile("rb").read(100_000)) == 100_000
    print("got", time.time(), flush=True)
    stream.close()
for stream in sent:
    stream.recv(1)
"""


@pytest.fixture(autouse=True)
def _needs_namespaces():
    need_testbed()


@pytest.mark.parametrize(
    ("shape", "pairs", "seconds"),
    [
        ({"kind": "mesh", "nvlink": 50, "nic": 9000}, [(0, 1)], 2),
        (
            {"kind": "switch", "nvlink": 100, "nic": 9000, "nodes": 1, "gpus": 3},
            [(0, 1), (0, 2)],
            2,
        ),
        ({"nvlink": 9000, "nic": 100}, [(0, 2), (1, 2)], 2),
        ({"nvlink": 9000, "nic": 100, "nics": 1}, [(0, 2), (1, 3)], 2),
        ({"nvlink": 9000, "nic": 9000, "links": {"node1.nic0": "50 kB/s"}}, [(0, 2)], 2),
        ({"nvlink": 50, "nic": 9000, "network": {"kind": "rail"}}, [(0, 3)], 2),
        ({"nvlink": 9000, "nic": 9000, "network": LEAF_SPINE}, [(0, 2), (1, 3)], 2),
        ({"nodes": 3, "gpus": 1, "nic": 9000, "network": DRAGONFLY}, [(0, 1)], 2),
    ],
    ids=["mesh", "switch", "receiver", "shared NIC", "override", "rail", "spine", "dragonfly"],
)
def test_no_link_is_faster_than_its_rate(tmp_path, shape, pairs, seconds):
    path = topology_file(**{"nodes": 2, "gpus": 2} | shape, folder=tmp_path)
    printed = run(*TESTBED, "--topology", path, sys.executable, "-c", STREAMS, json.dumps(pairs))
    times = [float(word) for word in printed.replace("sent", " ").replace("got", " ").split()]
    assert len(times) == 2 * len(pairs)
    assert (
        max(times) - min(times) > 0.75 * seconds
    )  # the shaper's burst lets the first packets pass


def test_each_peer_has_a_queue_of_its_own(tmp_path):
    script = STREAMS + (
        "from pyroute2 import IPRoute\n"
        "with IPRoute() as netlink:\n"
        "    classes = netlink.get_classes(netlink.link_lookup(ifname='nic')[0])\n"
        "if rank == 0:\n"
        "    print(sorted(each.get('TCA_STATS')['bytes'] // 100_000 for each in classes))\n"
    )
    path = topology_file(2, 2, nvlink=9000, nic=9000, folder=tmp_path)
    printed = run(*TESTBED, "--topology", path, sys.executable, "-c", script, "[[0, 2], [0, 3]]")
    assert "0, 1, 1, 2]" in printed  # the last is the link itself


def test_ranks_get_torchruns_variables_and_no_route_out():
    script = 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $(grep -c "^[a-z0-9]*.00000000" /proc/net/route)"'
    printed = run(*TESTBED, "--", "sh", "-c", script)
    assert sorted(printed.splitlines()) == [f"{rank} {rank % 4} 8 0" for rank in range(8)]


def test_one_failure_stops_the_others_and_gives_its_code():
    printed = run(*TESTBED, "sh", "-c", '[ "$RANK" = 3 ] && exit 7; exec sleep 200', code=7)
    assert "Rank 3 failed" in printed


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if word.encode() in path.read_bytes():
                found.append(path)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_behind(tmp_path, signal_number):
    def interfaces():
        return [line.split(":")[0] for line in Path("/proc/net/dev").read_text().splitlines()]

    mark, before = f"200.{os.getpid()}", interfaces()
    command = [*TESTBED, "sh", "-c", f"setsid sleep {mark} & echo up; wait"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    # A shell's background job ignores SIGINT, and its children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=env, preexec_fn=restore_sigint
    ) as launcher:
        assert [launcher.stdout.readline() for _ in range(8)] == [b"up\n"] * 8
        assert len(processes_with(mark)) > 8
        launcher.send_signal(signal_number)
    deadline = time.monotonic() + 20
    while processes_with(mark) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (processes_with(mark), interfaces(), list(tmp_path.iterdir())) == ([], before, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "There is no command"),
        (["no-such-program"], "There is no program"),
        (["--topology", "h100", "true"], "--scale 5e-05"),
        (["--topology", "testbed:100", "true"], "at most 128 ranks"),
    ],
)
def test_bad_commands(arguments, message):
    assert message in run(*TESTBED, *arguments, code=2)


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
def test_ranks_of_an_ordinary_user_can_read_their_topology():
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    printed = run(*as_user, *TESTBED, "sh", "-c", 'echo "$(id -u) $(cat "$NIMBLE_TOPOLOGY")"')
    assert printed.count('1000 {"version": 1, "nodes": 2') == 8
