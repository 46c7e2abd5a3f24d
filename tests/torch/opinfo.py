"""Compares the back end with eager PyTorch on PyTorch's own OpInfo samples, results and gradients.

`python -m tests.torch.opinfo --help`. It needs its own process, as importing OpInfo freezes PyTorch's global flags.
Several samples are compiled as one graph, as most of the time goes to PyTorch's tracing and, on a GPU, to NVRTC.
"""

import argparse
import logging
import multiprocessing
import random
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from frontend.torch import backend, fallbacks, partition

NAMES = """
    add sub rsub mul div true_divide floor_divide remainder fmod pow neg abs sign sgn floor ceil round trunc reciprocal
    sqrt rsqrt exp expm1 log log1p sin cos tan erf tanh sigmoid maximum minimum clamp clamp_min clamp_max where
    masked_fill eq ne lt le gt ge isnan isinf isposinf isneginf logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not addcmul addcdiv lerp nan_to_num xlogy deg2rad rad2deg dot mv mm bmm
    matmul addmm baddbmm sum mean prod amax amin aminmax max min argmax argmin any all count_nonzero nansum logsumexp
    linalg.vector_norm var std var_mean cumsum histc sort topk softmax log_softmax cat stack roll flip rot90 tril triu
    repeat tile expand narrow select unbind split split_with_sizes view reshape permute transpose t squeeze unsqueeze
    clone constant_pad_nd slice_scatter select_scatter index_select gather index_put index_copy index_add index_fill
    scatter scatter_add take_along_dim __getitem__ zeros_like ones_like full_like new_zeros new_ones new_full fill bool
    int long float bfloat16 asin acos atan atan2 sinh cosh asinh acosh atanh exp2 log2 log10 masked_scatter linspace
    scatter_reduce searchsorted bucketize unfold unfold_copy diagonal diagonal_copy diagonal_scatter diag_embed trace
""".split()
FUNCTIONAL = """
    relu relu6 gelu silu hardtanh elu celu selu softplus mish glu threshold prelu logsigmoid leaky_relu hardsigmoid
    hardswish embedding nll_loss cross_entropy mse_loss l1_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits pixel_shuffle pixel_unshuffle channel_shuffle pad interpolate linear conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d max_pool2d avg_pool2d adaptive_avg_pool2d batch_norm layer_norm group_norm
    rms_norm normalize scaled_dot_product_attention adaptive_avg_pool1d adaptive_avg_pool3d unfold
""".split()
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
PARTS = {"nn.functional.max_pool2d": 16, "linalg.vector_norm": 2}  # processes share operators with many samples
BATCH = 16  # samples in one graph
# Against float64, our largest error may be so many times eager's, plus so many epsilons of the largest result.
EAGER_ERRORS, EPSILONS = 4, 2
MATCH, FALLBACK, DIFFER, LATE = "match", "match, in a graph with a fallback", "differ", "were not reached in time"
UNTRACED, RETRACED = "PyTorch cannot trace", "match only PyTorch's own run of the traced graph"


def top_values(*args, **kwargs):
    """PyTorch leaves open which of equal elements `topk` takes, and in what order if `sorted` is false."""
    return torch.topk(*args, **kwargs).values.detach().sort(args[2] if len(args) > 2 else -1).values


def stable_sort(x, dim=-1, descending=False, stable=None):
    """PyTorch leaves the order of equal elements open in any other."""
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def call_each(function, calls):
    return [function(first, *args, **kwargs) for first, args, kwargs in calls]


def outcomes(run, samples, widens=False):
    """For each sample: the results, and the gradients of a weighted sum of them. `widens` computes in float64."""

    def fresh(x):
        dtype = torch.float64 if widens and x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    def differentiable(tree):
        return [x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)]

    calls = [tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs)) for sample in samples]
    torch.set_default_dtype(torch.float64 if widens else torch.float32)
    results = run(calls)
    outputs = differentiable(results)
    weights = [torch.arange(y.numel()).float().cos().bfloat16().view(y.shape).to(y) for y in outputs]
    torch.autograd.backward(outputs, weights)
    gradients = [[torch.zeros_like(x) if x.grad is None else x.grad for x in differentiable(each)] for each in calls]
    leaves = [tree_leaves(each) for each in zip(results, gradients, strict=True)]
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), leaves)


def compare(got, eager, exact):
    """Integers, infinities and NaN must be eager's. Other numbers must be nearly as close to float64's as eager's."""
    if not (torch.is_tensor(eager) and eager.is_floating_point() and eager.numel()):
        return torch.testing.assert_close(got, eager, rtol=0, atol=0)
    assert got.dtype == eager.dtype, f"the type is {got.dtype}, not {eager.dtype}"
    exact = torch.where(eager.isfinite() & exact.isfinite(), exact.double(), eager.double())
    error, largest = (x.nan_to_num(0, 0, 0).abs().max().item() for x in (eager - exact, exact))
    bound = EAGER_ERRORS * error + EPSILONS * torch.finfo(eager.dtype).eps * largest
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=bound, equal_nan=True)


