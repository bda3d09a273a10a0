"""The image at work."""

import contextlib
import subprocess
import time

import httpx

from tests.support.server import TIMEOUT, Server, wait_until


class Container(Server):
    def __init__(self, engine, launch, process, log_file):
        self.engine, self.process, self.client = engine, process, None
        self._launch, self._log_file, self._began = launch, log_file, time.monotonic()

    def listening(self):
        if self.client is None:
            self.wait_for_log(f"Listening on http://0.0.0.0:{self._launch.port}\n")
            self.url = f"http://{self.engine.address(self._launch.port)}"
            headers = {"host": f"model.aws.local:{self._launch.port}"}  # as SageMaker names it
            self.client = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT, trust_env=False)
        return self

    def ping(self):
        return self.listening().client.get("/ping").status_code

    def ready(self):
        wait_until(lambda: self.ping() == 200, "/ping to give 200")
        self.seconds_to_ready = time.monotonic() - self._began
        return self

    def shell(self, script):
        return self.engine.execute("sh", "-c", script)

    def check_health(self):
        kind, *command = self.engine.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.engine.execute(*command)


@contextlib.contextmanager
def serving(engine, launch, directory):
    log_file = directory / "container.log"
    with log_file.open("wb") as log, engine.running(launch, stdout=log, stderr=log) as process:
        container = Container(engine, launch, process, log_file)
        try:
            yield container
        except BaseException:
            print(container.log)
            raise
        finally:
            if container.client:
                container.client.close()
    assert "Traceback" not in container.log, container.log


def run_to_end(engine, launch):
    """The exit status, and all that was printed."""
    with engine.running(launch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.communicate(timeout=TIMEOUT)[0]
    return process.returncode, output
