"""These are unusual but legal PyTorch programs. Each follows `START`, and prints its numbers to the last bit."""

START = """
import copy, io, threading, warnings
import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
x, y = torch.randn(3, 8, 4), torch.randn(3, 8, 1)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
device = x.device.type
def show(*tensors):
    print([each.detach().double().flatten().tolist() for each in tensors])
def train(compute=lambda step: F.mse_loss(model(x[step]), y[step]), optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss = compute(step)
        loss.backward()
        optimizer.step()
        show(loss)
"""

DIFFERENTIATION = {
    "jacfwd-and-hessian": """
        train()
        show(torch.func.jacfwd(model)(x[0, 0]), torch.func.hessian(lambda z: model(z).sum())(x[0, 0]))
        train()
    """,
    "dual-tensors": """
        from torch.autograd import forward_ad
        def compute(step):
            with forward_ad.dual_level():
                output = model(forward_ad.make_dual(x[step], x[0]) * 0.5) * 2
                return forward_ad.unpack_dual(output).tangent.square().mean()
        train(compute)
    """,
    "vectorized-jacobian": """
        from torch.autograd.functional import hessian, jacobian
        train()
        show(jacobian(model, x[0], vectorize=True), jacobian(model, x[0], vectorize=True, strategy="forward-mode"))
        show(hessian(lambda z: model(z).square().sum(), x[0, 0], vectorize=True))
        train(lambda step: jacobian(model, x[step], create_graph=True, vectorize=True).square().mean())
    """,
    "batched-gradients": """
        train()
        show(*torch.autograd.grad(model(x[0]), list(model.parameters()), y, is_grads_batched=True))
    """,
    "per-example-gradients": """
        from torch.func import functional_call, grad, vmap
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            weights = {name: each.detach() for name, each in model.named_parameters()}
            each = vmap(grad(lambda w, row: functional_call(model, w, row).sum()), (None, 0))(weights, x[step])
            for name, weight in model.named_parameters():
                weight.grad = each[name].clamp(-1, 1).mean(0)
            optimizer.step()
        show(*model.parameters())
    """,
    "vmapped-ensemble": """
        weights, _ = torch.func.stack_module_state([model, copy.deepcopy(model)])
        call = torch.vmap(lambda w, z: torch.func.functional_call(model, w, z), (0, None))
        train(lambda step: call(weights, x[step]).square().mean(), torch.optim.Adam(weights.values()))
    """,
    "meta-learning": """
        def compute(step):
            weights = dict(model.named_parameters())
            loss = lambda w: torch.func.functional_call(model, w, x[step]).square().mean()
            gradients = torch.autograd.grad(loss(weights), list(weights.values()), create_graph=True)
            return loss({name: w - 0.1 * g for (name, w), g in zip(weights.items(), gradients)})
        train(compute)
    """,
    "gradcheck": """
        train()
        model.double()
        z = x[0, :1].double().requires_grad_()
        print(torch.autograd.gradcheck(model, z, check_forward_ad=True, check_batched_grad=True))
    """,
    "anomaly-mode": """
        with torch.autograd.detect_anomaly():
            train()
    """,
    "saved-tensor-hooks": """
        packed = []
        pack = lambda tensor: packed.append(1) or tensor.detach().bfloat16()
        with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
            train()
        with torch.autograd.graph.save_on_cpu():
            train()
        print(len(packed))
    """,
    "both-checkpoints": """
        from torch.utils.checkpoint import checkpoint
        model.insert(2, nn.Dropout(0.5))
        for reentrant in (True, False):
            train(lambda step: checkpoint(model[1:], model[0](x[step]), use_reentrant=reentrant).mean())
    """,
    "selective-checkpoint": """
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
        kept = [torch.ops.aten.addmm.default, torch.ops.aten.mean.default]
        contexts = lambda: create_selective_checkpoint_contexts(kept)
        part = lambda z: model(z * 2).mean() * 3
        train(lambda step: checkpoint(part, x[step], use_reentrant=False, context_fn=contexts))
    """,
    "per-sample-weights": """
        from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
        train()
        call_for_per_sample_grads(model)(x[0]).sum().backward()
        show(model[0].weight.grad_sample)
    """,
    "custom-function": """
        class Round(torch.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda z: (z.round(), z.argmax()))
            setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_non_differentiable(output[1]))
            backward = staticmethod(lambda ctx, gradient, _: gradient)
        train(lambda step: Round.apply(model(x[step]) * 9)[0].square().mean())
        show(torch.vmap(Round.apply)(x[0])[0])
    """,
    "custom-op": """
        @torch.library.custom_op("unusual::cube", mutates_args=())
        def cube(z: torch.Tensor) -> torch.Tensor:
            return z**3
        keep = lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
        cube.register_autograd(lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g, setup_context=keep)
        train(lambda step: cube(model(cube(x[step]))).mean())
    """,
    "hooks": """
        calls = []
        model[0].register_full_backward_hook(lambda module, given, got: calls.append(len(got)))
        model[1].register_forward_hook(lambda module, args, output: output * 2)
        nn.modules.module.register_module_forward_pre_hook(lambda module, args: calls.append(type(module).__name__))
        model[2].weight.register_hook(lambda gradient: gradient.sign())
        train()
        print(calls)
    """,
    "backward-by-keyword": """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            output = model(x[step])
            torch.autograd.backward(tensors=[output, output.sum()], grad_tensors=[y[0], None], retain_graph=True)
            edge = torch.autograd.graph.get_gradient_edge(output.sum())
            show(*torch.autograd.grad(outputs=edge, inputs=model.parameters(), grad_outputs=torch.ones(())))
            nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=1)
            optimizer.step()
    """,
}

