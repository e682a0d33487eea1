"""Runs the GPU tests, and then the benchmark, on this machine's GPUs."""

import argparse
import importlib
import sys
import tempfile
import time
import unittest
from pathlib import Path

from benchmark import benchmark
from machine import Machine
from python_suite import run_python_tests

# Ranks, whether to use NCCL even if they share GPUs, and GoogleTest's filter.
RUNS = [
    (1, False, "OneGpu.*"),
    (2, True, "-OneGpu.*:SharingAGpu.*"),
    (3, True, "*Nccl*:DeviceTensors.*:GpuFailure.*-*LargeMessages*"),
    (2, False, "SharingAGpu.*"),
]


def run_tests(machine: Machine) -> bool:
    passed = True
    for ranks, force_nccl, names in RUNS:
        print(f"\n== {names} on {ranks} rank(s)", flush=True)
        start = time.monotonic()
        done = machine.run(
            "gpu_tests", f"--gtest_filter={names}", ranks=ranks, force_nccl=force_nccl, status=None
        )
        if done.returncode == 0:
            lines = done.stdout.splitlines()
            summary = [line for line in lines if line.startswith(("[  PASSED", "[  SKIPPED"))]
            print(*summary, f"{time.monotonic() - start:.0f} s", sep="\n")
        else:
            print(done.stdout, done.stderr, f"FAILED with status {done.returncode}", sep="\n")
            passed = False
    print("\n== The command and the trainer", flush=True)
    programs = importlib.import_module("test_programs").Programs
    programs.machine = machine
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(programs)
    return unittest.TextTestRunner(sys.stdout).run(tests).wasSuccessful() and passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="rehearse on the emulation")
    parser.add_argument("--only", choices=["c++", "python", "tests", "benchmark"])
    parser.add_argument(
        "--scale", type=int, help="divide each size of the workload; 1, or 16 if emulated"
    )
    parser.add_argument("--scratch", help="a folder with room for the benchmark's 7.5 GB")
    arguments = parser.parse_args()

    machine = Machine(arguments.emulated)
    print(f"{machine.gpus} GPU(s): {machine.name}")
    start, passed = time.monotonic(), True
    if arguments.only in (None, "tests", "c++"):
        passed &= run_tests(machine)
    if arguments.only in (None, "tests", "python"):
        passed &= run_python_tests(machine)
    if arguments.only in (None, "benchmark"):
        print("\n== Benchmark", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            benchmark(machine, arguments.scale or (16 if machine.emulated else 1), Path(scratch))
    print(f"\n{'PASSED' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (AssertionError, FileNotFoundError) as error:
        sys.exit(f"FAILED: {error}")
