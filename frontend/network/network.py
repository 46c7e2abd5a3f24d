"""An inference engine whose operations and tensors have names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np

from frontend.api.handle import Handle, create_handle
from frontend.declaration.data_type import DataTypeLike, data_type_of
from frontend.enums import DataType_t
from frontend.errors import FrontendError, GraphNotSupportedError, bad_buffer, not_set
from frontend.files.kinds import NETWORK, read
from frontend.files.saving import check_targets, save
from frontend.importing.model_tensor import Unknown
from frontend.importing.weights import Weights
from frontend.inspection.profile import Profile, profile
from frontend.inspection.text import printable
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.planner.tracing import Tracer
from frontend.runtime.arrays import adopt
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import MAX_PINNED

from .checks import FailureLog, raise_first_failure, recorder
from .plan import Declared, Feed, Model, Plan, Source
from .planning import Call, Planner, SavedPlans
from .ranges import axes_at, bounds_of, covering, ranged_feeds, size_name
from .transfers import as_input, gpu_of, on_stream, placed_like, to_host
from .translation import Op, check_types, in_order

MAX_STEERING = 64  # elements of an input whose contents decide a shape
NEWEST_OPSET = 29


class Network:
    """Add operations, `freeze`, and `execute`. One plan serves a whole class of input shapes."""

    def __init__(self, precision: DataTypeLike = DataType_t.FLOAT, handle: Handle | None = None) -> None:
        """Tensors of float32 are stored in `precision`: FLOAT, HALF or BFLOAT16."""
        if (precision := data_type_of(precision)) not in (DataType_t.FLOAT, *SIXTEEN_BIT):
            raise FrontendError(f"a network's precision is DataType_t.FLOAT, HALF or BFLOAT16, not {precision!r}")
        self._precision, self._handle = precision, handle or create_handle()
        self._ops: dict[str, Op] = {}
        self._frozen: Model | None = None
        self._shapes: dict[str, Feed] = {}
        self._steering = frozenset[str]()  # the inputs whose contents decide a shape
        self._planner_for = lru_cache(MAX_PINNED)(self._new_planner)
        self._captured = Captured()
        self._logs: dict[tuple[str, ...], FailureLog] = {}  # by their messages, so that they outlive the plans
        self._latest: Call | None = None
        self._exact: dict[tuple[Feed, ...], Call] = {}
        self._saved: SavedPlans | None = None  # which replace the operations in a network from a file

    @classmethod
    def from_model(cls, model: Model, precision: DataTypeLike = DataType_t.FLOAT, handle: Handle | None = None) -> Self:
        """A frozen network, for importers such as `frontend.onnx.load`."""
        network = cls(precision, handle)
        network._frozen = model
        return network

    @classmethod
    def load(cls, path: str | os.PathLike[str], handle: Handle | None = None) -> Self:
        """Reads what `save` wrote. It needs neither onnx nor a compiler. Trust the file as you would a program."""
        from . import network_file

        data, handle, captured = read(_path(path), NETWORK), handle or create_handle(), Captured()
        try:
            model, precision, saved = network_file.load(data, handle, captured)
            network = cls.from_model(model, precision, handle)
        except FrontendError as error:
            error.args = (f"{os.fspath(path)} cannot be loaded: {error}",)
            raise
        network._saved, network._captured = saved, captured
        for plan in saved.plans if saved else ():
            network._open_log(plan)
        return network

    def save(self, path: str | os.PathLike[str], sizes: Mapping[str, int] | None = None) -> Self:
        """Builds the plans for all input shapes within `sizes`, and writes them with the weights.

        `sizes` gives each free size, by its name in `describe`, a `Dim` with a max, an expression of those or a number.
        """
        from . import network_file

        self._check_not_loaded("saved again")
        check_targets([path := _path(path)], [])
        model, backend, feeds = self._model, self._handle.backend, ranged_feeds(self._model, self._shapes, sizes or {})
        bounds, source = bounds_of(feeds), Source(model, self._precision, self._weights, feeds)
        if backend.platform == "cpu":
            content = network_file.dump_model(model, self._precision)
        else:
            try:
                plans = covering(Tracer(bounds, lambda at: Plan.of(source, axes_at(feeds, at), backend, Captured())))
            except Unknown as needed:
                raise _only_execute_can_plan(needed.inputs) from None
            content = network_file.dump_plans(model, self._precision, feeds, plans, self._handle)
        save({path: content})
        return self

    def describe(self) -> str:
        """Freezes the network, and lists its inputs with their types and shapes, and then its outputs."""
        lines = [f"Input {name!r}: {_described(name, each)}" for name, each in self._model.inputs.items()]
        lines += [f"Size {name!r}: {bounds}" for name, bounds in (self._saved.bounds if self._saved else {}).items()]
        return "\n".join([*lines, *(f"Output {name!r}" for name in self._model.outputs)])

    def add_op(self, name: str, type: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> Self:
        """The type is one of ONNX's operators, or "Dense". Operations may be added in any order."""
        self._check_open()
        if name in self._ops:
            raise FrontendError(f"the network already has an operation named {name!r}")
        for names in (inputs, outputs):
            if isinstance(names, str) or not all(isinstance(each, str) for each in names):
                raise FrontendError(f"operation {name!r} takes lists of tensors' names, not {names!r}")
        op = Op(name, type, tuple(inputs), tuple(outputs), {key: self._copied(x) for key, x in attributes.items()})
        check_types([op])
        self._ops[name] = op
        return self

    def add_op_attr(self, name: str, key: str, value: Any) -> Self:
        """The keys weight_1, weight_2 and so on take arrays, which follow the operation's named inputs."""
        self._check_open()
        if name not in self._ops:
            raise FrontendError(f"the network has no operation named {name!r}; add it with add_op")
        self._ops[name].attributes[key] = self._copied(value)
        return self

    def freeze(self) -> Self:
        """Ends the declaration. Tensors that nothing makes are the inputs, and those that nothing reads the outputs."""
        if self._frozen is None:
            ops = list(self._ops.values())
            read, made = (dict.fromkeys(n for op in ops for n in getattr(op, s) if n) for s in ("inputs", "outputs"))
            in_order(ops, list(made))  # raises for a cycle, even one that no output needs
            if not (outputs := [name for name in made if name not in read]):
                raise not_set("the network has no operation; call add_op")
            self._frozen = Model.checked(ops, {name: None for name in read if name not in made}, outputs, NEWEST_OPSET)
        return self

    def get_input_names(self) -> list[str]:
        """Freezes the network, and lists the tensors that `execute` takes."""
        return list(self._model.inputs)

    def get_output_names(self) -> list[str]:
        """Freezes the network, and lists the tensors that `execute` returns."""
        return list(self._model.outputs)

    def set_input_shape(self, name: str, shape: Sequence[int], data_type: DataTypeLike | None = None) -> Self:
        """For `optimize`. The type defaults to the model's, or else to FLOAT."""
        _check_names("input", [name], self._model.inputs)
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise FrontendError(f"the shape of {name!r} must be a list of sizes, not {shape!r}")
        declared = self._model.inputs[name]
        feed = Feed(tuple(map(int, shape)), self._model.held_as(name) if data_type is None else data_type_of(data_type))
        if declared:
            declared.check(name, feed)
        self._shapes[name] = feed
        return self

    def optimize(self, exact: bool = False) -> Self:
        """Builds the plans for and near the shapes that were set, or that the model states, ahead of `execute`.

        With `exact`, it builds one plan for just these shapes, which they use from then on.
        """
        feeds = self._stated_feeds()
        if exact and (key := tuple(feeds.values())) not in self._exact:
            self._check_not_loaded("planned again")
            try:
                self._exact[key] = self._new_planner(key, may_vary=False).at(_point(feeds))
            except Unknown as needed:
                raise _only_execute_can_plan(needed.inputs) from None
        self._call_for(feeds, {})
        return self

    def explain(self) -> str:
        """Describes the plan of the latest call, after the class of sizes that it serves and its guards."""
        call = self._latest_call()
        if not (compilation := call.planned_here().compilation):
            return "The network's outputs are constants, so it runs no kernel."
        return (f"For {call.region}\n" if call.region.bounds else "") + compilation.explain()

    def profile(self) -> Profile:
        """Times the latest plan and its steps, at the latest shapes. Outputs that are constants take no step."""
        self._check_not_loaded("profiled")
        if not (compilation := self._latest_call().planned_here().compilation):
            return Profile(self._handle.device, 0.0, ())
        compilation.backend.check_runnable()
        return profile(compilation.backend, compilation.plan())

    def execute(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the outputs by name, as arrays of the inputs' library. It fills those given in `outputs`.

        It does not wait for results that stay on a GPU. A later call, or `synchronize`, then raises for bad data.
        """
        model, outputs = self._model, outputs or {}
        _check_names("input", inputs, model.inputs)
        _check_names("output", outputs, model.outputs)
        if missing := [name for name in model.inputs if name not in inputs]:
            raise bad_buffer(f"the inputs lack {', '.join(map(repr, missing))}")
        self._raise_logged_failure()
        with on_stream(self._handle.get_stream(), [*(inputs[name] for name in model.inputs), *outputs.values()]):
            arrays = {name: as_input(inputs[name]) for name in model.inputs}
            targets = {name: adopt(array)[1] for name, array in outputs.items()}
            call = self._call_for({name: _feed(array) for name, array in arrays.items()}, arrays)
            for name, array in targets.items():
                if (given := tuple(array.shape)) != (shape := call.shapes[name]):
                    raise bad_buffer(f"output {name!r} has shape {shape}, but its array has shape {given}")
            results = self._run(call, arrays, targets)
            for name, array in targets.items():
                array[...] = results[name]
        return results | dict(outputs)

    def synchronize(self) -> Self:
        """Waits for the GPU, and raises if an earlier `execute` met bad data there, such as an index out of range."""
        if self._gpu is not None:
            import cupy

            cupy.cuda.Device(self._gpu).synchronize()
        self._raise_logged_failure()
        return self

    @property
    def _model(self) -> Model:
        model = self.freeze()._frozen
        assert model
        return model

    @property
    def _gpu(self) -> int | None:
        kind, _, number = self._handle.device.partition(":")
        return int(number) if kind == "cuda" else None

    def _run(self, call: Call, arrays: Mapping[str, Any], targets: Mapping[str, Any]) -> dict[str, Any]:
        """Returns each result in the library, and on the device, of its target or else of the inputs."""
        plan, (results, passed) = call.plan, call.run(arrays, self._handle.get_stream())
        if gpu_of(passed) is not None:
            self._logs[plan.messages].record(passed)
        elif passed is not None:
            raise_first_failure(plan.messages, to_host(passed))
        home = min(arrays.values(), key=lambda array: gpu_of(array) is None, default=None)
        for name, y in plan.outputs.items():
            results[name] = placed_like(targets.get(name, home), results[name])
            if isinstance(results[name], np.ndarray) and y.dtype.kind in "iub":
                results[name] = results[name].astype(y.dtype, copy=False)
        if self._logs and any(gpu_of(result) is None for result in results.values()):
            self._raise_logged_failure()  # A copy to the host has waited for the kernels.
        return results

    def _raise_logged_failure(self) -> None:
        for log in list(self._logs.values()):
            log.raise_if_failed()

    def _check_open(self) -> None:
        if self._frozen is not None:
            raise FrontendError("the network is frozen and can no longer change; make a new Network")

    def _check_not_loaded(self, action: str) -> None:
        if self._saved:
            raise FrontendError(f"a loaded network has only its kernels, so it cannot be {action}")

    def _copied(self, value: Any) -> Any:
        if not hasattr(value, "__dlpack__"):
            return value
        with on_stream(self._handle.get_stream(), [value]):
            return to_host(value).copy()

    def _stated_feeds(self) -> dict[str, Feed]:
        for name, declared in self._model.inputs.items():
            if name not in self._shapes:
                if not declared or declared.shape is None or not all(isinstance(n, int) for n in declared.shape):
                    raise not_set(f"the shape of input {name!r} is unknown; call set_input_shape")
                self.set_input_shape(name, [int(size or 0) for size in declared.shape])
        return {name: self._shapes[name] for name in self._model.inputs}

    def _latest_call(self) -> Call:
        return self._latest or self._call_for(self._stated_feeds(), {})

    def _call_for(self, feeds: Mapping[str, Feed], arrays: Mapping[str, Any]) -> Call:
        if ready := self._saved.at(feeds) if self._saved else self._exact.get(tuple(feeds.values())):
            self._latest = ready
            return ready
        steering = self._steering
        if missing := steering - arrays.keys():
            raise _only_execute_can_plan(missing)
        kinds = tuple(
            Feed(shape, held, to_host(arrays[name]).tobytes()) if name in steering else Feed((0,) * len(shape), held)
            for name, (shape, held, _) in feeds.items()
        )
        try:
            self._latest = call = self._planner_for(kinds).at(_point(feeds))
        except Unknown as needed:
            if large := [name for name in needed.inputs if prod(feeds[name].shape) > MAX_STEERING]:
                raise GraphNotSupportedError(f"a shape depends on the data of input {large[0]!r}") from None
            self._steering |= needed.inputs
            return self._call_for(feeds, arrays)
        return call

    @cached_property
    def _weights(self) -> Weights:
        return Weights(value for op in self._model.ops for value in op.attributes.values())

    def _new_planner(self, kinds: Sequence[Feed], may_vary: bool = True) -> Planner:
        """`kinds` has each input's type and rank; or its shape and contents, if those decide a shape."""
        source = Source(self._model, self._precision, self._weights, dict(zip(self._model.inputs, kinds, strict=True)))
        return Planner(source, self._handle.backend, self._captured, self._open_log, may_vary)

    def _open_log(self, plan: Plan) -> None:
        if plan.messages and plan.messages not in self._logs and self._gpu is not None:
            count = len(plan.messages)
            graph = self._saved.recorders[count] if self._saved else recorder(count, self._handle)
            self._logs.setdefault(plan.messages, FailureLog(plan.messages, graph, self._gpu))


def _check_names(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        verb = "takes" if kind == "input" else "gives"
        raise bad_buffer(f"the network has no {kind} {unknown[0]!r}; it {verb} {', '.join(map(repr, known))}")


def _only_execute_can_plan(inputs: Iterable[str]) -> FrontendError:
    return not_set(f"a shape depends on what input {min(inputs)!r} holds, so only execute can plan")


def _point(feeds: Mapping[str, Feed]) -> tuple[int, ...]:
    return tuple(size for feed in feeds.values() for size in feed.shape)


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FrontendError(f"a network's file is given by its path, not by {type(path).__name__}")
    return Path(path)


def _described(name: str, declared: Declared | None) -> str:
    if not declared or declared.shape is None:
        return f"{declared.dtype.name if declared else 'any type'} of any shape"
    sizes = (
        str(n) if isinstance(n, int) else printable(size_name(name, axis, n)) for axis, n in enumerate(declared.shape)
    )
    return f"{declared.dtype.name} ({', '.join(sizes)})"


def _feed(array: Any) -> Feed:
    buffer = adopt(array)[0].describe(array)
    return Feed(buffer.dims, buffer.dtype)
