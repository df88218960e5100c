"""Process groups on the strictest GPUs that NCCL allows: each runs one operation at a time, in launch order.

An operation ends only when it heads the queue of every rank that takes part. A send's data moves at that
moment, so a buffer that is reused too soon gives wrong KV. A rank is named by (worker id, rank).
"""

import random
import threading
import time
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

GARBAGE = 0x7F


class Part:
    """One rank's launch of an operation. It is also the `Work` that torch would return."""

    def __init__(self, group, number, tensor):
        self.group, self.tensor = group, tensor
        self.operation = group.name, number
        self.error = ""
        self._ended = threading.Event()

    def end(self, error=""):
        self.error = error
        self._ended.set()

    def is_completed(self):
        return self._ended.is_set()

    def wait(self):
        self._ended.wait()
        if self.error:
            raise RuntimeError(self.error)


class FifoGroup:
    """One rank's handle on a communicator. On a channel, side 0 sends."""

    def __init__(self, gpus, name, size, rank, side):
        self.name, self.size, self.rank, self.side = name, size, rank, side
        self.launches, self.aborted = 0, False
        self._gpus = gpus

    def allreduce(self, tensors):
        return self._gpus.launch(self, None)

    def send(self, tensors, peer, tag):
        return self._gpus.launch(self, tensors[0])

    recv = send

    def abort(self):
        self._gpus.abort(self)


class FifoGpus:
    """`deadlock` names a cycle of operations that wait for each other, once there is one."""

    def __init__(self, seed):
        self.deadlock = None
        self.holds_transfers = False  # While set, transfers never end, and do not stand in the queues.
        self._random = random.Random(seed)
        self._queues = defaultdict(list)
        self._dead = set()
        self._stopped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def group(self, name, size, rank, side):
        return FifoGroup(self, name, size, rank, side)

    def dawdle(self):
        if self._random.random() < 0.2:
            time.sleep(self._random.expovariate(2000))

    def launch(self, group, tensor):
        self.dawdle()
        with self._changed:
            part = Part(group, group.launches, tensor)
            group.launches += 1
            if self._stopped or group.aborted:
                part.end("aborted")
            else:
                self._queues[group.rank].append(part)
                self._changed.notify()
        return part

    def abort(self, group):
        """As in NCCL, the peer is not told, but a receive may end without an error and without its data."""
        with self._changed:
            group.aborted = True
            for part in [part for queue in self._queues.values() for part in queue]:
                if part.group is group:
                    self._end(part, "aborted")
                elif part.group.name == group.name and part.group.side and self._random.random() < 0.5:
                    part.tensor.fill_(GARBAGE)
                    self._end(part)
            self._changed.notify()

    def hold_transfers(self, hold):
        with self._changed:
            self.holds_transfers = hold
            self._changed.notify()

    def kill(self, worker_id):
        with self._changed:
            self._dead.add(worker_id)

    def queued(self):
        with self._changed:
            return [part.operation for queue in self._live_queues() for part in queue]

    def stop(self):
        with self._changed:
            self._stopped = True
            for part in [part for queue in self._queues.values() for part in queue]:
                self._end(part, "stopped")
            self._changed.notify()

    def _run(self):
        while not self._stopped:
            self.dawdle()
            with self._changed:
                if ready := self._ready():
                    self._complete(self._random.choice(ready))
                elif not self._stopped:
                    self.deadlock = self.deadlock or self._cycle()
                    self._changed.wait()

    def _live_queues(self):
        queues = (queue for (worker_id, _), queue in self._queues.items() if worker_id not in self._dead)
        return [
            [part for part in queue if part.tensor is None or not self.holds_transfers] for queue in queues
        ]

    def _ready(self):
        heads = defaultdict(list)
        for queue in filter(None, self._live_queues()):
            heads[queue[0].operation].append(queue[0])
        return [parts for parts in heads.values() if len(parts) == parts[0].group.size]

    def _complete(self, parts):
        parts.sort(key=lambda part: part.group.side)
        if parts[0].tensor is not None:
            parts[1].tensor.copy_(parts[0].tensor)
        for part in parts:
            self._end(part)

    def _end(self, part, error=""):
        self._queues[part.group.rank].remove(part)
        part.end(error)

    def _cycle(self):
        waits_for = TopologicalSorter()
        for queue in self._live_queues():
            for ahead, behind in pairwise(queue):
                waits_for.add(behind.operation, ahead.operation)
        try:
            waits_for.prepare()
        except CycleError as error:
            return error.args[1]
        return None