TRACING = {
    "profiler": """
        train()
        with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as profile:
            train()
        print(sum(each.count for each in profile.key_averages() if each.key == "aten::tanh"))
    """,
    "jit-trace": """
        class Half(nn.Module):
            def forward(self, z):
                return z * 0.5 + 1
        train()
        show(torch.jit.trace(Half(), x[0])(x[1]), torch.jit.trace(lambda z: 2 / z, x[0])(x[1]))
        model = torch.jit.trace(nn.Sequential(model, Half()), x[0])
        train()
    """,
    "jit-script": """
        function = torch.jit.CompilationUnit("def f(z):\\n    return z.tanh() * 2 + 0.5\\n").f
        model = torch.jit.script(model)
        train(lambda step: function(model(function(x[step]))).mean())
        show(torch.jit.freeze(model.eval())(x[0]))
    """,
    "scripted-penalty": """
        @torch.jit.script
        def penalty(output, z):
            gradient = torch.autograd.grad([output.sum()], [z], create_graph=True)[0]
            assert gradient is not None
            return gradient.square().mean()
        train(lambda step: penalty(model(z := x[step].clone().requires_grad_()), z))
    """,
    "export-and-fx": """
        from torch.fx.experimental.proxy_tensor import make_fx
        train()
        for strict in (False, True):
            show(torch.export.export(model, (x[0],), strict=strict).module()(x[0]))
        print(torch.fx.symbolic_trace(model).code, make_fx(model)(x[0]).code)
        model = torch.fx.symbolic_trace(model)
        train()
    """,
    "traced-training-step": """
        from torch.fx.experimental.proxy_tensor import make_fx
        train()
        print(make_fx(lambda z: torch.autograd.grad(model(z).sum(), list(model.parameters())))(x[0]).code)
    """,
    "functionalize": """
        train()
        show(torch.func.functionalize(lambda z: model(z.clone().mul_(2)).add_(1))(x[0]))
    """,
    "fake-and-meta": """
        from torch._subclasses.fake_tensor import FakeTensorMode
        train()
        for context in (FakeTensorMode(), torch.device("meta")):
            with context:
                other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
                optimizer = torch.optim.SGD(other.parameters())
                other(torch.ones(2, 4)).sum().backward()
                optimizer.step()
                print(other[0].weight.grad.shape)
        other.to_empty(device=device)
        train()
    """,
    "compiled": """
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
        train()
    """,
    "made-inside-compiled-code": """
        layers = nn.ModuleList(model)
        @torch.compile(backend="eager", fullgraph=True)
        def loss_of(z, target):
            for layer in layers[:2]:
                z = layer(z)
            return nn.MSELoss()(model[2:](z), target)
        train(lambda step: loss_of(x[step], y[step]))
    """,
    "cond": """
        train(lambda step: torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (model(x[step]),)).mean())
    """,
    "cond-beside-compiled-code": """
        double = torch.compile(lambda z: z * 2, backend="eager")
        train(lambda step: torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (double(model(x[step])),)).mean())
    """,
    "flop-counter": """
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            train()
        print(counter.get_total_flops())
    """,
    "own-modes": """
        from torch.utils._python_dispatch import TorchDispatchMode
        seen = []
        class Functions(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.extend(["linear"] * (function is F.linear))
                return function(*args, **(kwargs or {}))
        class Ops(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.extend(["tanh"] * ("tanh" in str(op)))
                return op(*args, **(kwargs or {}))
        with Functions(), Ops(), torch.device(device):
            train()
        print(seen)
    """,
}

