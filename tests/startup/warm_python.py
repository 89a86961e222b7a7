"""A Python that has imported Lightning, and forks to run each script. That saves the script three seconds.

It reads one request a line, and answers with the child's pid and then with its exit status.
"""

import gc
import json
import os
import runpy
import sys

import lightning.pytorch  # noqa: F401
import machine


def request_of_this_child():
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def run(arguments, folder, environment, outputs):
    """As `python *arguments`. The interpreter then exits in the usual way."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    if arguments[0] == "-m":
        sys.path[0] = folder
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


machine.wait_less_for_workers()
gc.freeze()
run(**request_of_this_child())
