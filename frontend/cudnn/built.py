"""A built plan, and its variants for what only a call's variant pack shows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import frontend as fe
from frontend.declaration.declaration import Declaration
from frontend.ir import Role, Value
from frontend.planner.compilation import Compilation
from frontend.runtime.execution import Runner


@dataclass
class BuiltPlan:
    """A built plan, with what `execute` needs to bind addresses to it."""

    compilation: Compilation
    index: int
    runner: Runner
    gpu: int | None
    values: dict[int, Value]  # its inputs and outputs, by uid
    ragged: list[int]  # the uids of the ragged ones
    unsafe: list[tuple[int, int]]  # uids of an input and an output of one layout, which this plan cannot run in place
    variants: dict[Hashable, "BuiltPlan"] = field(default_factory=dict)  # by the argument of `sharing` or `taking`

    @staticmethod
    def of(compilation: Compilation, index: int) -> "BuiltPlan":
        runner, signature = compilation.runner(index), compilation.signature
        values = {signature.tensors[value].uid or 0: value for value in runner.bound}
        inputs, outputs = ([(u, v) for u, v in values.items() if v.role is role] for role in (Role.INPUT, Role.OUTPUT))
        unsafe = [
            (a, b)
            for b, written in outputs
            for a, read in inputs
            if read.dtype is written.dtype
            and read.lies_like(written)
            and not read.is_by_value
            and not runner.executable.may_share(read, written)
        ]
        ragged = [uid for uid, value in values.items() if value.ragged_offset]
        return BuiltPlan(compilation, index, runner, runner.executable.gpu, values, ragged, unsafe)

    def retain_if_captured(self, stream: int) -> None:
        """If the stream is being captured, lets that CUDA graph keep the plan alive."""
        if self.gpu is not None and (is_capturing := self._capture_query(stream)) and is_capturing():
            from frontend.backends.gpu.driver.user_graphs import retain_in_capture

            retain_in_capture(self.gpu, stream, self)

    @cached_property
    def _capture_query(self) -> Callable[[int], Callable[[], bool] | None]:
        return lru_cache(self.runner.executable.capture_query)

    def sharing(self, pairs: tuple[tuple[int, int], ...]) -> "BuiltPlan":
        """The variant that writes these outputs over these inputs. In cuDNN, only a call's addresses show that."""
        if pairs not in self.variants:
            declared, by_uid = self._copy("run in place")
            for source, output in pairs:
                by_uid[output].set_in_place(by_uid[source])
            self.variants[pairs] = self._compiled(declared)
        return self.variants[pairs]

    def taking(self, uids: tuple[int, ...]) -> "BuiltPlan":
        """The variant in which these scalars are passed by value, instead of being compiled in."""
        if uids not in self.variants:
            declared, by_uid = self._copy("given other scalars")
            for scalar in map(by_uid.__getitem__, uids):
                del declared.constants[scalar]
                if scalar in declared.numbers:
                    declared.numbers.remove(scalar)
                    scalar.set_data_type(fe.DataType_t.FLOAT)
                scalar.set_is_pass_by_value(True)
            self.variants[uids] = self._compiled(declared)
        return self.variants[uids]

    def _copy(self, action: str) -> tuple[Declaration, dict[int | None, fe.Tensor_attributes]]:
        self.compilation.check_declared(action)
        declared, tensors = self.compilation.declaration.copy()
        return declared, {own.uid: own for own in tensors.values()}

    def _compiled(self, declared: Declaration) -> "BuiltPlan":
        compilation = Compilation.of(declared, self.compilation.backend, self.compilation.selection)
        compilation.choose(0)
        return BuiltPlan.of(compilation, 0)
