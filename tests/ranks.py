"""Processes on loopback that run a function together. They stay up between tests, since starting takes seconds."""

import contextlib
import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import re
import socket
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def _serve(rank, world, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=dist.FileStore(store, world), rank=rank, world_size=world, timeout=patience)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            function(*args)
            pipe.send(None)
        except BaseException:  # pytest's own failures are no `Exception`.
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, folders, world):
        self.folders, self.world, self.processes, self.pipes = folders, world, [], []

    def run(self, function, *args):
        if not self.processes:
            context, store = multiprocessing.get_context("spawn"), str(self.folders.mktemp("ranks") / "store")
            for rank in range(self.world):
                ours, theirs = context.Pipe()
                own = rank, self.world, store, theirs
                self.processes.append(context.Process(target=_serve, args=own, daemon=True))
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
        except BaseException:  # Another rank may be waiting in a collective.
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def fixture_of_ranks(world):
    @pytest.fixture(scope="module")
    def ranks(tmp_path_factory):
        yield (started := Ranks(tmp_path_factory, world))
        started.stop()

    return ranks


_BODIES = {}


def _run_body(module, name, options):
    importlib.import_module(module)
    _BODIES[module, name](**options)


def on_every_rank(body):
    """A test that runs its body on the ``ranks`` of its module's fixture."""

    def test(ranks, **options):
        ranks.run(_run_body, body.__module__, body.__name__, options)

    _BODIES[body.__module__, body.__name__] = body
    names = ["ranks", *inspect.signature(body).parameters]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return test


@functools.cache
def mesh(*shape):
    """By default it has all the ranks in one dim."""
    return init_device_mesh(
        "cpu", shape or (dist.get_world_size(),), mesh_dim_names=("outer", "inner")[-len(shape) or -1 :]
    )


@functools.cache
def mesh_of(count):
    """The first so many ranks, or None on the others."""
    first = DeviceMesh("cpu", [*range(count)])
    return first if dist.get_rank() < count else None


_SENDS = re.compile("all_|scatter|broadcast")


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.sizes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on the shards.
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            self.seen.append(str(func))
            self.sizes += [args[0].nbytes] if isinstance(args[0], torch.Tensor) and _SENDS.search(str(func)) else []
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def communicates(expected):
    """Assert that the block runs a collective, or that it runs none."""
    with _Collectives() as mode:
        yield
    assert bool(mode.seen) == expected, mode.seen


@contextlib.contextmanager
def sends_at_most(nbytes):
    """Assert that the block runs a collective, and that this rank gives no more than this to all of them together."""
    with _Collectives() as mode:
        yield
    assert mode.sizes
    assert sum(mode.sizes) <= nbytes, mode.sizes
