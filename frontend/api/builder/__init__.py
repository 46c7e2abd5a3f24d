"""The methods with which a user declares a graph, a family in each file."""

from .attention import AttentionMethods
from .experts import Experts
from .gradients import Differentiation
from .indexing import Indexing
from .language import Language
from .norms import Norms
from .ordering import Ordering
from .pointwise import PointwiseMethods
from .quantization import Quantization


class Builder(
    PointwiseMethods, Indexing, Ordering, Norms, Language, Experts, Quantization, AttentionMethods, Differentiation
):
    """All the methods that declare a graph. `Graph` adds the stages, inspection and running."""
