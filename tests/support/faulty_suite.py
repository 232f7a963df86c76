"""A suite whose cases go wrong in every way that a benchmark can, for test_measure_runner.py."""

import os
import time

import torch

from figures.measure.case import Case


def _raise(error):
    raise error


def cases(device, tiny):
    def case(name, run, **settings):
        return Case({"name": name}, run, **settings)

    def fine():
        return {"ms": 1.0, "process": os.getpid()}

    yield case("first", fine)
    yield case("too big", lambda: _raise(torch.OutOfMemoryError()))
    yield case("broken", lambda: _raise(ValueError("no good\nat all")))
    yield case("same process", fine)
    for size in range(3):
        yield case(f"crash {size}", lambda: os._exit(1), series="crashes", peer="mambapy")
    yield case("after the crash", fine)
    yield case("hangs", lambda: time.sleep(600), limit_s=0.2, peer="mambapy")
    yield case("slow", lambda: {"ms": 9.0}, series="slow", give_up_ms=5)
    yield case("slower", fine, series="slow", give_up_ms=5)
    yield case("absent peer", fine, peer="accelerated-scan")
    yield case("untimed", lambda: [{"ms": 2.0}, {"ms": 3.0}], timed=False)
    yield case("warming fails", fine, warm=[lambda: _raise(torch.OutOfMemoryError())])
