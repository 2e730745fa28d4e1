"""What else scripts do, each beside plain torch. One process runs them all, since starting it is slow."""

import copy
import gc
import io
import json
import random
import sys
import traceback
import warnings
from pathlib import Path

import accelerate
import dt_runtime
import pytest
import safetensors.torch
import torch
import torch._dynamo  # The first optimizer would import it, after the freeze below.
import torch.distributed as dist
import torch.utils.checkpoint

gc.freeze()  # The cases collect garbage often, and each time would walk through all the libraries.
folder = Path(sys.argv[1])
early = accelerate.PartialState()
early_model = torch.nn.Sequential(torch.nn.Linear(4, 4)).to(early.device)
early_weight = early_model[0].weight.detach().cpu()
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)  # Which makes a new engine.
accelerator.gradient_accumulation_steps = 1
engine, device = accelerator.engine, accelerator.device
rank, ranks = accelerator.process_index, accelerator.num_processes


def stack(seed=0, width=32, depth=4):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(f for _ in range(depth) for f in (torch.nn.Linear(width, width), torch.nn.Tanh())))


def loss_of(model, step, whole=False):
    """The whole batch on the CPU, or this rank's part of it on the device."""
    x = torch.randn(6, 32, generator=torch.Generator().manual_seed(step))
    return model(x if whole else x.chunk(ranks)[rank].to(device)).square().mean()


def assert_same(model, plain):
    state = accelerator.unwrap_model(model).state_dict()
    torch.testing.assert_close({name: value.cpu() for name, value in state.items()}, plain.state_dict())


def train_both(make_optimizer, after_backward=lambda model: None, backward=None, between=lambda model, opt: None):
    plain, model = stack(), stack(seed=rank)  # Rank 0's values count.
    reference = make_optimizer(plain)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    backward = backward or (lambda call, loss: call(loss))
    for step in range(3):
        for each, stepper, call in (
            (plain, reference, torch.Tensor.backward),
            (model, optimizer, accelerator.backward),
        ):
            backward(call, loss_of(each, step, whole=each is plain))
            after_backward(each)
            stepper.step()
            stepper.zero_grad()
            between(accelerator.unwrap_model(each), stepper)
    assert_same(model, plain)
    return model, optimizer


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-4)


def host_bytes(name):
    return engine.memory().host.get(name, 0)


def a_model_moved_before_the_accelerator_survives():
    assert (early.process_index, early.num_processes) == (rank, ranks)
    assert dt_runtime.is_paged(early_model[0].weight)
    assert early_model[0].weight.detach().cpu().equal(early_weight)


def another_optimizer_runs_as_it_is():
    model, optimizer = train_both(
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        after_backward=lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    )
    assert optimizer.state
    assert all(map(dt_runtime.is_paged, model.parameters()))


def adam_with_weight_decay_keeps_its_maths():
    train_both(lambda model: torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1))


def torchs_own_clipping_reaches_the_fused_optimizer():
    _, optimizer = train_both(adamw, lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3))
    assert all(dt_runtime.is_paged(entry["exp_avg"]) for entry in optimizer.state.values())


def a_graph_may_be_retained():
    train_both(adamw, backward=lambda call, loss: (call(loss, retain_graph=True), call(3 * loss)))


def a_models_zero_grad_discards():
    def discard(model, _optimizer):
        is_plain = not dt_runtime.is_paged(model[0].weight)
        (torch.Tensor.backward if is_plain else accelerator.backward)(loss_of(model, 9, whole=is_plain))
        model.zero_grad()

    train_both(adamw, between=discard)


def a_layer_may_thaw_later_and_share_the_clipping():
    def make(model):
        model[0].requires_grad_(False)
        return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)

    train_both(
        make,
        after_backward=lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        between=lambda model, _: model[0].requires_grad_(True),
    )


def bitsandbytes_becomes_the_fused_optimizer():
    import bitsandbytes

    model = stack(width=256)
    before = host_bytes("optimizer state")
    model, optimizer = accelerator.prepare(model, bitsandbytes.optim.AdamW8bit(model.parameters(), lr=1e-3))
    assert 2 <= (host_bytes("optimizer state") - before) * ranks / sum(p.numel() for p in model.parameters()) < 3
    losses = []
    for _ in range(5):
        losses.append(model(torch.ones(1, 256, device=device)).square().mean())
        accelerator.backward(losses[-1])
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optimizer.managed.is_fused
    assert losses[-1] < losses[0] / 2


