"""`make gpu-check`: is the CUDA path right on this machine, and how fast is it?"""

import argparse
import sys
from pathlib import Path

from cluster.errors import BatonError
from loadgen.bench.gpu.plan import CHECKS, timing_parts
from loadgen.bench.gpu.suite import run_suite


def main() -> None:
    parts = {part.name: part for part in (*CHECKS, *timing_parts())}
    parser = argparse.ArgumentParser("python3 -m loadgen.bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"), help="the JSON to write")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    arguments = parser.parse_args()
    try:
        report = run_suite([parts[name] for name in arguments.only], arguments.out)
    except BatonError as error:
        sys.exit(f"gpu-check: {error}")
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