def compiled_outcomes(function, samples, compiler):
    """Without `fullgraph`, samples could run eagerly and count as matches."""
    torch.compiler.reset()
    return outcomes(torch.compile(lambda calls: call_each(function, calls), backend=compiler, fullgraph=True), samples)


def is_traceable(function, samples):
    try:
        compiled_outcomes(function, samples, "aot_eager")
    except Exception:
        return False
    return True


def difference(*sides):
    """Takes ours, PyTorch's and the exact ones of a sample. Gives nothing if ours are close enough."""
    try:
        for tensors in zip(*sides, strict=True):
            compare(*tensors)
    except (AssertionError, ValueError) as error:
        return str(error)


def verdicts(function, samples):
    """For each sample: a verdict, and what differs. A batch that raises is halved until the cause stands alone."""
    eagerly = partial(call_each, function)
    partition._fallbacks.clear()
    try:
        expected, exact = outcomes(eagerly, samples), outcomes(eagerly, samples, widens=True)
        actual = compiled_outcomes(function, samples, backend)
    except Exception as error:
        if half := len(samples) // 2:
            return verdicts(function, samples[:half]) + verdicts(function, samples[half:])
        return [(DIFFER, repr(error)) if is_traceable(function, samples) else (UNTRACED, "")]
    found = []
    for sample, ours, eager, wide in zip(samples, actual, expected, exact, strict=True):
        if not (problem := difference(ours, eager, wide)):
            found.append((FALLBACK if fallbacks() else MATCH, ""))
        elif difference(ours, compiled_outcomes(function, [sample], "aot_eager")[0], wide):
            found.append((DIFFER, problem))
        else:  # Dynamo rewrites a few operators, such as addcdiv, before any back end sees them.
            found.append((RETRACED, ""))
    return found


def batches_of(op, dtype, options):
    """Samples with an empty tensor, which PyTorch runs, are batched apart. Dropout draws other masks than eager."""
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(options.device)
    torch.manual_seed(options.seed)
    samples = [x for x in op.sample_inputs(options.device, dtype, has_gradient) if not x.kwargs.get("dropout_p")]
    if options.samples < len(samples):
        samples = random.Random(options.seed).sample(samples, options.samples)
    groups = [], []
    for x in samples:
        groups[any(torch.is_tensor(t) and not t.numel() for t in tree_leaves((x.input, x.args, x.kwargs)))].append(x)
    return [group[start : start + BATCH] for group in groups for start in range(0, len(group), BATCH)]


def check(options, deadline, task):
    """Runs an operator's samples of one type, or every `parts`-th batch of them."""
    number, dtype, part, parts = task
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch._C._set_cudnn_allow_tf32(False)  # OpInfo has frozen the public flag
    op, counts, reasons, problems = op_db[number], Counter(), Counter(), []
    function = {"topk": top_values, "sort": stable_sort}.get(op.name, op.op)
    for samples in batches_of(op, dtype, options)[part::parts]:
        if time.time() > deadline:
            counts[LATE] += len(samples)
            continue
        for sample, (verdict, problem) in zip(samples, verdicts(function, samples), strict=True):
            counts[verdict] += 1
            problems += [" ".join(f"{sample.summary()[:300]} | {problem}".split())[:520]] if problem else []
        reasons.update(f"{operator}: {why}" for operator, why in fallbacks().items() if "is empty" not in why)
    if problems:
        print(f"{op.full_name}, {dtype}: {len(problems)} differ, such as {problems[0]}", flush=True)
    return counts, reasons


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES + [f"nn.functional.{name}" for name in FUNCTIONAL])
    parser.add_argument("--samples", type=int, default=10**6, help="the most to draw for an operator and a type")
    parser.add_argument("--share", type=float, default=1, help="of the pairs of an operator and a type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=10**6, help="no batch starts after so many")
    parser.add_argument("--reasons", action="store_true", help="list why operators fell back")
    options = parser.parse_args()
    draw, started = random.Random(options.seed), time.time()
    pairs = [
        (number, dtype)
        for number, op in enumerate(op_db)
        for dtype in DTYPES
        if op.name in options.names and dtype in op.supported_dtypes(options.device) and draw.random() < options.share
    ]
    shares = [(pair, min(options.jobs, PARTS.get(op_db[pair[0]].name, 1))) for pair in pairs]
    tasks = [(*pair, part, parts) for pair, parts in shares for part in range(parts)]
    draw.shuffle(tasks)
    counts, reasons, run = Counter(), Counter(), partial(check, options, started + options.seconds)
    # Neither CUDA nor autograd's threads survive a fork.
    with multiprocessing.get_context("spawn").Pool(options.jobs) if options.jobs > 1 else nullcontext() as pool:
        for counted, why in (pool.imap_unordered if pool else map)(run, tasks):
            counts, reasons = counts + counted, reasons + why
    for reason, count in sorted(reasons.items()) if options.reasons else ():
        print(f"In {count} graph(s), {reason}")
    print(f"{counts.total()} samples in {time.time() - started:.0f} s:", dict(counts))
    return bool(counts[DIFFER]) or not counts[MATCH]


if __name__ == "__main__":
    raise SystemExit(main())
