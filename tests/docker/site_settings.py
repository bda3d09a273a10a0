"""This machine's settings for apt and pip, as the Dockerfile's `site` context."""

import ast
import configparser
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.server import REPOSITORY

DOCKERFILE = REPOSITORY / "docker/Dockerfile"
TORCH_VERSION = re.search(r"ARG TORCH=torch==(\S+)", DOCKERFILE.read_text())[1]
SUITE = "bookworm"
MOUNTED_AT = "/site"
LOCAL_AUTHORITIES = Path("/usr/local/share/ca-certificates")
PIP_KEYS = ("index-url", "trusted-host", "proxy", "timeout", "default-timeout")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def _pip_settings():
    lines = re.findall(r"^(.+)\.([\w-]+)=(.+)$", output_of(sys.executable, "-m", "pip", "config", "list"), re.MULTILINE)
    return {
        key: ast.literal_eval(value)
        for wanted in ("global", "install", ":env:")
        for section, key, value in lines
        if section == wanted
    }


def _apt_output(*command):
    return output_of(*command) if shutil.which(command[0]) else ""


def debian_mirror():
    """None where apt's own sources are not Debian's."""
    listing = _apt_output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return next((uri for uri in listing.split() if uri.startswith("http")), None)


class Site:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        pip, self.mirror = _pip_settings(), debian_mirror()
        folders = [Path(link.removeprefix("file://")) for link in pip.get("find-links", "").split()]
        self.torch_wheels = [wheel for folder in folders for wheel in folder.glob(f"torch-{TORCH_VERSION}[+-]*.whl")]
        self.certificates = pip.get("cert")
        # What must not turn up in the image. A line from the middle of a certificate stands for it.
        self.traces = [f"{MOUNTED_AT}/ca.crt", str(directory), *map(str, folders)]
        self.traces += filter(None, [pip.get("index-url"), pip.get("proxy")])
        self.traces += [file.read_text().splitlines()[-4] for file in LOCAL_AUTHORITIES.glob("*.crt")]
        for wheel in self.torch_wheels:
            shutil.copyfile(wheel, directory / wheel.name)
        if self.certificates:
            shutil.copyfile(self.certificates, directory / "ca.crt")
        self._write_pip(pip)
        self._write_apt()

    def _write_pip(self, pip):
        config = configparser.RawConfigParser()
        config["global"] = {key: pip[key] for key in PIP_KEYS if key in pip} | {"find-links": MOUNTED_AT}
        if self.certificates:
            config["global"]["cert"] = f"{MOUNTED_AT}/ca.crt"
        with (self.directory / "pip.conf").open("w") as file:
            config.write(file)

    def _write_apt(self):
        dump = _apt_output("apt-config", "dump")
        lines = re.findall(r"^Acquire::(?:https?::Proxy|Check-[\w-]+) .*", dump, re.MULTILINE)
        if self.certificates:
            lines.append(f'Acquire::https::CaInfo "{MOUNTED_AT}/ca.crt";')
        if self.mirror:
            (self.directory / "sources.list").write_text(f"deb {self.mirror} {SUITE} main\n")
            lines += [f'Dir::Etc::SourceList "{MOUNTED_AT}/sources.list";', 'Dir::Etc::SourceParts "-";']
        (self.directory / "apt.conf").write_text("".join(f"{line}\n" for line in lines))

    @property
    def build_flags(self):
        own_torch = ["--build-arg", "TORCH_INDEX="] if self.torch_wheels else []
        return ["--build-context", f"site={self.directory}", *own_torch]
