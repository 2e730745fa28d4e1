"""Draws training loops at random from the habits of PyTorch's users, runs them, and records all that they see.

usage: programs.py OUTPUT FIRST_SEED COUNT DEVICE plain|accelerate

Each rank takes its part of every batch, so any number of ranks must record the same.
"""

import copy
import gc
import io
import math
import os
import random
import sys
import traceback
import warnings

import torch
import torch._dynamo  # The first optimizer would import it, after the freeze below.

output, first_seed, count, device, style = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
accelerator = None
if style == "accelerate":
    import accelerate

    accelerator = accelerate.Accelerator()
elif ranks > 1:
    torch.distributed.init_process_group("gloo")
gc.freeze()  # Each full collection would walk through all the libraries.
warnings.simplefilter("ignore")


class Rebinding(torch.optim.Optimizer):
    """An optimizer as papers write them: it assigns new tensors, sums over all parameters, and uses list operators."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            members = [p for p in group["params"] if p.grad is not None]
            squares = torch._foreach_mul([p.grad for p in members], [p.grad for p in members]) if members else []
            norm = math.sqrt(sum(square.sum().item() for square in squares))
            for p in members:
                state = self.state[p]
                state["mean"] = 0.5 * state.get("mean", 0) + p.grad / (1 + norm)
                p.data = p.data - group["lr"] * state["mean"]
        return loss


# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
ADAM = {"lr": 1e-2, "eps": 1e-2}
OPTIMIZERS = [
    *[lambda groups: torch.optim.AdamW(groups, **ADAM)] * 4,
    lambda groups: torch.optim.Adam(groups, **ADAM),
    lambda groups: torch.optim.Adam(groups, weight_decay=0.1, amsgrad=True, **ADAM),
    lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9, foreach=True),
    lambda groups: torch.optim.Adagrad(groups, initial_accumulator_value=0.1, **ADAM),
    lambda groups: torch.optim.RMSprop(groups, centered=True, **ADAM),
    lambda groups: Rebinding(groups, lr=0.05),
]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(40, 32)
        self.hidden = torch.nn.Linear(32, 48)
        self.extra = torch.nn.Linear(48, 48, bias=False)
        self.head = torch.nn.Linear(48, 24)

    def forward(self, tokens, skip, recompute):
        x = self.hidden(self.table(tokens).to(self.hidden.weight.dtype)).tanh()
        if not skip:
            reentrant = recompute == "reentrant" and x.requires_grad
            x = x + (
                torch.utils.checkpoint.checkpoint(self.extra, x, use_reentrant=reentrant)
                if recompute
                else self.extra(x)
            )
        return (self.head(x) - 0.5).square().mean()


def scale_gradient(parameter, factor):
    if parameter.grad is not None:
        parameter.grad.mul_(factor)


def writes_alone(tensor):
    """Only rank 0 writes to a tensor that the ranks share. Any other is its rank's own, as it is under PyTorch."""
    return rank == 0 or not sys.modules["dt_runtime"]._C._has_home(tensor)