def an_average_kept_through_state_dicts():
    model, plain = stack().to(device), stack()
    average = copy.deepcopy(model).requires_grad_(False)
    for own, other in zip(average.state_dict().values(), stack(1).to(device).state_dict().values(), strict=True):
        own.mul_(0.75).add_(other, alpha=0.25)
    for own, other in zip(plain.state_dict().values(), stack(1).state_dict().values(), strict=True):
        own.mul_(0.75).add_(other, alpha=0.25)
    assert dt_runtime.is_paged(average[0].weight)
    assert_same(average, plain)
    assert_same(model, stack())


def every_way_of_saving_gives_the_values():
    plain, model = stack(), stack()
    for each in (plain, model):
        each[2].weight = each[0].weight
    model, _ = accelerator.prepare(model, adamw(model))
    model = accelerator.unwrap_model(model)
    if accelerator.is_main_process:
        weight = model[4].weight
        saved = io.BytesIO()
        torch.save([model.state_dict(), model, weight[3:5].detach(), copy.deepcopy(model.state_dict())], saved)
        state, whole, rows, copied = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        for each in (state, whole.state_dict(), copied):
            torch.testing.assert_close(each, plain.state_dict(), check_device=False)
        assert rows.tolist() == weight[3:5].tolist() == plain[4].weight[3:5].tolist()
        safetensors.torch.save_model(model, folder / "tied.safetensors")
        stored = safetensors.torch.load_file(folder / "tied.safetensors")
        torch.testing.assert_close(stored, {k: v for k, v in plain.state_dict().items() if k != "2.weight"})
        assert model.half().state_dict()["4.weight"].cpu().equal(plain[4].weight.half())


def one_rank_moves_converts_and_deletes_a_model():
    shared = accelerator.prepare(stack().requires_grad_(False))
    gc.collect()
    stack(width=1).to(device)
    before = host_bytes("frozen weights")
    if rank == ranks - 1:
        model = stack(width=256).to(device)
        assert host_bytes("frozen weights") > before + 1_000_000
        assert_same(model.to(torch.bfloat16), stack(width=256).bfloat16())
        assert dt_runtime.is_paged(model[0].weight)
        del model
        gc.collect()
        stack(width=1).to(device)
        assert host_bytes("frozen weights") < before + 100_000
        assert_same(shared.half().cpu(), stack().half())
    accelerator.wait_for_everyone()


def a_deleted_model_lasts_as_long_as_its_graph():
    x = torch.ones(1, 32, device=device, requires_grad=True)
    loss = stack().requires_grad_(False).to(device)(x).sum()
    stack(1).to(device)
    loss.backward()
    assert x.grad.abs().sum() > 0


def a_finished_training_is_freed_by_the_next():
    sizes = []
    for _ in range(3):
        train_both(adamw)
        sizes.append(host_bytes("optimizer state"))
        accelerator.free_memory()
    assert sizes[2] == sizes[0]


def the_ranks_talk():
    assert accelerator.gather(torch.tensor([rank], device=device)).tolist() == list(range(ranks))
    assert accelerator.reduce(torch.tensor(rank + 1.0, device=device), "sum").item() == ranks * (ranks + 1) / 2
    assert accelerate.utils.gather_object(["x" * rank]) == ["x" * each for each in range(ranks)]
    assert accelerate.utils.broadcast_object_list([{"from": rank}]) == [{"from": 0}]
    if ranks > 1:
        largest = torch.tensor([rank, -rank])
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        assert largest.tolist() == [ranks - 1, 0]
    torch.manual_seed(rank)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(7), batch_size=2, shuffle=True, num_workers=1))
    assert sorted(n for batch in loader for n in accelerator.gather_for_metrics(batch).tolist()) == list(range(7))


def misuse_is_named():
    model = stack()
    model, optimizer = accelerator.prepare(model, adamw(model))
    with pytest.raises(dt_runtime.InputError, match=r"torch\.autograd\.grad"):
        accelerator.backward(loss_of(model, 0), create_graph=True)
    accelerator.backward(loss_of(model, 0))
    weight = next(model.parameters())
    with pytest.raises(RuntimeError, match="--offload_optimizer_device none"):
        weight.grad.data_ptr()
    if ranks == 1:  # A failure in the middle of backward would leave the other ranks behind.
        optimizer.zero_grad()
        hook = weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with hook, pytest.raises(dt_runtime.InputError, match="while backward is running"):
            accelerator.backward(loss_of(model, 0))
    accelerator.save_state(folder / "early")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "early" / "dt").rename(folder / "elsewhere")
    accelerator.wait_for_everyone()
    with pytest.raises(dt_runtime.InputError, match="has no optimizer state"):
        accelerator.load_state(folder / "early")


