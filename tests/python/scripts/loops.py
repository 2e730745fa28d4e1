"""Training loops that know nothing of dt or accelerate. Each saves its final weights.

usage: loops.py OUTPUT DEVICE LOOP...
"""

import gc
import os
import sys

import torch
import torch._dynamo  # The first optimizer would import it, after the freeze below.
import torch.distributed as dist

output, device, *names = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
WIDTH, DEPTH, STEPS = 128, 48, 3
gc.freeze()  # Each full collection would walk through all the libraries.


class Network(torch.nn.Module):
    """Its weights take 3 MiB."""

    def __init__(self, depth=DEPTH):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.1 * layer(x).tanh()
        return x.float().square().mean()


def batch(step):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank].to(device)


def optimizer_named(name, parameters):
    if name == "prodigy":
        import prodigyopt

        return prodigyopt.Prodigy(parameters, d0=1e-3, eps=1e-4)
    if name == "schedulefree":
        import schedulefree

        return schedulefree.AdamWScheduleFree(parameters, lr=1e-2, eps=1e-4)
    if name == "lion":
        import lion_pytorch

        return lion_pytorch.Lion(parameters, lr=1e-3, weight_decay=0.1)
    return {
        "sgd": lambda: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
        "adafactor": lambda: torch.optim.Adafactor(parameters),
        "muon": lambda: torch.optim.Muon(parameters, lr=1e-2, ns_steps=2),  # Five would magnify rounding 450 times.
    }[name]()


def with_optimizer(name):
    model = Network().to(device)
    optimizer = optimizer_named(name, model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for step in range(STEPS):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", lambda: None)()
    return model


def with_a_scaler():
    """As torchrun's tutorials have it, with accumulation, a schedule and a step that overflows."""
    network = Network(4).to(device)
    model = network
    if ranks > 1:
        dist.init_process_group("nccl", rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(network, device_ids=[int(os.environ["LOCAL_RANK"])])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler(device)
    list(
        torch.utils.data.DataLoader([torch.ones(1)], num_workers=1, collate_fn=torch.nn.Identity())
    )  # A forked forward.
    for step in range(4):
        for half in range(2):
            scaler.scale(model(batch(2 * step + half)) * (1e36 if step == 1 else 0.5)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**15
    return network


def with_bare_parameters():
    """No module ever runs, so nothing tells of the training before its first backward."""
    network = Network(2).to(device)
    first, second = network.parameters()
    optimizer = torch.optim.AdamW([first, second], lr=1e-2, eps=1e-4)
    for step in range(STEPS):
        (batch(step) @ first @ second).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return network


def with_lbfgs():
    network = Network(2).to(device)
    optimizer = torch.optim.LBFGS(network.parameters(), lr=0.5, max_iter=3)
    whole = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)

    def closure():
        optimizer.zero_grad()
        loss = network(whole)
        loss.backward()
        return loss

    optimizer.step(closure)
    return network


results = {}
for name in names:
    trained = globals()[name]() if name.startswith("with_") else with_optimizer(name)
    initial = Network(len(trained.layers))
    results[name] = [torch.cat([p.detach().cpu().flatten() for p in each.parameters()]) for each in (initial, trained)]
    if "dt_runtime" in sys.modules:
        assert all(map(sys.modules["dt_runtime"].is_paged, trained.parameters()))
    del trained
if rank == 0:
    torch.save(results, output)
