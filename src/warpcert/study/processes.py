"""A worker in a process of its own, so that several devices do not share one interpreter's lock.

`multiprocessing` would run the user's script again in each child, unless that script guards against it.
"""

import copy
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from typing import IO, Any

import torch

from warpcert.deformations import is_built_in
from warpcert.errors import WarpcertError
from warpcert.models import Network
from warpcert.models.architectures import alterations
from warpcert.runs.records import Record
from warpcert.study.jobs import Job
from warpcert.study.workers import Piece, Worker

#: Ctrl-C is the parent's to answer.
_START = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import serve; serve()"


def can_send(job: Job) -> bool:
    """A user's own code stays in the user's process: imported again, it need not be what was checked."""
    return is_built_in(job.task.deformation) and not alterations(job.network)


class _Pipe:
    """Pickles between a process and its child."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.incoming, self.outgoing, self._sending = incoming, outgoing, threading.Lock()

    def put_nowait(self, message: object) -> None:
        """Under the name that a `QueueHandler` calls."""
        with self._sending:
            self.outgoing.write(pickle.dumps(message))
            self.outgoing.flush()

    def get(self) -> Any:
        return pickle.load(self.incoming)


class ProcessWorker:
    """As `Worker`, with this many `threads`."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": str(threads)}
        command = [sys.executable, "-P", "-c", _START, str(device)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | settings
        )
        assert self.process.stdout and self.process.stdin
        self._pipe = _Pipe(self.process.stdout, self.process.stdin)
        self._network: Network | None = None

    def do(self, piece: Piece, network: Network, on_votes: Callable[[int], None]) -> list[Record]:
        new, self._network = None if network is self._network else copy.deepcopy(network).cpu(), network
        try:
            self._pipe.put_nowait((piece, new))
            while not isinstance(message := self._pipe.get(), list | Exception):
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).log(message.levelno, message.getMessage())
                else:
                    on_votes(message)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self.process.kill()
            raise WarpcertError(
                f"the process for {self.device} stopped with code {self.process.wait()}. "
                "Finished objects are stored; the same command resumes"
            ) from error
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # Leaving it closes the pipes, and waits.
            pass


def serve() -> None:
    """The child answers each piece with counts of votes and log records, and last with its results or an error."""
    pipe, worker = _Pipe(sys.stdin.buffer, os.fdopen(os.dup(1), "wb")), Worker(torch.device(sys.argv[1]))
    os.dup2(2, 1)  # What a library prints must not enter the pipe.
    logging.getLogger("warpcert").addHandler(QueueHandler(pipe))
    network: Any = None
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # The parent has gone.
        while True:
            piece, new = pipe.get()
            network = network if new is None else new
            try:
                pipe.put_nowait(worker.do(piece, network, pipe.put_nowait))
            except Exception as error:
                pipe.put_nowait(error)
    os._exit(0)  # With nobody to read it, flushing the pipe would fail once more.
