"""Runs a function in several gloo processes on loopback, which are started once and then reused.

`ranks.run(3, function, *arguments)` gives each rank's result. The function must be at the top level
of a module, and its arguments and result must pickle. Warnings are errors there too.
"""

import atexit
import fcntl
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

#: Seconds for one call. A first call may have to compile kernels on a busy machine.
TIMEOUT = 180
# Once one rank has raised, the others have this long to do so too.
_GRACE = 20
# The ranks are forked from one process that has imported these, which is most of the start-up.
_PRELOADED = ["torch.distributed.tensor", "natloss._engine.tensors", "natloss._kernels.cpu.backend"]

_launched = {}


def run(count, function, *arguments, timeout=TIMEOUT, **options):
    """Each rank's result. It fails if any rank raises, dies or hangs."""
    found = _outcomes(count, function, arguments, options, timeout)
    if any(trace for _, trace in found):
        _launched.pop(count).stop()  # a collective may be half done
        raise AssertionError(_report(dict(enumerate(found))))
    return [result for result, _ in found]


def errors(count, function, *arguments, timeout=TIMEOUT, **options):
    """Each rank's exception. It fails if any rank returns, dies or hangs."""
    found = _outcomes(count, function, arguments, options, timeout)
    if not all(trace for _, trace in found):
        _launched.pop(count).stop()
        raise AssertionError("a rank did not raise\n" + _report(dict(enumerate(found))))
    return [error for error, _ in found]


@cache
def mesh(*shape):
    """For use inside a rank. Making one is a collective, so all ranks must ask in one order."""
    from torch.distributed.device_mesh import init_device_mesh  # noqa: PLC0415 - slow to import

    return init_device_mesh("cpu", shape)


def _outcomes(count, function, arguments, options, timeout):
    if count not in _launched:
        _launched[count] = _Launch(count)
    try:
        return _launched[count].call(pickle.dumps((function, arguments, options)), timeout)
    except BaseException:
        _launched.pop(count).stop()
        raise


def _report(outcomes):
    return "\n".join(f"rank {rank}: {trace or 'returned'}" for rank, (_, trace) in outcomes.items())


class _Launch:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder, self._pipes, self._processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (rank, count, Path(self._folder.name), theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(self, request, timeout):
        for pipe in self._pipes:
            pipe.send_bytes(request)
        found, deadline = {}, time.monotonic() + timeout
        while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in found}:
            ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {list(waiting.values())} hang\n{_report(found)}"
            for pipe in ready:
                try:
                    found[waiting[pipe]] = _, trace = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    raise AssertionError(f"rank {waiting[pipe]} died\n{_report(found)}") from None
                if trace:
                    deadline = min(deadline, time.monotonic() + _GRACE)
        return [found[rank] for rank in sorted(found)]

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


@atexit.register
def _stop_all():
    while _launched:
        _launched.popitem()[1].stop()


def _serve(rank, count, folder, pipe):
    import torch.distributed  # noqa: PLC0415 - slow to import

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NATLOSS_BACKEND="")
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"), count)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)
    _compile_in_turn(folder / "lock")
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", module="typer")  # an old one uses what Click has deprecated
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments, options = pickle.loads(request)
            # Plain pickles: multiprocessing's own would move each tensor to shared memory.
            reply = pickle.dumps((function(*arguments, **options), ""))
        except Exception as error:  # noqa: BLE001
            reply = pickle.dumps((error, traceback.format_exc()))
        pipe.send_bytes(reply)


def _compile_in_turn(path):
    """One rank compiles each kernel, and the others then find it in Numba's cache."""
    from natloss._kernels.cpu.simd import compiler  # noqa: PLC0415 - slow to import

    jit = compiler._jit

    def locked(*arguments, **options):
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return jit(*arguments, **options)

    compiler._jit = locked