TENSORS = {
    "subclass": """
        class Tagged(torch.Tensor):
            pass
        x = x.as_subclass(Tagged)
        train()
        print(type(model(x[0])).__name__)
    """,
    "strict-subclass": """
        class Strict(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is not F.linear:
                    raise NotImplementedError(function)
                with torch._C.DisableTorchFunctionSubclass():
                    return function(args[0].as_subclass(torch.Tensor), *args[1:])
        batches = [each.as_subclass(Strict) for each in x]
        train(lambda step: model(batches[step]).mean() + F.linear(batches[step], x[0]).mean())
    """,
    "inference-mode": """
        train()
        with torch.inference_mode():
            output = model(x[0] * 2)
            output += 1
            show(output, nn.BatchNorm1d(1).eval()(output))
        train()
    """,
    "sparse": """
        model.insert(0, nn.Embedding(9, 4, sparse=True))
        edges, same = torch.eye(8).to_sparse(), nn.Identity()
        tokens, optimizer = torch.arange(8), torch.optim.SGD(model.parameters(), 0.1)
        train(lambda step: (same(edges * 2) @ model(tokens) + same(edges.to_sparse_csr()) @ y[step]).mean(), optimizer)
    """,
    "complex": """
        model = nn.Linear(4, 2, dtype=torch.complex64)
        train(lambda step: model(torch.fft.fft(x[step]).conj()).abs().mean())
    """,
    "quantized": """
        train()
        small = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model).cpu(), dtype=torch.qint8)
        show(small(x[0].cpu()), nn.Identity()(torch.quantize_per_tensor(x[0].cpu(), 0.1, 0, torch.qint8)).dequantize())
        train()
    """,
    "narrow-floats": """
        class Narrow(nn.Module):
            def forward(self, z):
                return z.to(torch.float8_e4m3fn), z.to(torch.uint16), z[:0]
        model, x, y = model.bfloat16(), x.bfloat16(), y.bfloat16()
        train(lambda step: model(Narrow()(x[step].abs())[0].bfloat16()).mean())
    """,
    "nested": """
        rows = torch.nested.nested_tensor([x[0], x[1, :3]], layout=torch.jagged)
        train(lambda step: model(rows).values().mean())
    """,
    "attention-fast-path": """
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        train(lambda step: model(x[step : step + 1]).square().mean())
        with torch.no_grad():
            show(model.eval()(x[:2], src_key_padding_mask=torch.arange(8).expand(2, 8) > 5))
    """,
    "packed-sequences": """
        model = nn.GRU(4, 1)
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(x[:2], torch.tensor([8, 3], device="cpu"), batch_first=True)
        train(lambda step: rnn.pad_packed_sequence(model(packed)[0])[0].mean())
    """,
    "linear-algebra": """
        matrix = torch.randn(40, 40)
        def spectra():
            show(torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix), torch.nuclear_norm(matrix))
        class Spectral(torch.optim.SGD):
            def step(self):
                spectra()
                super().step()
        train(optimizer=Spectral(model.parameters()))
        spectra()
    """,
    "shared-with-numpy": """
        def compute(step):
            batch = x[step].cpu().clone()
            loss = model(torch.from_dlpack(batch.numpy()).to(device)).mean()
            scratch = nn.Identity()(torch.ones(2))
            scratch.resize_(64).untyped_storage().resize_(0)
            return loss
        train(compute)
    """,
    "distributions": """
        D = torch.distributions
        train(lambda step: D.kl_divergence(D.Normal(model(x[step]), 1), D.Normal(D.Gamma(2.0, 1.0).sample(), 2)).mean())
    """,
    "deterministic-algorithms": """
        torch.use_deterministic_algorithms(True, warn_only=True)
        train(lambda step: model(torch.empty(8, 4).copy_(x[step]) + torch.empty_like(x[0]).normal_()).mean())
        model = nn.Linear(4, 1)
        train()
    """,
    "default-dtype": """
        torch.set_default_dtype(torch.float64)
        model, x, y = nn.Linear(4, 1), x.double(), y.double()
        train()
    """,
}

