"""A device that runs our kernels on the host.

It builds each with g++, against twins of the two preludes in which threads are fibers. Nothing else differs from a
GPU: the planner, the generated source and the packed arguments are the real ones.
"""

import contextvars
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

import frontend as fe
from frontend.backends.gpu import backend, program
from frontend.backends.gpu.arch import target
from frontend.backends.gpu.driver.device import CONFIG, Allocation, Device
from frontend.backends.gpu.kernel import argument_bytes
from frontend.ir import Role, Value, memory
from frontend.ir.dtypes import TYPES
from frontend.ir.sizes import at
from frontend.runtime import disk_cache
from frontend.runtime.executable import NO_CAPACITIES, NO_SIZES

HEADERS = sorted(Path(backend.__file__).parent.glob("*/*.cuh"))
GUARD_BYTES, POISON = 4096, 0xFF  # which is NaN in every floating type
OPTIONS = "-std=c++20 -O0 -w -fwrapv -fno-strict-aliasing -fno-exceptions -shared -fPIC -fvisibility=hidden".split()
CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error".split()
# These only make the build quicker. The process already has the C library.
SHORTCUTS = "-pipe -nostdlib -fno-asynchronous-unwind-tables -fno-rtti -fno-threadsafe-statics".split()


_SIZES = contextvars.ContextVar("sizes")  # of the call in progress


def create_handle(architecture=90):
    device = _device(architecture)
    return fe.Handle(GuardedBackend("emulator", device.target, device))


class GuardedBackend(backend.CudaBackend):
    """Runs each plan on copies of the arrays that lie between guard bands, with poison in every gap."""

    def build(self, plans):
        self.device.load([kernel for plan in plans for kernel in plan.all_kernels])
        return [GuardedProgram(self.device, plan) for plan in plans]

    def _microseconds(self, plan):
        _SIZES.set(plan.traced_sizes)
        return super()._microseconds(plan)


class GuardedProgram(program.Program):
    def stages(self):
        return [], self  # each launch has a workspace of its own

    def prepare(self, addresses, workspace, stream, capacities=NO_CAPACITIES, sizes=NO_SIZES):
        planned, prepare = {value.at(sizes): value for value in addresses}, super().prepare

        def run(moved, *rest):
            _SIZES.set(sizes)
            return prepare({planned[value]: address for value, address in moved.items()}, *rest, capacities, sizes)

        sized = {value: addresses[own] for value, own in planned.items()}
        return functools.partial(_run_guarded, at(self.workspace_size, sizes), run, sized, workspace, stream)


def _run_guarded(workspace_size, run, addresses, workspace, stream):
    # Only its offsets tell a ragged tensor's size, so it stays where it is.
    numbers = {value: bits for value, bits in addresses.items() if value.is_by_value or value.ragged_offset}
    addresses = {value: address for value, address in addresses.items() if value not in numbers}
    blocks, copies = {}, {}
    for value, address in addresses.items():
        # Tensors that start at one address share a block, so that working in place stays so.
        size = max(other.nbytes for other, at in addresses.items() if at == address)
        block = blocks.setdefault(address, _guarded(size, address % 256))
        copies[value] = memory.typed(value, block[GUARD_BYTES:])
        if value.role is Role.INPUT:
            copies[value][...] = memory.view(value, address)
    before = {address: block.copy() for address, block in blocks.items()}
    scratch = _guarded(workspace_size, workspace % 256)

    run(
        numbers | {value: copy.ctypes.data for value, copy in copies.items()}, scratch.ctypes.data + GUARD_BYTES, stream
    )()

    for value, address in addresses.items():
        if value.role is Role.OUTPUT:
            memory.view(value, address)[...] = copies[value]
            bits = f"u{TYPES[value.dtype].size}"
            memory.typed(value, before[address][GUARD_BYTES:]).view(bits)[...] = copies[value].view(bits)
    assert all(np.array_equal(before[at], block) for at, block in blocks.items()), "a kernel wrote outside its output"
    assert (scratch[:GUARD_BYTES] == POISON).all() and (scratch[-GUARD_BYTES:] == POISON).all(), "workspace overrun"


def _guarded(size, misalignment=0):
    block = np.full(size + 2 * GUARD_BYTES + 256, POISON, np.uint8)
    return block[(misalignment - block.ctypes.data) % 256 :][: size + 2 * GUARD_BYTES]


