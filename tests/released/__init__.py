"""Checks that what release 0.1.0 (commit 8ba1adb) made public still works. Additions are always allowed.

That release wrote the files in `v0.1.0/`, through `surface.py`, the command lines of `runs.py` and
`make gpu-check`. The YAML files and `in.jsonl` were its inputs. Never edit any of them to make a test pass.
The runs used stand-ins and tiny models, so their figures measure nothing.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "v0.1.0"
