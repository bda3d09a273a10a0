"""Hosts for tests between machines: network namespaces on a bridge, which lies in one more.

No host has a route beyond the bridge, so models and environments must be fetched beforehand. The hosts share this
machine's files, processes and cores. It takes iproute2 and nftables, and for a delay vde-switch and vde-wirefilter.
"""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from .server import Server, wait_until

NAMESPACE = (sys.executable, "-P", str(Path(__file__).with_name("namespace.py")))
FORWARD = (sys.executable, "-P", str(Path(__file__).with_name("forward.py")))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

# ARP passes, as a router on the way would go on answering it. So the sender gets no error, only silence.
OUTAGES = """
table bridge outages {
    set cut { type ifname; }
    chain forward {
        type filter hook forward priority 0;
        ether type != arp iifname @cut drop
        ether type != arp oifname @cut drop
    }
}
"""


class Namespace:
    """All that runs in it is killed when it closes."""

    def __init__(self, within=()):
        self._holder = subprocess.Popen([*within, *NAMESPACE], start_new_session=True, **PIPES)
        if self._holder.stdout.readline().strip() != "isolated":
            self._holder.communicate()
            raise RuntimeError("this machine allows no network namespace: run as root, or allow user namespaces")
        self.pid = self._holder.pid
        self.inside = (*NAMESPACE, str(self.pid))  # goes before a command
        self._started = []

    def start(self, *command, **options):
        self._started.append(subprocess.Popen([*self.inside, *map(str, command)], **options))
        return self._started[-1]

    def run(self, *command, **options):
        """Its output. It must succeed."""
        options.setdefault("env", os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"})
        done = subprocess.run([*self.inside, *map(str, command)], capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def ip(self, *commands):
        return self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")

    def close(self):
        self._holder.communicate()
        for process in self._started:
            process.kill()  # It may not have entered yet.
            with process:
                pass


class Host(Namespace):
    def __init__(self, switch, number):
        super().__init__(switch.inside)
        self.address, self.port = f"10.0.0.{number}", f"port{number}"  # its port on the bridge
        self._switch = switch

    def cut(self):
        """From now on its packets vanish, in both directions."""
        self._switch.run("nft", f"add element bridge outages cut {{ {self.port} }}")

    def restore(self):
        self._switch.run("nft", f"delete element bridge outages cut {{ {self.port} }}")

    @contextlib.contextmanager
    def outage(self):
        self.cut()
        try:
            yield
        finally:
            self.restore()

    def forward(self, url):
        """A URL on the test's own loopback for one on this host's. It uses no link, so no cut or delay touches it."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.start(*FORWARD, listener.fileno(), urlsplit(url).port, pass_fds=[listener.fileno()])
            return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Network:
    def __init__(self, delay_ms=0):
        """`delay_ms` is from any host to any other, one way."""
        self._delay_ms, self._hosts = delay_ms, []

    def __enter__(self):
        with contextlib.ExitStack() as self._made:
            self._directory = Path(self._made.enter_context(tempfile.TemporaryDirectory(prefix="network")))
            self._switch = self._made.enter_context(contextlib.closing(Namespace()))
            self._switch.ip("link add switch up type bridge")
            self._switch.run("nft", "-f", "-", input=OUTAGES)
            self._made = self._made.pop_all()
        return self

    def __exit__(self, *error):
        self._made.close()

    def add_host(self):
        """The first is 10.0.0.1, the second 10.0.0.2, and so on."""
        number = len(self._hosts) + 1
        host = self._made.enter_context(contextlib.closing(Host(self._switch, number)))
        self._hosts.append(host)
        cable = f"cable{number}" if self._delay_ms else host.port
        self._switch.ip(f"link add {cable} up type veth peer name eth0 netns {host.pid}")
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        if self._delay_ms:
            self._delay(cable, host.port, number)
        self._switch.ip(f"link set {host.port} master switch")
        wait_until(lambda: "state forwarding" in self._switch.run("ip", "-d", "link", "show", host.port), "the link")
        return host

    def _delay(self, cable, port, number):
        """Joins the cable to the port through wirefilter, since not every kernel has netem."""
        bridge, tap, hub = f"bridge{number}", f"tap{number}", self._directory / f"hub{number}"
        self._switch.ip(
            f"link add {bridge} up type bridge",
            *(f"tuntap add {name} mode tap" for name in (tap, port)),
            *(f"link set {name} up master {bridge}" for name in (tap, cable)),
            f"link set {port} up",
        )
        console = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}  # Each ends with its input.
        switch = self._switch.start("vde_switch", "--hub", "--tap", tap, "--sock", hub, **console)
        wait_until(lambda: (hub / "ctl").exists() or switch.poll() is not None, "vde_switch")
        # A packet crosses two links.
        wire = self._switch.start("wirefilter", "-v", f"{hub}:tap://{port}", "-d", self._delay_ms / 2, **console)
        wait_until(lambda: wire.poll() is not None or "LOWER_UP" in self._switch.ip(f"link show {port}"), "wirefilter")
        assert (switch.poll(), wire.poll()) == (None, None), "a delay needs vde-switch and vde-wirefilter"


class HostServer(Server):
    """`rollserve serve` on a host, with a client outside."""

    def __init__(self, host, home, *flags, command=(sys.executable, "-m", "rollserve"), **options):
        super().__init__(home, *flags, command=(*host.inside, *command), **options)
        self.reachable = functools.cache(host.forward)
