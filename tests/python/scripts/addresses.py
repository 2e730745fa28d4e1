"""Kernels that take a paged tensor by its address: Inductor's, Triton's in its interpreter, and a script's own."""

import copy
import ctypes

import accelerate
import dt_runtime
import torch
import triton
import triton.language as tl

accelerator = accelerate.Accelerator()
WIDTH = 64


def by_address(tensor):
    values = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return torch.frombuffer(values, dtype=torch.float32).view(tensor.shape).clone()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ by_address(weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ by_address(weight).T, x.T @ gradient


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Parameter(torch.rand(WIDTH, WIDTH))

    def forward(self, x):
        return x + Square.apply(self.linear(x).to(torch.float32) * self.scale).tanh()


class Custom(Block):
    def forward(self, x):
        return Product.apply(x, self.scale).tanh()


def assert_trains_alike(kind, compile_it):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(*(kind() for _ in range(6)))
    model, x = copy.deepcopy(plain), torch.randn(WIDTH, WIDTH) / 8
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-4))
    for each, stepper in ((plain, torch.optim.AdamW(plain.parameters(), eps=1e-4)), (compile_it(model), optimizer)):
        for _ in range(3):
            each(x).square().mean().backward()
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close(
        [each.clone() for each in model.parameters()], list(plain.parameters()), rtol=1e-4, atol=1e-5
    )
    return model


def by_blocks(model):
    for block in model:
        block.compile(fullgraph=True)
    return model


@triton.jit
def add_to(source, target, size: tl.constexpr):
    places = target + tl.arange(0, size)
    tl.store(places, tl.load(places) + tl.load(source + tl.arange(0, size)))


assert_trains_alike(Block, by_blocks)
assert_trains_alike(Block, lambda model: torch.compile(model, fullgraph=True))
assert (
    torch._inductor.metrics.generated_kernel_count > 0 or torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
)
source, target = (block.scale for block in assert_trains_alike(Custom, lambda model: model)[:2])
assert dt_runtime.is_paged(target)
expected, writes = (source + target).detach(), dt_runtime._C._writes_to(source)
add_to[(1,)](source.detach(), target.detach(), WIDTH * WIDTH)
accelerator.engine.trim()
assert torch.equal(target.detach(), expected)
assert dt_runtime._C._writes_to(source) == writes
