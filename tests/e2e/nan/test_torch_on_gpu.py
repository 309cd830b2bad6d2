"""An accelerator changes where ops run and when their results are known. It must not change the origin."""

import textwrap

import pytest
from support.simulated_gpu import (
    AS_IF_ON_DEVICE,
    BACKWARD_THREAD,
    CUDA,
    CUDA_GRAPH,
    DATA_PARALLEL,
    EFFICIENT_ATTENTION,
    REAL_DATA_PARALLEL,
    cpu_and_gpu,
)
from torch_pieces import LENGTH, LOOP, ROOT_MODULE, START


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


@cpu_and_gpu(AS_IF_ON_DEVICE)
def test_a_forward_fault_that_only_the_gradients_show_is_called_forward(check, setting):
    source = """
    def compute(step):
        output = model(x[step])
        root = (output + (9 if step != 4 else -9)).sqrt()  # origin
        return torch.where(root.isnan(), output, root).mean()
    """
    check("torch", setting, START, source, LOOP, step=4, phase="forward", op="sqrt")


@cpu_and_gpu(AS_IF_ON_DEVICE + "memory.is_on_device = lambda tensor: tensor.dtype != torch.float64")
def test_a_nan_that_passes_through_the_host_keeps_its_origin(check, setting):
    compute = "compute = lambda step: model(x[step]).double().cpu().mul(2).mean()"
    check("torch", setting, START, ROOT_MODULE, compute, LOOP, step=5, phase="forward", op="sqrt")


@cpu_and_gpu(AS_IF_ON_DEVICE)
def test_a_sparse_gradient_is_followed_back(check, setting):
    source = """
    model = nn.Embedding(20, 4, sparse=True)
    make_optimizer = lambda: torch.optim.SparseAdam(model.parameters())
    def compute(step):
        return (model(torch.tensor([1, step])) * (step != 4)).square().sum().sqrt()  # origin
    """
    check("torch", setting, START, source, LOOP, step=4, phase="backward")


@cpu_and_gpu(AS_IF_ON_DEVICE)
def test_a_frozen_weight_that_was_moved_to_the_device_with_a_nan_is_named(check, setting):
    source = """
    table = np.ones((20, 4)); table[6, 1] = np.nan
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.from_numpy(table)), nn.Linear(4, 1)).to(x)
    compute = lambda step: model(torch.tensor([0, step])).mean()
    """
    check("torch", setting, START, source, LOOP, step=6, phase="input", cause="the weight 0.weight already held 1 NaN")


@cpu_and_gpu(BACKWARD_THREAD)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("guilty", ["inner", "outer"])
def test_a_checkpoint_does_not_mix_up_the_lines_of_two_threads(check, setting, reentrant, guilty):
    source = f"""
    from torch.utils.checkpoint import checkpoint
    def inner(z, is_bad):
        for _ in range(20):
            z = (z.abs() * (not is_bad)).sqrt()  {"# origin" * (guilty == "inner")}
        return z
    def outer(z, is_bad):
        for _ in range(20):
            z = (z.abs() * (not is_bad)).sqrt()  {"# origin" * (guilty == "outer")}
        return z
    def compute(step):
        z = outer(model(x[step]), step == 0 and {guilty == "outer"})
        return checkpoint(inner, z + 1, step == 0 and {guilty == "inner"}, use_reentrant={reentrant}).mean()
    """
    check("torch", setting, START, source, LOOP, step=0, phase="backward", op="sqrt")


ATTENTION = """
model = nn.Linear(4, 8)
def attend(z):
    z = z[None, None]
    return torch.ops.aten._scaled_dot_product_efficient_attention(z, z, z, None, True)[0]
"""


@cpu_and_gpu(EFFICIENT_ATTENTION)
def test_the_padding_of_efficient_attention_is_not_blamed_for_another_ops_fault(check, setting):
    source = """
    def compute(step):
        z = attend(model(x[step]))
        return (z - z.detach() + (step != 4)).sqrt().mean()  # origin
    """
    check("torch", setting, START, ATTENTION, source, LOOP, step=4, phase="backward", op="sqrt")


