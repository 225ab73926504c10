"""Processes that form a torch.distributed world on loopback, and stay up from test to test."""

import io
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import moefuse

SECONDS_TO_HANG = 240


def _encode(message):
    """By value. multiprocessing's own pickling would share tensors' memory."""
    torch.save(message, buffer := io.BytesIO())
    return buffer.getvalue()


def _decode(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def _serve(rank, size, backend, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # see conftest.poisoned_memory
    warnings.filterwarnings("ignore", message=".*does not have a deterministic implementation")
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    while True:
        request = pipe.recv_bytes()
        try:
            portable, function = _decode(request)
            with moefuse.force_portable_kernels(portable):
                reply = _encode((True, function()))
        except BaseException:  # pytest's outcomes are no Exceptions
            reply = _encode((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class World:
    """All its ranks share the first GPU, which only Gloo allows to more than one."""

    def __init__(self, size, backend):
        self.size, self.backend = size, backend
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.backend, self._folder.name, theirs
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def run(self, portable, function):
        """What a picklable function returns on each rank. A failure or a hang ends the world,
        as the other ranks may be stuck in a collective, and the next call starts it again."""
        if not self._processes:
            self._start()
        request = _encode((portable, function))
        try:
            for pipe in self._pipes:
                pipe.send_bytes(request)
            return self._collect()
        except BaseException:
            self.stop()
            raise

    def _collect(self):
        deadline, results = time.monotonic() + SECONDS_TO_HANG, {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                pytest.fail(f"ranks {list(map(self._pipes.index, waiting))} hang", pytrace=False)
            for pipe in ready:
                succeeded, results[pipe] = _decode(pipe.recv_bytes())
                if not succeeded:
                    pytest.fail(f"rank {self._pipes.index(pipe)}: {results[pipe]}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]
