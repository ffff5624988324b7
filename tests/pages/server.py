"""Runs a server that a page starts, as the reader would in a second terminal."""

import subprocess
from contextlib import contextmanager

_READY = "Uvicorn running on"


@contextmanager
def serving(argv, env):
    """Waits for the server's own word that it listens, so a page never talks to another program that has its port."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, env=env, text=True, **streams) as server:
        try:
            for line in server.stdout:
                print(line, end="")
                if _READY in line:
                    break
            else:
                raise AssertionError(f"The server ended with status {server.wait()} before it listened.")
            yield
        finally:
            server.kill()
