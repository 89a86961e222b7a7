"""Run lit_prefetch and its peers in turn, each in a fresh process, and print medians, spread and ratios."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import FIGURES, SUITES
from benchmarks.data import prepare


def in_fresh_process(name, work, seconds):
    command = [sys.executable, "-m", "benchmarks.cases", name, work, str(seconds)]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait()
        finally:
            if process.poll() is None or has_workers(process.pid):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode:
        print(f"{name} did not run: {lines[-1][:200] if lines else process.returncode}", file=sys.stderr)
        return None
    return json.loads(next(line for line in reversed(lines) if line.startswith("{")))


def has_workers(group):
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True


def spread(values, digits=0):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    shared = os.environ.get("LIT_PREFETCH_TEST_DATA", "../shared/data")
    parser.add_argument("--photos", default=f"{shared}/photos", help="any folder of JPEG photos")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", help="keep the comparisons whose title has this text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="the least time for which a loader is measured")
    parser.add_argument("--chart", help="where to write the README's chart; it needs the suites fuse and cache")
    options = parser.parse_args()
    if options.chart and (options.only or not {"fuse", "cache"} <= set(options.suites)):
        parser.error("--chart needs the whole suites fuse and cache")
    comparisons = [row for suite in options.suites for row in SUITES[suite] if options.only in row.title]
    results = {name: [] for row in comparisons for name in (row.ours, row.peer)}
    with tempfile.TemporaryDirectory() as work:
        prepare(options.photos, Path(work))
        for number in range(options.rounds):
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
            for name in list(results)[:: -1 if number % 2 else 1]:
                if result := in_fresh_process(name, work, options.seconds):
                    results[name].append(result)
                else:
                    del results[name]
        wanted = [name for name in FIGURES if name in options.suites and not options.only]
        figures = [[in_fresh_process(name, work, 0) for _ in range(options.rounds)] for name in wanted]
        errors = in_fresh_process("error", work, 0) if "ours" in results else None

    print("| Run | Samples/s, or steps/s in fit | First batch, ms | PSS, MiB |\n|---|---|---|---|")
    for name, runs in results.items():
        extra = [
            f"{statistics.median(run[key] for run in runs) * scale:,.0f}" if key in runs[0] else ""
            for key, scale in (("first_batch", 1000), ("memory", 1))
        ]
        print(f"| {name} | {spread([run['rate'] for run in runs], int(':' in name))} | {' | '.join(extra)} |")
    print("\n| Against | Ratio within a round | Target |\n|---|---|---|")
    rows = [
        (row, [a[row.rate] / b[row.rate] for a, b in zip(results[row.ours], results[row.peer], strict=True)])
        for row in comparisons
        if row.ours in results and row.peer in results
    ]
    for row, ratios in rows:
        verdict = (
            f"{row.target}, {'met' if statistics.median(ratios) >= row.target else 'missed'}" if row.target else ""
        )
        print(f"| {row.title} | {spread(ratios, 2)} | {verdict} |")
    for runs in filter(all, figures):
        for title in runs[0]:
            print(f"| {title} | {spread([run[title] for run in runs], 2)} | |")
    if errors:
        print(f"\nMean absolute error against Pillow, of 255: {errors['photos']:.3f}; at 12 MP {errors['large']:.3f}")
    if options.chart:
        from benchmarks.chart import draw

        draw({(row.ours, row.peer): ratios for row, ratios in rows}, options.chart)


if __name__ == "__main__":
    main()