class Program:
    def __init__(self, seed):
        self.random, self.seen, self.saved, self.held = random.Random(seed), [], None, []
        torch.manual_seed(seed)
        self.network = Network().to(device)
        self.parameters = list(self.network.parameters())
        self.spare = [self.parameters[3]] if self.random.random() < 0.3 else []  # It joins a group later.
        self.parameters[1].requires_grad_(self.random.random() < 0.7)
        members = [p for p in self.parameters if all(p is not other for other in self.spare)]
        groups = [{"params": members[:2], "lr": 0.02}, {"params": members[2:]}]
        split = self.random.random() < 0.3
        self.optimizers = [
            self.random.choice(OPTIMIZERS)(each) for each in ([groups[:1], groups[1:]] if split else [groups])
        ]
        self.model = self.network
        self.was_moved = False  # A part that has been moved is its rank's own until the next forward.
        if accelerator:
            self.model, *self.optimizers = accelerator.prepare(self.network, *self.optimizers)
        elif ranks > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(self.network, find_unused_parameters=True)

    def see(self, name, value):
        self.seen.append((name, value.detach().cpu().clone() if torch.is_tensor(value) else value))

    def pick(self):
        return self.random.choice(self.parameters)

    def optimizer(self):
        return self.random.choice(self.optimizers)

    def noise(self, like):
        generator = torch.Generator().manual_seed(self.random.randrange(1 << 30))
        return (0.05 * torch.randn(like.shape, generator=generator)).to(like.device)

    def loss(self):
        self.was_moved = False
        tokens = torch.tensor([self.random.randrange(40) for _ in range(8)]).chunk(ranks)[rank].to(device)
        return self.model(tokens, self.random.random() < 0.25, self.random.choice([None, None, "reentrant", "plain"]))

    def meet(self):
        """What one rank alone has written reaches the others at their next collective call."""
        torch.nn.utils.clip_grad_norm_(self.parameters, math.inf)

    def run_backward(self, loss, **options):
        through_accelerator = self.random.random() < 0.5
        (accelerator.backward if accelerator and through_accelerator else torch.Tensor.backward)(loss, **options)

    # Each method from here to HABITS is a habit.

    def backward(self):
        self.run_backward(self.loss())

    def backward_twice_through_one_graph(self):
        loss = self.loss()
        self.run_backward(loss, retain_graph=True)
        self.run_backward(0.5 * loss)

    def step(self):
        self.optimizer().step()

    def train(self):
        self.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=self.random.random() < 0.5)

    def step_with_a_closure(self):
        optimizer = self.optimizer()

        def closure():
            optimizer.zero_grad()
            self.backward()
            return 7

        self.see("the closure's result", getattr(optimizer, "optimizer", optimizer).step(closure))

    def zero_grad(self):
        owner = self.random.choice([*self.optimizers, self.network, self.network.hidden, self.network.head])
        owner.zero_grad(set_to_none=self.random.random() < 0.5)

    def read_gradients(self):
        for p in self.parameters if rank == 0 else ():
            self.see("gradient", p.grad)

    def edit_a_gradient(self):
        p, way = self.pick(), self.random.randrange(6)
        noise = self.noise(p)
        if way == 0:
            p.grad = None
        elif way == 1:
            p.grad = noise
            self.held.append(noise)
        elif p.grad is None:
            return
        elif way == 2:
            p.grad[: len(p) // 2] = 0
        elif way == 3:
            p.grad.data.add_(noise)
        elif way == 4:
            p.grad = 0.5 * p.grad
        else:
            p.grad.data = noise

    def edit_a_gradient_on_one_rank(self):
        p = self.pick()
        if p.grad is not None and writes_alone(p.grad):
            p.grad.mul_(-0.5)
        self.meet()

    def keep_a_gradient(self):
        if (gradient := self.pick().grad) is not None:
            self.held.append(gradient)

    def clip(self):
        some = self.random.choice([self.parameters, self.parameters[:2], self.parameters[1:4]])
        way, limit = self.random.randrange(3), self.random.choice([0.02, 0.2, 20])
        if way < 2:
            self.see("norm", float(torch.nn.utils.clip_grad_norm_(some, limit, [2, math.inf][way])))
        elif any(p.grad is not None for p in some):
            torch.nn.utils.clip_grad_value_(some, limit / 10)

    def edit_state(self):
        optimizer, p, way = self.optimizer(), self.pick(), self.random.randrange(5)
        noise = self.noise(p)
        entry = optimizer.state.get(p, {})
        key = next((key for key in ("exp_avg", "momentum_buffer", "mean") if key in entry), None)
        if key is None:
            return
        if way == 0:
            optimizer.state.clear()
        elif way == 1:
            del optimizer.state[p]
        elif way == 2:
            entry[key].mul_(0.5)
        elif way == 3:
            entry[key] = noise
        elif "step" in entry:
            entry["step"] += 3

    def read_state(self):
        saved = self.optimizer().state_dict()["state"]
        for number, entry in sorted(saved.items()) if rank == 0 else ():
            for key, value in sorted(entry.items()):
                self.see(f"state {number} {key}", value)

    def edit_groups(self):
        optimizer, way = self.optimizer(), self.random.randrange(4)
        group = self.random.choice(optimizer.param_groups)
        if way == 0:
            group["lr"] *= 0.5
        elif way == 1 and "maximize" in group:
            group["maximize"] = not group["maximize"]
        elif way == 2 and self.spare and "initial_accumulator_value" not in group:
            optimizer.add_param_group({"params": self.spare, "lr": 0.03})
            self.spare, self.saved = [], None
        elif way == 3 and len(group["params"]) > 1:
            optimizer.param_groups[0]["params"].append(group["params"].pop())
            self.saved = None

    def start_another_optimizer(self):
        old = self.random.randrange(len(self.optimizers))
        groups = [{"params": list(group["params"])} for group in self.optimizers[old].param_groups]
        new = self.random.choice(OPTIMIZERS)(groups)
        self.optimizers.append(accelerator.prepare(new) if accelerator else new)
        if self.random.random() < 0.5:
            del self.optimizers[old]
        self.saved = None

    def freeze_or_thaw(self):
        p = self.random.choice(self.parameters[:-1])
        p.requires_grad_(not p.requires_grad)

    def write_a_weight(self):
        p, way = self.pick(), self.random.randrange(4)
        noise = self.noise(p)
        with torch.no_grad():
            if way == 0:
                p[0] = noise[0]
            elif way == 1:
                p.data = p.data + noise
            elif way == 2:
                torch._foreach_mul_(self.parameters, 0.9)
            else:
                old, p.data = p.data, noise
                self.see("swapped in", p)
                p.data = old

    def write_a_weight_on_one_rank(self):
        if self.was_moved or writes_alone(self.parameters[-1]):
            self.parameters[-1].data.mul_(-1)
        self.meet()

    def convert_and_come_back(self):
        part = self.random.choice([self.network, self.network.head])
        there = self.random.choice(["cpu", torch.float64])
        self.held.clear()  # Whether a gradient keeps its memory here depends on the device.
        part.to(there)
        self.see("converted", (str(self.network.head.weight.dtype), there != "cpu" or self.network.head.weight.is_cpu))
        part.to(device, torch.float32)
        self.was_moved = True

    def hook(self):
        p, way = self.pick(), self.random.randrange(4)
        if way == 0 and p.requires_grad:
            p.register_hook(lambda gradient: 0.5 * gradient)
        elif way == 1:
            optimizer = getattr(self.optimizers[0], "optimizer", self.optimizers[0])
            optimizer.register_step_pre_hook(lambda *_: scale_gradient(p, 2))
        elif way == 2:
            optimizer = getattr(self.optimizers[0], "optimizer", self.optimizers[0])
            optimizer.register_step_post_hook(lambda *_: self.see("after the step", p))
        elif p.requires_grad and self.random.random() < 0.3:
            p.register_post_accumulate_grad_hook(lambda tensor: scale_gradient(tensor, 0.5))

    def save(self):
        self.saved = io.BytesIO()
        torch.save([self.network.state_dict(), [each.state_dict() for each in self.optimizers]], self.saved)

    def load(self):
        if self.saved:
            weights, states = torch.load(io.BytesIO(self.saved.getvalue()))
            self.network.load_state_dict(weights)
            for optimizer, state in zip(self.optimizers, states, strict=True):
                optimizer.load_state_dict(state)

    def reload_a_copy_of_the_state(self):
        optimizer = self.optimizer()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


METHODS = list(vars(Program))
HABITS = [name for name in METHODS[METHODS.index("backward") :] if not name.startswith("__")]
HABITS += ["train"] * 4 + ["backward", "step", "edit_a_gradient", "edit_state"] * 2


def run(seed):
    program = Program(seed)
    habits = ["backward", *program.random.choices(HABITS, k=14), "read_gradients", "train", "read_state"]
    try:
        for habit in habits:
            program.see("habit", habit)
            getattr(program, habit)()
        for tensor in program.parameters + program.held:
            program.see("at the end", tensor)
    except ValueError as error:
        if type(error).__name__ != "InputError":
            raise
        program.see("refused", str(error))
    return program.seen


records = {}
for seed in range(int(first_seed), int(first_seed) + int(count)):
    try:
        records[seed] = run(seed)
    except Exception:
        if ranks > 1:  # The others would be out of step.
            print(f"seed {seed} failed", file=sys.stderr)
            raise
        records[seed] = [("failed", traceback.format_exc())]
    if accelerator:
        accelerator.free_memory()
if rank == 0:
    torch.save(records, output)
