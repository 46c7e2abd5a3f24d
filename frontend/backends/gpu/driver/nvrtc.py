"""Compiles kernels with NVRTC, in parallel, through the disk cache."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from frontend.backends.gpu.arch.target import Target
from frontend.errors import FrontendError, GraphNotSupportedError, error_code_t
from frontend.log import logger
from frontend.planner.progress import progress
from frontend.runtime import disk_cache

OPTIONS = (
    "-std=c++20",
    "--device-as-default-execution-space",
    "--minimal",  # without textures and the device runtime, a kernel compiles a tenth faster
    "--ptxas-options=-v",
    "--diag-suppress=177,550",
)


def check_architecture(target: Target) -> None:
    if target.architecture not in _checked(nvrtc.nvrtcGetSupportedArchs()):
        version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
        raise GraphNotSupportedError(f"NVRTC {version} cannot compile for {target.name}; install a newer one")


def cubins(sources: Iterable[str], target: Target) -> dict[str, bytes]:
    futures = {source: _future(source, target) for source in sources}
    try:
        return {source: future.result() for source, future in progress(futures.items(), "Compiling kernels")}
    finally:
        for source in futures:
            _started().pop((source, target), None)


def start(sources: Iterable[str], target: Target) -> None:
    """Compiles in the background what `cubins` will soon be asked for."""
    for source in sources:
        _future(source, target)


def compile_source(source: str, target: Target) -> tuple[bytes, str]:
    """The cubin, and the compiler's report."""
    names, texts = (list(map(str.encode, part)) for part in (_headers().keys(), _headers().values()))
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        options = [option.encode() for option in (f"-arch={target.name}", *_options())]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log[:-1].decode(errors="replace")
        if status:
            raise FrontendError(f"a kernel did not compile:\n{report}", error_code_t.NVRTC_COMPILATION_FAILED)
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _future(source: str, target: Target) -> Future[bytes]:
    if future := _started().get((source, target)):
        return future
    if cubin := disk_cache.read_checked(f"{_entry(source, target)}.cubin"):
        (future := Future[bytes]()).set_result(cubin)
        return future
    return _started().setdefault((source, target), _pool().submit(_fresh, source, target))


@cache
def _started() -> dict[tuple[str, Target], Future[bytes]]:
    """The compilations whose results nobody has taken yet."""
    return {}


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "nvrtc")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_started.cache_clear)


def _fresh(source: str, target: Target) -> bytes:
    began = time.perf_counter()
    cubin, report = compile_source(source, target)
    logger.info("compiled %s.cu in %.2f s", disk_cache.folder() / _entry(source, target), time.perf_counter() - began)
    logger.debug("%s", report.strip())
    disk_cache.write(f"{_entry(source, target)}.cu", source.encode())
    disk_cache.write_checked(f"{_entry(source, target)}.cubin", cubin)
    return cubin


def _entry(source: str, target: Target) -> str:
    return f"kernels/{disk_cache.digest(source, target.name, _toolchain())}"


def _options() -> tuple[str, ...]:
    """NVRTC 12.9 and newer have a cache of their own. It is turned off, as its hits come without ptxas's report."""
    return (*OPTIONS, "--no-cache") if nvrtc.nvrtcVersion()[1:] >= (12, 9) else OPTIONS


@cache
def _toolchain() -> str:
    return disk_cache.digest(str(nvrtc.nvrtcVersion()[1:]), *OPTIONS, *_headers(), *_headers().values())


@cache
def _headers() -> dict[str, str]:
    """Kernels include a header by its name alone, whatever its folder."""
    return {path.name: path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].glob("*/*.cuh"))}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise FrontendError(f"NVRTC failed with {result[0].name}", error_code_t.NVRTC_COMPILATION_FAILED)
    return result[-1]
