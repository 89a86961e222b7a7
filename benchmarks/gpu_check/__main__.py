"""Check lit_prefetch on a GPU in under nine minutes, and write one result file to send back."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

# Each item's own time limit in seconds. The most wanted come first, because the whole run's limit skips the last.
ITEMS = {
    "common.machine": 60,
    "decode.exact": 90,
    "scripts.exact": 90,
    "scripts.resnet50": 90,
    "speed.resnet": 200,
    "scripts.resnet18": 60,
    "decode.resnet": 80,
    "decode.loader_alone": 50,
    "decode.memory": 40,
    "safety.races": 40,
    "safety.fused_batches": 40,
    "safety.no_synchronisation": 40,
    "safety.known_wait": 30,
    "features.private_generators": 25,
    "features.cuda_graph": 25,
    "features.nccl": 40,
    "features.fsdp": 40,
    "features.fork_after_fit": 40,
    "speed.loader_alone": 50,
    "speed.copy_bound": 60,
    "features.compiled": 90,
    "decode.beside_graphs": 90,
}
WHOLE_RUN = 530
MARK = "RESULT "
OUT_OF_TIME = "the whole run reached its time limit; run this item alone with --only"
NO_GPU = "This ran at a tiny size on the CPU, and proves nothing about a GPU."


def run_here(item, options):
    from benchmarks.gpu_check.common import Setting

    module, function = item.split(".")
    setting = Setting(Path(options.work), options.device, options.photos)
    for name, value in getattr(import_module(f"benchmarks.gpu_check.{module}"), function)(setting):
        print(f"\n{MARK}{json.dumps({name: value})}", flush=True)


def run_apart(item, limit, arguments):
    """What the item has reported so far is kept, however it ends."""
    began, command = time.monotonic(), [sys.executable, "-m", "benchmarks.gpu_check", "--item", item, *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    result = {"status": status, "seconds": round(time.monotonic() - began)}
    for line in lines:
        result |= json.loads(line.removeprefix(MARK)) if line.startswith(MARK) else {}
    if status != "passed":
        result["output"] = lines[-30:]
    return result | ({"status": "skipped"} if "skipped" in result else {})


def run_in_time(item, limit, time_left, arguments):
    """An item has timed out only if it had all of its own limit. One that the whole run's limit cuts is skipped."""
    result = run_apart(item, min(limit, time_left), arguments) if time_left > 0 else {"status": "timed out"}
    if result["status"] == "timed out" and time_left < limit:
        result |= {"status": "skipped", "skipped": OUT_OF_TIME}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu only checks that this runs")
    parser.add_argument("--photos", default="", help="a folder of JPEG photos; without it, some are made")
    parser.add_argument("--output", default="gpu-check.json")
    parser.add_argument("--only", default="", help="keep the items whose name has this text")
    for hidden in ("--item", "--work"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.item:
        return run_here(options.item, options)
    on_cpu, deadline = options.device == "cpu", time.monotonic() + WHOLE_RUN
    results = {"note": NO_GPU} if on_cpu else {}
    with tempfile.TemporaryDirectory() as work:
        for item, limit in ITEMS.items():
            if options.only in item or item == "common.machine":
                arguments = ["--work", work, "--device", options.device, "--photos", options.photos]
                results[item] = run_in_time(item, 120 if on_cpu else limit, deadline - time.monotonic(), arguments)
                Path(options.output).write_text(json.dumps(results, indent=1))
                print(item, json.dumps(results[item], indent=1), flush=True)
                if results["common.machine"]["status"] != "passed":
                    break
    print(f"Wrote {options.output}. {NO_GPU * on_cpu}")
    return any(results[item]["status"] in ("failed", "timed out") for item in ITEMS if item in results)


if __name__ == "__main__":
    sys.exit(main())
