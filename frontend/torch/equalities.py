"""Uses the equalities among PyTorch's guards, as two named sizes are equal only if they are the same expression.

PyTorch substitutes the simplest ones itself. Others stay guards, such as that flattened logits and labels have as many
rows. Each of those is resolved by a further guard, by substitution or by pinning, or else its operators fall back.
"""

from collections.abc import Collection, Mapping, Set
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv

Expression = Any  # an int, or one of SymPy's


def guard_simple_causes(graph: fx.Graph) -> None:
    """Where an equality holds in this call because two sizes are equal, or one is a multiple, has PyTorch guard that.

    PyTorch then writes both sides alike. A call that meets the equality in another way is traced again.
    """
    values = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    sizes = [size for x in values if torch.is_tensor(x) for size in x.shape] + values
    numbers = {n.node.expr: n for n in sizes if isinstance(n, torch.SymInt) and isinstance(n.node.hint, int)}
    if not numbers:
        return
    shape_env, hints = next(iter(numbers.values())).node.shape_env, {s: n.node.hint for s, n in numbers.items()}
    for difference in _differences(shape_env, numbers):
        difference = shape_env.replace(difference)  # an earlier guard of ours may have resolved it
        for a, b in _equal_symbols(difference, hints).items():
            bool(numbers[a] == numbers[b])
        for symbol, divisor in _divisors(difference, hints).items():
            bool(numbers[symbol] % divisor == 0)


def solved_symbols(shape_env: Any, symbols: Collection[Expression]) -> dict[Expression, Expression]:
    """Those that equal an expression of the others, such as a mask's length and an image's number of patches."""
    solved: dict[Expression, Expression] = {}
    for difference in _differences(shape_env, symbols):
        difference = sympy.expand(difference.xreplace(solved))
        for symbol in filter(difference.has, symbols):
            value = symbol - difference * (sign := difference.coeff(symbol))
            # In a + b = c, solving for a would give sizes whose bounds allow them to be negative.
            if sign in (1, -1) and not value.has(symbol) and _grows(value):
                solved = {each: known.xreplace({symbol: value}) for each, known in solved.items()} | {symbol: value}
                break
    return solved


def confined_symbols(shape_env: Any, symbols: Collection[Expression], sizes: Set[Expression]) -> set[Expression]:
    """Those in a tensor's size that equals a constant, such as a fixed number of patches. Few values are left them."""
    fixed = {_varying(each * sign) for each in _differences(shape_env, symbols) for sign in (1, -1)}
    confined = (size for size in sizes if not isinstance(size, int) and _grows(size) and _varying(size) in fixed)
    return set().union(*(size.free_symbols for size in confined))


def _differences(shape_env: Any, symbols: Collection[Expression]) -> list[Expression]:
    """The expressions of these symbols that guards say are 0, other than remainders and the like."""
    guards = (guard.expr for guard in shape_env.guards) if shape_env else ()
    equal = (each for each in guards if isinstance(each, sympy.Eq) and each.lhs.is_integer and each.rhs.is_integer)
    found = (sympy.expand(shape_env.replace(each.lhs - each.rhs)) for each in equal)
    return [
        each
        for each in dict.fromkeys(found)
        if each.free_symbols
        and all(symbol in symbols for symbol in each.free_symbols)
        and all(isinstance(function, FloorDiv) for function in each.atoms(sympy.Function))
    ]


def _equal_symbols(difference: Expression, hints: Mapping[Expression, int]) -> dict[Expression, Expression]:
    """Pairs of symbols, one from each side, whose equality explains it. Where values tie, the axes' order decides."""
    terms = sympy.Add.make_args(difference)
    left, right = (sympy.Add(*(t for t in terms if t.could_extract_minus_sign() == side)) for side in (False, True))
    pairs: dict[Expression, Expression] = {}
    for a in (each for each in hints if each in left.free_symbols - right.free_symbols):
        free = right.free_symbols - left.free_symbols - set(pairs.values())
        if partners := [b for b in hints if b in free and hints[b] == hints[a]]:
            pairs[a] = partners[0]
    return pairs if _vanishes(difference, pairs) else {}


def _divisors(difference: Expression, hints: Mapping[Expression, int]) -> dict[Expression, int]:
    """The least divisors of the symbols that explain it, as where an image is halved and doubled again."""
    divided = [quotient.free_symbols for quotient in difference.atoms(FloorDiv)]
    # A product can be a multiple in many ways, and PyTorch would trace again for each.
    if any(len(symbols) > 1 for symbols in divided):
        return {}
    divisors = {symbol: hint for symbol, hint in hints.items() if {symbol} in divided and hint > 0}

    def explains(trial: Mapping[Expression, int]) -> bool:
        return _vanishes(difference, {symbol: symbol * divisor for symbol, divisor in trial.items()})

    if not explains(divisors):
        return {}
    for symbol in divisors:
        divisors[symbol] = next(n for n in sympy.divisors(hints[symbol]) if explains(divisors | {symbol: n}))
    return {symbol: divisor for symbol, divisor in divisors.items() if divisor > 1}


def _vanishes(difference: Expression, substitutes: Mapping[Expression, Expression]) -> bool:
    return bool(sympy.expand(difference.xreplace(substitutes)) == 0)


def _varying(expression: Expression) -> Expression:
    """Without its constant term and its constant factor."""
    return sympy.expand(expression).as_coeff_Add()[1].as_content_primitive()[1]


def _grows(expression: Expression) -> bool:
    """Whether it depends on sizes, and neither subtracts one nor divides by one."""
    if not expression.free_symbols:
        return False
    if isinstance(expression, FloorDiv):
        return _grows(expression.base) and bool(expression.divisor.is_Integer and expression.divisor > 0)
    is_sum = expression.is_Add
    return all(_grows(each) or (each.is_Integer and (is_sum or each > 0)) for each in expression.args)