def autocast_keeps_no_copy_of_the_model():
    model = stack(width=256, depth=40)
    model, optimizer = accelerator.prepare(model, adamw(model))
    before = torch.accelerator.memory_allocated()
    with torch.autocast(device.type, torch.bfloat16):
        result = model(torch.ones(1, 256, device=device))
        assert torch.accelerator.memory_allocated() - before < 100_000  # The copy would be 5 MB.
    accelerator.backward(result.float().sum())
    plain = stack(width=256, depth=40)
    with torch.autocast("cpu", torch.bfloat16):
        plain(torch.ones(1, 256)).float().sum().backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    assert accelerator.clip_grad_norm_(model.parameters(), 1).item() == pytest.approx(expected.item(), rel=1e-5)
    optimizer.step()


def a_checkpoint_is_the_state_at_its_call():
    plain, model = stack(depth=2), stack(depth=2)
    reference = adamw(plain)
    model, optimizer = accelerator.prepare(model, adamw(model))
    actions = random.Random(0).choices(["step", "write", "write", "save alone", "save", "meet"], k=40)
    saved = {}
    for number, action in enumerate(["step", "save alone", "write", "meet", *actions]):
        if action == "step":
            loss_of(plain, number, whole=True).backward()
            accelerator.backward(loss_of(model, number))
            for each in (reference, optimizer):
                each.step()
                each.zero_grad()
        elif action == "write":
            with torch.no_grad():
                for each in (plain, model):
                    list(each.parameters())[number % 4].mul_(-0.9)
        elif action == "meet":
            accelerator.wait_for_everyone()
        else:
            if action == "save":
                accelerator.wait_for_everyone()
            if action == "save" or accelerator.is_main_process:
                accelerator.save_state(folder / f"moment-{number}")
            saved[folder / f"moment-{number}"] = copy.deepcopy(plain)
    accelerator.backward(loss_of(model, 0))
    optimizer.zero_grad()
    assert_same(model, plain)
    for path, then in saved.items():
        accelerator.load_state(path)
        assert_same(model, then)


def a_gradient_that_comes_late_on_one_rank_shows_on_all():
    plain, model = stack(), stack()
    model, optimizer = accelerator.prepare(model, adamw(model))

    def loss_on(of_rank, layers, x):
        y = layers(x)
        return (torch.utils.checkpoint.checkpoint(layers[2], y, use_reentrant=True) if of_rank == 0 else y).mean()

    x = torch.randn(3, 32)
    for reader in range(ranks):
        for other in range(ranks):
            (loss_on(other, plain, x) / ranks).backward()
        layers = accelerator.unwrap_model(model)
        accelerator.backward(loss_on(rank, layers, x.to(device)))
        if rank == reader:
            torch.testing.assert_close(layers[2].weight.grad.cpu(), plain[2].weight.grad)
    optimizer.zero_grad()


def buffers_follow_rank_0():
    model = torch.nn.Sequential(stack(), torch.nn.BatchNorm1d(32))
    plain = copy.deepcopy(model)
    model, _ = accelerator.prepare(model, adamw(model))
    accelerator.backward(loss_of(model, 0))
    plain(torch.randn(6, 32, generator=torch.Generator().manual_seed(0)).chunk(ranks)[0])
    torch.testing.assert_close([each.cpu() for each in model.buffers()], list(plain.buffers()))


def a_kept_state_dict_follows_writes_and_its_copy_does_not():
    model = stack().requires_grad_(False).to(device)
    kept = model.state_dict()
    copied = copy.deepcopy(kept)
    before = kept["0.weight"].cpu().clone()
    model[0].weight.data.mul_(2)
    assert torch.equal(kept["0.weight"].cpu(), 2 * before)
    assert torch.equal(copied["0.weight"].add_(kept["0.weight"]).cpu(), 3 * before)


def tying_by_data_is_refused():
    model = stack()
    accelerator.prepare(model, adamw(model))
    with pytest.raises(dt_runtime.InputError, match="register one parameter under both names"):
        model[0].weight.data = model[2].weight.data


def a_wrapper_that_skips_the_optimizers_constructor():
    class Halving(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}

        @torch.no_grad()
        def step(self, closure=None):
            self.inner.step(closure)
            self.param_groups[0]["params"][0].mul_(0.5)

        def zero_grad(self, set_to_none=True):
            self.inner.zero_grad(set_to_none)

    train_both(lambda model: Halving(torch.optim.SGD(model.parameters(), 0.1)))


warnings.simplefilter("error", UserWarning)
outcomes = {}
for name in sys.argv[2:]:
    try:
        globals()[name]()
        outcomes[name] = ""
    except (Exception, pytest.fail.Exception):
        outcomes[name] = traceback.format_exc()
        if ranks > 1:  # The others would be out of step.
            raise
    accelerator.free_memory()
if accelerator.is_main_process:
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
