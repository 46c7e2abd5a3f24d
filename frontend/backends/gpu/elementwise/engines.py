"""The engine for groups of only pointwise nodes."""

from frontend.planner.engines import Engine, register

from .kernel import pointwise

register(
    Engine(
        "pointwise",
        lambda group: not (group.anchor or group.reductions or group.followers),
        lambda group, target: [pointwise(group, target)],
    )
)