MODULES = {
    "recursion": """
        class Tree(nn.Module):
            def __init__(self, leaf):
                super().__init__()
                self.leaf = leaf
            def forward(self, z, depth):
                return self.leaf(self(z, depth - 1) if depth else z)
        train()
        show(Tree(nn.Tanh())(x[0], 220))
        model = Tree(nn.Linear(4, 4))
        train(lambda step: model(x[step], 220).mean())
        try:
            model(x[0], -1)
        except RecursionError:
            print("too deep")
    """,
    "own-recursion-limit": """
        import sys
        sys.setrecursionlimit(300)
        def descend(depth, step):
            return descend(depth - 1, step) if depth else model(x[step]).mean()
        optimizer = torch.optim.SGD(model.parameters())
        train(lambda step: descend(265, step), optimizer)
        print(sys.getrecursionlimit())
    """,
    "swap-tensors": """
        train()
        torch.__future__.set_swap_module_params_on_conversion(True)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        model, x, y = model.double(), x.double(), y.double()
        train()
        with torch.no_grad():
            first, second = model(x[0]), model(x[1])
        torch.utils.swap_tensors(first, second)
        show(first)
    """,
    "lazy": """
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
        train()
    """,
    "parametrizations": """
        from torch.nn.utils import parametrizations, prune
        parametrizations.spectral_norm(model[0])
        train()
        prune.l1_unstructured(model[2], "weight", 0.5)
        train()
    """,
    "surgery": """
        train()
        model[2] = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        model[0].weight.data = torch.ones(4, 4)
        train()
        model.double()
        train(lambda step: model(x[step].double()).mean())
    """,
    "save-and-load": """
        optimizer = torch.optim.Adam(model.parameters())
        train(optimizer=optimizer)
        torch.save([model, optimizer, model(x[0])], file := io.BytesIO())
        print(len(file.getvalue()))
        file.seek(0)
        model, optimizer, _ = torch.load(file, weights_only=False)
        train(optimizer=optimizer)
    """,
    "pickled-functions": """
        import pickle
        train()
        functions = torch.autograd.grad, nn.utils.clip_grad_norm_, torch.compile, torch.optim.Adam.step
        print([pickle.loads(pickle.dumps(each)) is each for each in functions])
    """,
    "freed-at-once": """
        import gc, weakref
        gc.disable()
        outputs = []
        def compute(step):
            outputs.append(weakref.ref(output := model(x[step])))
            return output.mean()
        train(compute)
        earlier, model = weakref.ref(model), None
        print([each() for each in (*outputs, earlier)])
    """,
    "odd-arguments": """
        class Odd(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def __eq__(self, other):
                raise TypeError
            def __len__(self):
                return 0
            __hash__ = nn.Module.__hash__
            def forward(self, rows, loop, *, module, layer, args):
                result = {1: self.net(torch.stack(list(rows))), "nothing": None}
                result["itself"] = result
                return result
        odd, loop = Odd(), []
        loop.append(loop)
        train(lambda step: odd(iter(x[step]), loop, module=1, layer=2, args=3)[1].mean())
    """,
    "caught-errors": """
        def compute(step):
            for attempt in (lambda: model(x[step].T), lambda: model(x[step]).backward(), lambda: x[step] @ x[step]):
                try:
                    attempt()
                except RuntimeError as error:
                    print(error)
            return model(x[step]).mean()
        train(compute)
    """,
    "warnings-as-errors": """
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        train(optimizer=optimizer)
        warnings.simplefilter("error")
        scheduler.step()
        train(optimizer=optimizer)
    """,
    "many-loose-modules": """
        layers = [nn.Linear(4, 4) for _ in range(30)]
        weights = [each for layer in layers for each in layer.parameters()]
        train(lambda step: sum(layer(x[step]).mean() for layer in layers), torch.optim.SGD(weights))
    """,
}