@cpu_and_gpu(EFFICIENT_ATTENTION)
def test_a_healthy_step_with_efficient_attention_copies_nothing(check_quietly, setting):
    source = """
    from tb_debugger_plugin.adapters.pytorch.origins.provenance import Provenance
    Provenance._copy = lambda *_: print("copied")
    compute = lambda step: attend(model(x[step])).mean()
    """
    assert "copied" not in check_quietly("torch", setting, START, ATTENTION, source, LOOP)["printed"]


@cpu_and_gpu(DATA_PARALLEL, REAL_DATA_PARALLEL)
def test_a_fault_in_a_replica_names_its_line_and_its_module(check, setting):
    source = """
    class Length(nn.Module):
        def forward(self, z):
            return z.square().sum(-1, keepdim=True).sqrt()  # origin
    model = DataParallel(nn.Sequential(nn.Linear(4, 3, bias=False), Length())); x[4, 6] = 0
    """
    assert check("torch", setting, START, source, LOOP, step=4, phase="backward", op="sqrt")["origin"]["layer"] == "1"


@cpu_and_gpu(
    AS_IF_ON_DEVICE
    + CUDA_GRAPH
    + textwrap.dedent("""
    graph_base.replay = lambda graph: graph.work()
    def graphed(layer, example):
        graph, given, got = Graph(), example.clone(), example.clone()
        graph.work = lambda: got.numpy().__setitem__(..., np.sqrt(given.numpy() + 50))
        class Graphed(torch.autograd.Function):
            forward = staticmethod(lambda ctx, z: (given.copy_(z), graph.replay(), got.clone())[2])
            backward = staticmethod(lambda ctx, gradient: (graph.replay(), gradient)[1])
        layer.forward = Graphed.apply
        return layer
    """),
    "graphed = lambda layer, example: torch.cuda.make_graphed_callables(layer, (example.clone().requires_grad_(),))",
)
def test_what_a_cuda_graph_computes_is_not_said_to_come_from_outside(check, setting):
    source = """
    class Root(nn.Module):
        def forward(self, z):
            return (z + 50).sqrt()
    model, root = nn.Linear(4, 4), graphed(Root(), x[0])
    compute = lambda step: root(model(x[step]) - 100 * (step == 4)).mean()
    """
    caveat = "were not watched"
    check("torch", setting, START, source, LOOP, step=4, phase="forward", op="a CUDA graph", caveat=caveat)


@pytest.mark.gpu
class TestOnlyOnCuda:
    @pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
    def test_no_attention_kernel_is_blamed_for_another_ops_fault(self, check, backend):
        source = f"""
        model = nn.Linear(4, 64)
        def compute(step):
            z = model(x[step]).bfloat16()[None, None]
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.{backend}):
                z = F.scaled_dot_product_attention(z, z, z, is_causal=True)
            return (z - z.detach() + (step != 4)).sqrt().mean()  # origin
        """
        check("torch", CUDA, START, source, LOOP, step=4, phase="backward", op="sqrt")

    def test_the_scratch_space_of_cudnns_rnn_is_not_blamed(self, check):
        source = """
        model = nn.LSTM(4, 8, 2)
        def compute(step):
            [torch.full((size,), torch.nan) for size in (1 << 10, 1 << 14, 1 << 17)]
            z = model(x[step])[0]
            return (z - z.detach() + (step != 4)).sqrt().mean()  # origin
        """
        check("torch", CUDA, START, source, LOOP, step=4, phase="backward", op="sqrt")

    def test_a_triton_kernel_is_blamed_at_the_line_that_allocates_its_output(self, check):
        source = """
        import triton, triton.language as tl
        @triton.jit
        def kernel(source, target):
            tl.store(target + tl.arange(0, 8), tl.sqrt(tl.load(source + tl.arange(0, 8))))
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, z):
                out = torch.empty_like(z)  # origin
                kernel[(1,)](z, out)
                return out
            backward = staticmethod(lambda ctx, gradient: gradient)
        compute = lambda step: Root.apply(model(x[step]) + (9 if step != 4 else -9)).mean()
        """
        check("torch", CUDA, START, source, LOOP, step=4, phase="forward", cause="bypasses PyTorch's dispatcher")

    def test_a_replay_draws_the_same_dropout_under_autocast(self, check):
        source = """
        def compute(step):
            with torch.autocast("cuda", torch.bfloat16):
                return length(F.dropout(model(x[step]), 0.1) + (step != 2)).mean()
        """
        check("torch", CUDA, START, LENGTH, source, LOOP, step=2, phase="backward", op="sqrt")
