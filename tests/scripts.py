"""Run a script in a process of its own, without waiting for it to import Lightning."""

import atexit
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.helpers import ROOT, checked, environment_with


@functools.cache
def _warm_python():
    command = [sys.executable, ROOT / "tests/startup/warm_python.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, text=True, env=environment_with(None), **pipes)
    atexit.register(server.communicate)
    return server


def run_script(*arguments, check=True, env=None):
    """As `helpers.run`, for a script that does not depend on what is imported before it, or on how that is set up."""
    server = _warm_python()
    arguments = list(map(str, arguments))
    environment = environment_with(env)
    with tempfile.TemporaryDirectory() as folder:
        if arguments[0] == "-c":
            Path(folder, "script.py").write_text(f"import sys; sys.path[0] = ''\n{arguments[1]}")
            arguments[:2] = [f"{folder}/script.py"]
        outputs = [f"{folder}/stdout", f"{folder}/stderr"]
        for path in outputs:
            Path(path).touch()
        request = {"arguments": arguments, "folder": os.getcwd(), "environment": environment, "outputs": outputs}
        print(json.dumps(request), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        try:
            status = int(server.stdout.readline())
        except BaseException:  # The test has timed out.
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            server.stdout.readline()
            raise
        done = subprocess.CompletedProcess(arguments, status, *(Path(path).read_text() for path in outputs))
    return checked(done) if check else done