def _input_ends(kernel, packed, sizes):
    ends, start = [], 0
    for argument in kernel.arguments:
        if isinstance(argument, Value) and argument.role is Role.INPUT and not argument.is_by_value:
            ends.append(
                struct.unpack_from("Q", packed, start)[0] + at(argument.storage.nbytes - argument.offset, sizes)
            )
        start += argument_bytes(argument)
    return (ctypes.c_uint64 * (len(ends) + 1))(*ends)


class Emulator(Device):
    model, ordinal, runs_cubins = "emulator", None, False

    def __init__(self, architecture):
        super().__init__()
        self.target = replace(target.typical_target(architecture), sms=3)  # so that small problems take several waves
        self._folder = tempfile.TemporaryDirectory(prefix="frontend-emulator-")
        self._libraries = {}
        for header in (*HEADERS, *Path(__file__).parent.glob("*.cuh")):  # the twins come last, and win
            shutil.copy(header, self._folder.name)
        self._headers = disk_cache.digest(*map(Path.read_text, sorted(Path(self._folder.name).iterdir())))

    def load(self, kernels):
        missing = list({kernel.source for kernel in kernels} - self._libraries.keys())
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._libraries.update(zip(missing, pool.map(self._build, missing), strict=True))

    def _build(self, source):
        path = Path(self._folder.name, f"{disk_cache.digest(source, self._headers)}.so")
        library = Path(os.environ.get("EMULATOR_LIBRARIES", path.parent), path.name)  # a run's workers share these
        if not library.exists():
            path.with_suffix(".cpp").write_text(f'{source}\n#include "launch.cuh"\n')
            command = ["g++", *OPTIONS, *CHECKS, *SHORTCUTS, path.with_suffix(".cpp"), "-o", path, "-lgcc"]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[:4000]
            path.replace(library)
        return ctypes.PyDLL(library)  # keeps the interpreter's lock, as a kernel's state is global

    def allocate(self, size, content=None):
        block = _guarded(size)
        if content is not None:
            block[GUARD_BYTES:-GUARD_BYTES] = content
        return Allocation(block.ctypes.data + GUARD_BYTES, block)

    def encoder(self, tensor_map):
        def encode(geometry, address):
            numbers, names = iter(geometry), ("dims", "byte_strides", "lower", "upper")
            fields = {name: tuple(next(numbers) for _ in getattr(tensor_map, name)) for name in names}
            return self._encode(replace(tensor_map, **fields), address)

        return encode

    def _encode(self, tensor_map, address):
        """Checks the driver's rules, and packs the struct Map of hopper_prelude.cuh."""
        size, rank = TYPES[tensor_map.value.dtype].size, len(tensor_map.dims)
        assert address % 16 == 0 and all(stride % 16 == 0 and stride > 0 for stride in tensor_map.byte_strides)
        assert tensor_map.box[0] * size in (32, 64, 128) and tensor_map.box[1] <= 256 and 2 <= rank <= 5

        def filled(values, length):
            return (*values, *(0,) * (length - len(values)))

        window = (filled(part, 3) for part in (tensor_map.lower, tensor_map.upper, tensor_map.steps))
        fields = (*filled(tensor_map.byte_strides, 4), size, *filled(tensor_map.dims, 5), *tensor_map.box[:2])
        return struct.pack("5q17i20x", address, *fields, *(number for part in window for number in part))

    def launcher(self, kernels):
        def launch(sizes, everything):
            start = len(kernels) * CONFIG.size
            for kernel, config in zip(kernels, CONFIG.iter_unpack(everything[:start]), strict=True):
                assert config[6] <= self.target.shared_bytes and min(config[:6]) > 0
                shape, members = (config[0], config[3], config[6]), config[1]
                library, packed = self._libraries[kernel.source], everything[start : start + kernel.parameter_bytes]
                start += len(packed)
                library.launch.restype = ctypes.c_char_p
                ends, size = _input_ends(kernel, packed, sizes), len(packed) // members
                for member in reversed(range(members)):  # backwards, so that one that needs an earlier one fails
                    failure = library.launch(packed[member * size :][:size], size, ends, *shape)
                    assert not failure, f"{kernel.name}: {failure.decode()}"

        return lambda everything, stream: functools.partial(launch, _SIZES.get({}), everything)

    def microseconds(self, launchers):
        start = time.perf_counter()
        launchers[0](0)()
        return (time.perf_counter() - start) * 1e6


_device = functools.cache(Emulator)
