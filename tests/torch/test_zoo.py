"""Small versions of the benchmark's whole models: what falls back, in how many graphs, and the results."""

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd

from benchmarks.zoo import jobs
from frontend.torch import fallbacks
from frontend.torch.dropout import DECOMPOSITIONS
from frontend.torch.training import split_step
from tests.torch.conftest import close_to

# The library that defines each job's model, the number of graphs, and the operators that PyTorch runs.
JOBS = {
    "llama_prefill": ("transformers", 1, set()),
    "llama_decode": ("transformers", 1, set()),
    "llama_training": ("transformers", 2, set()),
    "gpt2_training": ("transformers", 4, set()),  # Dynamo breaks each pass where the model logs a warning
    "mixtral_prefill": ("transformers", 1, set()),
    "bert_padded": ("transformers", 1, set()),
    "stable_diffusion_unet": ("diffusers", 1, set()),
    "swin_tiny": ("timm", 1, set()),
    "efficientnet_training": ("timm", 2, set()),
    "resnet50_defaults": ("torchvision", 1, set()),
}
# Eager dropout draws other masks. With this back end, PyTorch's kernels run the model on ours.
WITH_OUR_MASKS = aot_autograd(fw_compiler=nop, decompositions=DECOMPOSITIONS, partition_fn=split_step)


def steps(name, device, backend):
    """The results of two steps, then the gradients and the buffers."""
    torch.manual_seed(0)
    with torch.device(device):
        job = getattr(jobs, name)(small=True)
    model, results = torch.compile(job.model, backend=backend) if backend else job.model, []
    for _ in range(2):
        with torch.set_grad_enabled(job.training), torch.autocast(device, torch.bfloat16, job.autocast):
            results.append(job.call(model))
        if job.training:
            results[-1].backward()
    state = [x.grad for x in job.model.parameters()], [x.double() for x in job.model.buffers()]
    return results + [torch.cat([x.flatten() for x in each]) for each in state if job.training and each]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Dynamo detected a call")
@pytest.mark.parametrize("name", JOBS)
def test_a_pass_is_one_graph_and_matches_eager(device, graphs, name):
    library, most_graphs, left = JOBS[name]
    pytest.importorskip(library)
    actual = steps(name, device, "frontend")
    for got, expected in zip(
        actual, steps(name, device, WITH_OUR_MASKS if name == "gpt2_training" else None), strict=True
    ):
        close_to(got, expected, 1e-4 if name == "resnet50_defaults" else 5e-2)
    assert {operator.split(".")[1] for operator in fallbacks()} == left
    assert 0 < len(graphs) <= most_graphs
