"""The methods with which a user declares a graph, a family in each file."""

from .indexing import Indexing
from .norms import Norms
from .pointwise import PointwiseMethods


class Builder(PointwiseMethods, Indexing, Norms):
    pass
