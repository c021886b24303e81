"""Two processes on loopback that run a function together. They stay up between tests, since starting takes seconds."""

import contextlib
import datetime
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

WORLD = 2


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=dist.FileStore(store, WORLD), rank=rank, world_size=WORLD, timeout=patience)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            function(*args)
            pipe.send(None)
        except BaseException:  # pytest's own failures are no `Exception`.
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def run(self, function, *args):
        if not self.processes:
            context, store = multiprocessing.get_context("spawn"), str(self.folders.mktemp("ranks") / "store")
            for rank in range(WORLD):
                ours, theirs = context.Pipe()
                self.processes.append(context.Process(target=_serve, args=(rank, store, theirs), daemon=True))
                self.processes[-1].start()
                self.pipes.append(ours)
                theirs.close()
        try:
            for pipe in self.pipes:
                pipe.send((function, args))
            waiting = list(self.pipes)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 600)
                assert ready, "the ranks did not answer"
                waiting.remove(ready[0])
                failure = ready[0].recv()
                assert failure is None, failure
        except BaseException:  # The other rank may be waiting in a collective.
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on the shards.
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def communicates(expected):
    """Assert that the block runs a collective, or that it runs none."""
    with _Collectives() as mode:
        yield
    assert bool(mode.seen) == expected, mode.seen
