"""Ask math-verify whether two formulas are equal, in a process that can be stopped.

A reply such as `9^{9^{9^9}}` would take for ever to work out. math-verify's own time limit needs
the main thread, which async rewards don't run in, so the work is done by this file run as a script.
"""

from __future__ import annotations

import atexit
import functools
import json
import math
import os
import signal
import subprocess
import sys
import threading
from typing import Any

MAX_FORMULA_CHARS = 300
# Processor time, so that a busy machine doesn't turn a right answer into a wrong one.
_SECONDS = 3.0
_TINY = 1e-3
_one_at_a_time = threading.Lock()


@functools.lru_cache(maxsize=4096)
def equivalent(expected: str, given: str) -> bool:
    """Say whether two LaTeX formulas are equal. One that takes too long to work out is not."""
    if not 0 < len(given) <= MAX_FORMULA_CHARS:
        return False
    with _one_at_a_time:
        worker, verdict = _worker(os.getpid()), ""
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([expected, given]), file=worker.stdin, flush=True)
            verdict = worker.stdout.readline()
        finally:
            # It ran out of time, or Ctrl-C has left an answer on its way that nobody will read.
            if not verdict:
                _stop(worker)
                _worker.cache_clear()
    return verdict == "True\n"


@functools.cache
def _worker(owner: int) -> subprocess.Popen[str]:
    """Start the worker. A forked process is another `owner`, and gets one of its own."""
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the caller
    )
    atexit.register(_stop, worker)
    if not (worker.stdout and worker.stdout.readline()):
        raise ImportError("math-verify didn't start. Install it with `pip install math-verify`.")
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()


def _tiny_parts_agree(expected: object, given: object) -> bool:
    """math-verify rounds to six places, so to it all tiny numbers are equal, and are 0."""
    from sympy import Basic, Expr, MatrixBase

    def tiny(value: object) -> list[float]:
        if isinstance(value, Expr) and (worked_out := value.doit().evalf()).is_Number:
            return (
                [float(worked_out)] if worked_out.is_finite and 0 < abs(worked_out) < _TINY else []
            )
        parts = value if isinstance(value, list | MatrixBase) else ()
        if isinstance(value, Basic) and not parts:
            parts = (worked_out if isinstance(value, Expr) else value).args
        return sorted(number for part in parts for number in tiny(part))

    ours, theirs = tiny(expected), tiny(given)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs)


def _serve() -> None:
    import logging

    from math_verify import LatexExtractionConfig, parse, verify

    def read(formula: str) -> Any:
        config = [LatexExtractionConfig()]
        return parse(f"${formula}$", config, extraction_mode="first_match", parsing_timeout=None)

    logging.disable()  # it warns that its own time limit is off
    read("x^2")  # the first formula loads the parser, which mustn't count against a reply
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # its signal ends the process
        expected, given = map(read, json.loads(line))
        equal = verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True)
        print(bool(equal) and _tiny_parts_agree(expected[:1], given[:1]), flush=True)


if __name__ == "__main__":
    _serve()
