"""Two hosts on this machine: network namespaces of our own, joined by a cable that leads nowhere else."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


@contextmanager
def two_hosts():
    """Yields each host's environment. The namespaces end with the processes that hold them."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with ExitStack() as stack:
        holders = []
        for _ in range(2):
            holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            holders.append(stack.enter_context(holder))
            holder.stdin.write(b"\n")
            holder.stdin.flush()
            holder.stdout.readline()  # by now it is in its namespace

        def ip(holder, command):
            subprocess.run(["nsenter", f"--target={holder.pid}", "--net", "ip", *command.split()], check=True)

        ip(holders[0], f"link add cable type veth peer name cable netns {holders[1].pid}")
        for number, holder in enumerate(holders, 1):
            for command in ("link set lo up", f"address add 10.77.0.{number}/24 dev cable", "link set cable up"):
                ip(holder, command)
        # The hosts share /dev/shm, from which SGLang would conclude that its own queue can use loopback.
        env = {"GLOO_SOCKET_IFNAME": "cable", "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "false"}
        yield [{**env, "TEST_NETWORK": f"/proc/{holder.pid}/ns/net"} for holder in holders]
