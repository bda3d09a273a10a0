"""Builds the real Dockerfile and runs it: with Docker where an engine runs, and otherwise with buildah."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
from dataclasses import dataclass, field

import psutil

from tests.support import namespace
from tests.support.server import REPOSITORY, wait_until

from .site_settings import DOCKERFILE, SUITE, output_of

SET_INTERFACE_ADDRESS = 0x8916
RECIPE = ("-f", DOCKERFILE, REPOSITORY)


@dataclass(frozen=True)
class Launch:
    """The root and the volumes are always read-only."""

    arguments: tuple = ()
    variables: dict = field(default_factory=dict)
    volumes: dict = field(default_factory=dict)  # from the place inside to the directory outside
    user: int = 12345
    with_tmp: bool = True
    port: int = 8080

    @property
    def flags(self):
        variables = [f"--env={name}={value}" for name, value in self.variables.items()]
        return variables + [f"--volume={outside}:{inside}:ro" for inside, outside in self.volumes.items()]


def docker_runs_here():
    """An engine on another machine could not mount the tests' files."""
    if not shutil.which("docker"):
        return False
    asked = subprocess.run(["docker", "context", "inspect", "-f", "{{.Endpoints.docker.Host}}"], capture_output=True)
    place = asked.stdout.strip().removeprefix(b"unix://")
    return os.path.exists(place) and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


class Docker:
    def __init__(self):
        self._name = f"rollserve-test-{secrets.token_hex(4)}"

    def build(self, site):
        output_of("docker", "build", "-t", self._name, *site.build_flags, *RECIPE)
        self.config = json.loads(output_of("docker", "image", "inspect", self._name))[0]["Config"]
        self.history = output_of("docker", "history", "--no-trunc", self._name)

    @contextlib.contextmanager
    def running(self, launch, **streams):
        flags = ["--rm", "--read-only", f"--user={launch.user}:{launch.user}", f"--publish=127.0.0.1::{launch.port}"]
        flags += ["--tmpfs=/tmp:exec"] * launch.with_tmp + launch.flags
        command = ["docker", "run", f"--name={self._name}", *flags, self._name, *launch.arguments]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as process:
            try:
                yield process
            finally:
                subprocess.run(["docker", "rm", "-f", self._name], capture_output=True)

    def address(self, port):
        return output_of("docker", "port", self._name, port).split()[0]

    def execute(self, *command):
        return subprocess.run(["docker", "exec", self._name, *command], capture_output=True, text=True)

    def terminate(self):
        output_of("docker", "kill", "--signal=TERM", self._name)

    def remove(self):
        subprocess.run(["docker", "rmi", "-f", self._name], capture_output=True)


@contextlib.contextmanager
def _private_network(address):
    """Moves this thread, and all that it starts, to a network with only loopback, which gets `address` too."""
    with open("/proc/thread-self/ns/net") as outside:
        try:
            assert namespace.create(), "the image listens on all addresses, so it needs a network namespace"
            with socket.socket() as handle:
                request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(address))
                fcntl.ioctl(handle, SET_INTERFACE_ADDRESS, request)
            yield
        finally:
            namespace.libc.setns(outside.fileno(), 0)


class Buildah:
    """Its chroot isolation needs no engine, but leaves the network, process ids and a read-only root to us."""

    # Reserved for examples. To the server it is not loopback, just as a container's own address is not.
    ADDRESS = "192.0.2.1"

    def __init__(self, directory):
        assert os.geteuid() == 0, "the image's tests need a Docker engine, or else root with buildah and debootstrap"
        self._directory = directory
        storage = (f"--root={directory}/images", f"--runroot={directory}/run", "--storage-driver=vfs")
        self._buildah = ("env", "BUILDAH_ISOLATION=chroot", "buildah", *storage)

    def _make_base(self, mirror):
        tree = self._directory / "base"
        # In a namespace of its own, an interrupted debootstrap leaves nothing mounted.
        output_of("unshare", "--mount", "debootstrap", "--variant=minbase", SUITE, tree, *filter(None, [mirror]))
        leftovers = ["etc/hostname", "etc/resolv.conf", "var/cache/apt/*.bin", "var/cache/apt/archives/*.deb"]
        leftovers += ["var/lib/apt/lists/*_*", "var/log/bootstrap.log", *(["etc/apt/sources.list"] if mirror else [])]
        for file in (file for pattern in leftovers for file in tree.glob(pattern)):
            file.unlink()
        container = output_of(*self._buildah, "from", "scratch").strip()
        output_of(*self._buildah, "add", container, tree, "/")
        output_of(*self._buildah, "commit", "--rm", container, "localhost/base")

    def build(self, site):
        self._make_base(site.mirror)
        # Only Docker's format has a health check.
        flags = ("--format=docker", "--layers=false", "--pull-never", "--build-arg=BASE=localhost/base")
        output_of(*self._buildah, "build", "-t", "localhost/rollserve", *flags, *site.build_flags, *RECIPE)
        self._open("localhost/rollserve")

    def _open(self, image):
        """Each container is a whole copy of the image, so all runs share one."""
        description = json.loads(output_of(*self._buildah, "inspect", "--type=image", image))["Docker"]
        self.config, self.history = description["config"], json.dumps(description["history"])
        self._container = output_of(*self._buildah, "from", "--pull-never", image).strip()

    def _confined(self, launch):
        steps = [f"mount -t tmpfs tmpfs {place}" for place in ["/dev/shm"] + ["/tmp"] * launch.with_tmp]
        steps += ["mount -o remount,bind,ro /", 'exec "$@"']
        return [
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *("sh", "-ec", "; ".join(steps), "sh"),
            *("setpriv", f"--reuid={launch.user}", f"--regid={launch.user}", "--clear-groups", "--inh-caps=-all"),
            *("--bounding-set=-sys_admin", *self.config["Entrypoint"], *(launch.arguments or self.config["Cmd"])),
        ]

    @contextlib.contextmanager
    def running(self, launch, **streams):
        home = "/" if launch.user else "/root"  # as Docker sets it
        flags = ["--cap-add=CAP_SYS_ADMIN", f"--env=HOME={home}", *launch.flags]
        command = [*self._buildah, "run", *flags, self._container, "--", *self._confined(launch)]
        with _private_network(self.ADDRESS), subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as process:
            self._process = process
            try:
                yield process
            finally:
                # All in a process namespace end with its first process. buildah then tidies up after itself.
                wait_until(lambda: process.poll() is not None or self._signal(signal.SIGKILL), "the container to end")

    def _init(self):
        found = psutil.Process(self._process.pid).children(recursive=True)
        return next((process for process in found if process.name() == self.config["Entrypoint"][0]), None)

    def _signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            if init := self._init():
                init.send_signal(number)
                return True
        return False

    def address(self, port):
        return f"{self.ADDRESS}:{port}"

    def execute(self, *command):
        init = self._init()
        inside = (f"--target={init.pid}", "--mount", "--pid", "--root", "--wd")
        user = (f"--setuid={init.uids().real}", f"--setgid={init.gids().real}")
        return subprocess.run(["nsenter", *inside, *user, *command], env=init.environ(), capture_output=True, text=True)

    def terminate(self):
        assert self._signal(signal.SIGTERM)

    def remove(self):
        shutil.rmtree(self._directory / "images", ignore_errors=True)
        shutil.rmtree(self._directory / "base", ignore_errors=True)
