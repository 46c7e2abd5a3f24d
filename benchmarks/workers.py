"""Runs measurements in processes of their own: many prepare at once, and one at a time is timed.

A measurement is a generator. It yields dictionaries of results, which are stored as they come. When it yields `ALONE`,
every other worker is paused until it ends, so that it has the cores and the GPU to itself.
"""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from benchmarks.records import Record, load, store

Measurement = Iterator[Record | str]

ALONE, DONE = "alone", "done"
CACHES = ("FRONTEND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")
PAUSED = "BENCHMARK_PAUSED"  # names the file that holds the seconds for which workers have been paused
SETTLING_SECONDS = 0.1  # in which the kernels that paused workers have launched finish
# The environment for a few Triton kernels, which compile in less time than Inductor's pool of processes takes to start.
ONE_CORE = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Task:
    name: str  # its key in the file of results
    function: str  # as "module:name"
    arguments: Mapping[str, Any]
    gigabytes: float = 0  # of GPU memory
    environment: Mapping[str, str] = field(default_factory=dict)
    after: str = ""  # an earlier task, whose caches this one starts from. It waits until only such tasks are left


def clock() -> float:
    """A worker's time in seconds. It stands still while the worker is paused."""
    return time.perf_counter() - float(Path(os.environ[PAUSED]).read_text())


def run(tasks: Sequence[Task], path: Path, workers: int, timeout: float, gigabytes: float = float("inf")) -> bool:
    """Merges the tasks' records into a file, and says whether all of them succeeded.

    Tasks start in order, as far as `workers` and `gigabytes` allow. Each has `timeout` seconds, not counting pauses.
    """
    on_termination = signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the workers would outlive us
    with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as scratch:
        pool, waiting = _Pool(path, Path(scratch), timeout), list(tasks)
        try:
            while waiting or pool.workers:
                for task in list(waiting):
                    needed = task.gigabytes + sum(worker.task.gigabytes for worker in pool.workers)
                    is_free = not task.after or all(t.after for t in (*waiting, *(w.task for w in pool.workers)))
                    if is_free and (not pool.workers or (len(pool.workers) < workers and needed <= gigabytes)):
                        pool.start(task)
                        waiting.remove(task)
                pool.serve()
        finally:
            for worker in pool.workers:
                worker.kill()
            signal.signal(signal.SIGTERM, on_termination)
    return not any("failure" in load(path)[task.name] for task in tasks)


@dataclass(eq=False)
class _Worker:
    task: Task
    process: subprocess.Popen[bytes]
    connection: Connection
    deadline: float  # on the clock that stands still during pauses
    record: Record = field(default_factory=dict)

    def signal(self, number: int) -> None:
        """Signals its process group, which includes the processes of its compilers."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class _Pool:
    def __init__(self, path: Path, scratch: Path, timeout: float) -> None:
        self.workers, self._caches = list[_Worker](), dict[str, str]()
        self._path, self._scratch, self._timeout = path, scratch, timeout
        self._start, self._paused = time.perf_counter(), 0.0
        (scratch / "paused").write_text("0")

    def start(self, task: Task) -> None:
        caches = self._caches[task.name] = self._caches.get(task.after) or tempfile.mkdtemp(dir=self._scratch)
        environment = os.environ | {name: os.path.join(caches, name) for name in CACHES} | dict(task.environment)
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), task.function, json.dumps(task.arguments)],
                cwd=Path(__file__).parents[1],
                env=environment | {PAUSED: str(self._scratch / "paused")},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.workers.append(_Worker(task, process, ours, self._clock() + self._timeout))

    def serve(self) -> None:
        """Handles one message or one timeout."""
        first = min(self.workers, key=lambda worker: worker.deadline)
        ready = wait([worker.connection for worker in self.workers], max(0, first.deadline - self._clock()))
        worker = next((worker for worker in self.workers if worker.connection in ready), first)
        if self._receive(worker) == ALONE:
            self._leave_alone(worker)

    def _leave_alone(self, worker: _Worker) -> None:
        others, start = [other for other in self.workers if other is not worker], time.perf_counter()
        for other in others:
            other.signal(signal.SIGSTOP)
        time.sleep(SETTLING_SECONDS)
        with suppress(BrokenPipeError):  # it has died, as the next read will show
            worker.connection.send(ALONE)
        while worker in self.workers:
            self._receive(worker)
        self._paused += time.perf_counter() - start
        (self._scratch / "paused").write_text(str(self._paused))
        for other in others:
            other.signal(signal.SIGCONT)

    def _receive(self, worker: _Worker) -> Record | str:
        try:
            if not worker.connection.poll(max(0, worker.deadline - self._clock())):
                return self._end(worker, f"not finished after {self._timeout:g} s")
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            return self._end(worker, f"the process ended with status {worker.process.wait()}")
        if message == DONE:
            return self._end(worker)
        if isinstance(message, dict):
            self._store(worker, message)
        return message

    def _end(self, worker: _Worker, failure: str = "") -> str:
        worker.kill()
        self.workers.remove(worker)
        self._store(worker, {"failure": failure} if failure else {})
        outcome = worker.record.get("failure", "done").splitlines()[0][:200]
        print(f"{time.perf_counter() - self._start:4.0f} s  {worker.task.name}: {outcome}", flush=True)
        return DONE

    def _store(self, worker: _Worker, results: Record) -> None:
        worker.record |= results
        store(self._path, {worker.task.name: worker.record})

    def _clock(self) -> float:
        return time.perf_counter() - self._paused


def _work(connection: Connection, function: str, arguments: Mapping[str, Any]) -> None:
    try:
        for message in pkgutil.resolve_name(function)(**arguments):
            connection.send(message)
            if message == ALONE:
                connection.recv()
    except Exception as error:
        connection.send({"failure": f"{type(error).__name__}: {str(error)[:1000]}\n{traceback.format_exc()[-4000:]}"})
    connection.send(DONE)


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])), sys.argv[2], json.loads(sys.argv[3]))
