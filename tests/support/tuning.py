"""What the tests of tuning hand to a worker process, which must be able to import it."""

import os
import random
import signal
import time

# Blocks of 64 threads are made to win up to here, and to lose beyond.
CROSSING = 700


def _threads(launches):
    (launch,) = launches
    return launch.block[0], launch.block[0] * launch.grid[0]


def narrow_wins_when_small(launches):
    width, count = _threads(launches)
    return 10 if width != 64 else 7 if count <= CROSSING else 13


def narrow_always_wins(launches):
    return 7 if _threads(launches)[0] == 64 else 10


def wide_wins_again(launches):
    return {64: 10, 128: 7}.get(_threads(launches)[0], 12)


def narrow_wins_within_the_noise(launches, draw=random.Random(0)):  # noqa: B008
    return (9.5 if _threads(launches)[0] == 64 else 10) * draw.uniform(0.85, 1.15)


def interrupting(process, launches):
    os.kill(process, signal.SIGINT)
    time.sleep(60)


class FaultyChecker:
    """Stands in for a card on which the first four instances fail, each in its own way."""

    def __init__(self, where):
        self.where = where

    def describe(self):
        names = {"device": "a card", "arch": self.where, "target": self.where}
        return names | {"driver": "hip 6.4"}

    def check(self, instance):
        fault = (instance["schedule"], instance["axes"].get("dtype"))
        assert fault != ("plain", "float32")
        if fault == ("plain", "float16"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == ("plain", "bfloat16"):
            time.sleep(60)
        if fault == ("mlp", "float32"):
            raise OSError(f"no {__file__} on {os.uname().nodename}")
