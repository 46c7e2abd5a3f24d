"""Finds a pygraph's tensors and nodes."""

from collections import defaultdict
from typing import Any

from frontend.errors import FrontendError, error_code_t, unknown

from .arguments import integer
from .declaring import Declaring, Node
from .errors import with_translated_errors
from .tensors import tensor


@with_translated_errors
class Inspecting(Declaring):
    @property
    def nodes(self) -> list[Node]:
        return list(self._records)

    @property
    def tensors(self) -> dict[str, tensor]:
        """The tensors by name, but for those that share one."""
        return {name: own[0] for name, own in self._by_name().items() if len(own) == 1 and own[0].name == name}

    def find_tensor(self, name_or_uid: str | int) -> tensor | None:
        if not isinstance(name_or_uid, str):
            return self._by_uid.get(integer(name_or_uid))
        if len(found := self._by_name()[name_or_uid]) > 1:
            message = f"the name {name_or_uid!r} is ambiguous, as {len(found)} tensors have it; use a uid"
            raise FrontendError(message, error_code_t.INVALID_TENSOR_NAME)
        return next(iter(found), None)

    def query_tensor_attributes_of_uid(self, uid: int) -> tensor:
        if found := self.find_tensor(integer(uid)):
            return found
        raise FrontendError(f"the graph has no tensor with the uid {uid}")

    def get_node(self, name: str) -> Node | None:
        return next((node for node in self._records if node.name == name), None)

    def get_inputs(self) -> list[tensor]:
        return self._stored(is_written=False)

    def get_outputs(self) -> list[tensor]:
        return self._stored(is_written=True)

    def inspect(self) -> dict[str, Any]:
        def names(ports: dict[str, tensor]) -> dict[str, str]:
            return {port: own.name for port, own in ports.items()}

        return {
            "context": {name: str(getattr(self.context, name)) for name in ("io_data_type", "compute_data_type")},
            "nodes": [
                dict(
                    name=n.name,
                    type=n.node_type.name,
                    inputs=names(n.inputs),
                    outputs=names(n.outputs),
                    params=n.params,
                )
                for n in self._records
            ],
            "tensors": {
                name: dict(dim=t.dim, stride=t.stride, dtype=str(t.data_type), is_virtual=t.is_virtual, uid=t.uid)
                for name, t in self.tensors.items()
            },
        }

    def _stored(self, is_written: bool) -> list[tensor]:
        is_produced = self._graph.declaration.is_produced
        return [t for own, t in self._tensors.items() if not own.is_virtual and is_produced(own) == is_written]

    def _by_name(self) -> defaultdict[str, list[tensor]]:
        """A node's results are also found by their ports, as 1.35 names some otherwise than 1.23."""
        found = defaultdict[str, list[tensor]](list)
        for own in self._tensors.values():
            found[own.name].append(own)
        ports = {f"{node.name}::{port}": [own] for node in self._records for port, own in node.outputs.items()}
        return defaultdict(list, ports | found)

    def _uid_of(self, key: Any) -> int | None:
        """The uid for a key of a variant pack."""
        if not isinstance(key, str):
            return key.get_uid() if isinstance(key, tensor) else None if key is None else integer(key)
        if found := self.find_tensor(key):
            return found.get_uid()
        raise FrontendError(
            f"the pack has the {unknown('tensor', key, self.tensors)}", error_code_t.INVALID_TENSOR_NAME
        )