TRAINING = {
    "two-threads": """
        models = [nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)) for _ in range(2)]
        def work(own):
            optimizer = torch.optim.Adam(own.parameters())
            for step in range(40):
                optimizer.zero_grad()
                own(x[step % 3]).square().mean().backward()
                optimizer.step()
        threads = [threading.Thread(target=work, args=[each]) for each in models]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        show(*(tensor for each in models for tensor in each.state_dict().values()))
    """,
    "training-on-a-thread": """
        threading.Thread(target=train).start()
    """,
    "asyncio": """
        import asyncio, os, signal
        async def main():
            got = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, got.set)
            train()
            os.kill(os.getpid(), signal.SIGUSR1)
            await got.wait()
            await asyncio.to_thread(train)
            train()
        asyncio.run(main())
    """,
    "optimizer-in-backward": """
        optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
        def update(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(update)
        for step in range(3):
            model(x[step]).mean().backward()
        show(*model.parameters())
    """,
    "sharpness-aware": """
        def compute(step):
            model(x[step]).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(0.01 * weight.grad)
            model.zero_grad()
            return model(x[step]).square().mean()
        train(compute)
    """,
    "line-search": """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x[0]), y[0])
            loss.backward()
            return loss
        show(optimizer.step(closure), optimizer.step(closure))
    """,
    "other-optimizers": """
        train(optimizer=torch.optim.Adafactor(model.parameters()))
        train(optimizer=torch.optim.Adam(model.parameters(), torch.tensor(0.01), fused=True))
        train(optimizer=torch.optim.RAdam(model.named_parameters(), foreach=True))
    """,
    "moving-average": """
        from torch.optim import swa_utils
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        train(lambda step: average.update_parameters(model) or F.mse_loss(model(x[step]), average(x[0]).detach()))
    """,
    "carried-state": """
        model, state = nn.LSTM(4, 1), None
        def compute(step):
            global state
            output, state = model(x[step], state)
            state = tuple(each.detach() for each in state)
            return output.mean()
        train(compute)
    """,
    "autocast": """
        def compute(step):
            with torch.autocast(device, torch.bfloat16):
                with torch.no_grad():
                    target = model(x[0] @ torch.eye(4))
                return (model(x[step] @ torch.eye(4)) - target).mean() + model[0].bias.sum()
        train(compute)
    """,
}

PROGRAMS = DIFFERENTIATION | TRACING | TENSORS | MODULES | TRAINING

CUDA_PROGRAMS = {
    "captured-step": """
        model.insert(1, nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            train(optimizer=optimizer)
        torch.cuda.synchronize()
        batch, graph = x[0].clone(), torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss = F.mse_loss(model(batch * 2), y[0])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        for step in range(3):
            batch.copy_(x[step])
            graph.replay()
            show(loss, *model.buffers())
    """,
    "graphed-callables": """
        model = torch.cuda.make_graphed_callables(model, (x[0].clone(),))
        train()
    """,
    "graph-captured-in-forward": """
        class Cached(nn.Linear):
            graph = None
            def forward(self, z):
                if self.graph is None:
                    self.given, self.graph = z.clone(), torch.cuda.CUDAGraph()
                    with torch.cuda.graph(self.graph):
                        self.got = self.inner(self.given)
                self.given.copy_(z)
                self.graph.replay()
                return super().forward(self.got.clone())
        model = Cached(4, 1)
        model.inner = nn.Tanh()
        train()
    """,
    "side-streams-and-pinned-memory": """
        side, host = torch.cuda.Stream(), x.cpu().pin_memory()
        def compute(step):
            with torch.cuda.stream(side):
                batch = host[step].cuda(non_blocking=True) * 2
            torch.cuda.current_stream().wait_stream(side)
            batch.record_stream(torch.cuda.current_stream())
            return model(batch).mean()
        train(compute)
    """,
    "split-over-host-and-device": """
        model[0].cpu()
        train(lambda step: model[1:](model[0](x[step].cpu()).cuda()).mean())
    """,
    "data-parallel": """
        model = nn.DataParallel(model, [0, 0])
        train()
    """,
    "loss-scaler": """
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
        for step in range(9):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.mse_loss(model(x[step % 3]), y[step % 3])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        show(*model.parameters(), torch.tensor(scaler.get_scale()))
    """,
    "nccl": """
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(model, [0])
        train()
        torch.distributed.destroy_process_group()
    """,
}
