"""Scripts whose models, states and batches outgrow a simulated GPU of 8 MiB, each beside plain torch on the CPU."""

import copy
import gc
import json
import sys
import traceback
from pathlib import Path

import accelerate
import bitsandbytes as bnb
import diffusers
import dt_runtime
import gguf
import pytest
import safetensors.torch
import torch
import torch._dynamo  # The first optimizer would import it, after the freeze below.
import transformers
from diffusers.hooks import apply_layerwise_casting
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from diffusers.training_utils import EMAModel
from torch.utils._python_dispatch import return_and_correct_aliasing

gc.freeze()  # The cases collect garbage often, and each time would walk through all the libraries.
folder = Path(sys.argv[1])
accelerator = accelerate.Accelerator()
engine, device = accelerator.engine, accelerator.device
rank, ranks = accelerator.process_index, accelerator.num_processes
MIB, WIDTH = 1 << 20, 256
# Without it, dt would stop the first reference's step for having taken nothing over.
anything = torch.nn.Sequential(torch.nn.Linear(1, 1)).to(device)


def stack(depth=48, layer=torch.nn.Linear):
    """It has 12 MiB."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(f for _ in range(depth) for f in (layer(WIDTH, WIDTH), torch.nn.Tanh())))
    for each in model[::2]:
        torch.nn.init.normal_(each.weight, std=WIDTH**-0.5)
    return model


def rows(count=4, where="cpu"):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count)).to(where)


def held(tier, purpose="frozen weights"):
    return getattr(engine.memory(), tier).get(purpose, 0)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance)


def train(model, optimizer, batches, where, each_step=lambda: None):
    for count in batches:
        model(rows(count, where)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step()


def train_both(batches, each_step=lambda: None):
    plain, model = stack(), stack()
    train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-4), batches, "cpu")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-4))
    train(model, optimizer, batches, device, each_step)
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(actual.detach(), expected.detach())
    return model


class Saved(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, depth=48):
        super().__init__()
        self.layers = stack(depth)

    def forward(self, x):
        return self.layers(x)


def saved(name, make=Saved):
    if rank == 0:
        make().save_pretrained(folder / name)
    accelerator.wait_for_everyone()
    return folder / name


def the_gpu_is_a_cuda_gpu_with_the_cpus_numbers():
    assert device.type == "cuda"
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.5, batch_first=True)
    model.norm2 = torch.nn.RMSNorm(16)
    results = []
    for each, where in ((model, "cpu"), (copy.deepcopy(model).cuda(), device)):
        torch.manual_seed(1)
        x = torch.randn(2, 16, 16, device=where, requires_grad=True)
        results.append((each(x), *torch.autograd.grad(each(x).square().sum(), x), each.eval()(x)))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual.detach(), expected.detach())
    state = torch.cuda.get_rng_state()
    drawn = torch.rand(3, device=device)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(3, device=device), drawn)
    with pytest.raises(RuntimeError, match="same device"):
        drawn + torch.ones(3)


def the_cache_gives_way_to_a_larger_batch():
    caches = []
    train_both([4, 4, 4, 4, 96, 4, 4, 4], lambda: caches.append(held("device", "cached weights")))
    assert caches[3] > 4 * MIB
    assert caches[-1] < caches[3]


def the_cache_gives_way_to_any_allocation():
    model = train_both([4, 4, 4])
    assert held("device", "cached weights") > 4 * MIB
    if rank == 0:
        with torch.no_grad():  # The operator holds weights in the cache when it runs out.
            model.get_submodule("module.0" if ranks > 1 else "0")(torch.ones(2500, WIDTH, device=device))
        assert not held("device", "cached weights")


def saved_activations_go_to_the_host():
    train_both([4, 4, 400, 400])  # They take 19 MiB.
    assert held("host", "activations") > 0


def a_saved_tensor_must_still_not_change():
    x = torch.ones(8, device=device, requires_grad=True).exp()
    loss = x.sum()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert_close(torch.func.grad(torch.sum)(x.detach()), torch.ones(8))


def the_cache_survives_a_model_that_comes_and_goes():
    encoder = Saved.from_pretrained(saved("encoder")).requires_grad_(False)
    expected, caches = encoder(rows()), []

    def encode():
        assert_close(encoder.to(device)(rows(4, device)), expected)
        caches.append(held("device", "cached weights"))
        encoder.to("cpu")

    train_both([4] * 6, encode)
    assert min(caches[-2:]) > 0


def an_average_of_the_weights_is_paged():
    results = []
    for where in ("cpu", device):
        model = stack()
        average = EMAModel(model.parameters(), decay=0.5)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
        if where == device:
            model, optimizer = accelerator.prepare(model, optimizer)
            average.to(device)
        train(model, optimizer, [4] * 4, where, lambda: average.step(model.parameters()))  # noqa: B023
        results.append(average.shadow_params)
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


def tensors_that_outlive_steps_are_paged():
    kept = [torch.full((WIDTH, WIDTH), float(number), device=device) for number in range(8)]
    train_both([4] * 3, lambda: [each.add_(1) for each in kept])
    assert all(map(dt_runtime.is_paged, kept))
    assert [each.mean().item() for each in kept] == list(range(3, 11))


def mapped_weights_stay_in_their_files():
    path = saved("mapped")
    for dtype, options in ((torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"device_map": "cuda"})):
        expected = stack().to(dtype)(rows().to(dtype)).detach()
        before = held("host")
        model = Saved.from_pretrained(path, torch_dtype=dtype, **options).requires_grad_(False).to(device)
        assert held("host") == before
        assert held("disk") > 11 * MIB / ranks
        assert_close(model(rows(4, device).to(dtype)), expected)
        model = accelerator.prepare(model)
        if rank == 0:
            model.cpu().to(device)
        assert held("host") == before
        assert_close(model(rows(4, device).to(dtype)), expected)
        accelerator.free_memory()


def a_cast_model_is_saved_and_changed_like_any_other():
    path = saved("cast")
    model, expected = Saved.from_pretrained(path, torch_dtype=torch.bfloat16), Saved().bfloat16()
    model.save_pretrained(folder / f"again-{rank}")
    again = safetensors.torch.load_file(folder / f"again-{rank}/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(again, expected.state_dict(), rtol=0, atol=0)
    plain = Saved.from_pretrained(path)
    for each, reference in ((model, expected), (plain, Saved())):
        for one in (each, reference):
            one.requires_grad_(False).layers[0].weight.data[-1, -1] += 1  # As fusing a LoRA does.
            one.float()
        each.to(device).layers[2].weight.mul_(2)
        reference.layers[2].weight.mul_(2)
        assert_close(each.cpu().to(device)(rows(4, device)), reference(rows()))


def moves_and_casts_of_mapped_weights_are_copies():
    def load(state):
        model = stack(2)
        model.load_state_dict(state, assign=True)
        return model.requires_grad_(False)

    path, expected = folder / "small.pt", stack(2)[0].weight.detach()
    torch.save(stack(2).state_dict(), path)
    state = torch.load(path, mmap=True)
    moved, cast, changed, turned = (
        load(state).to(device),
        load(state).double(),
        load(state).double(),
        load(state).to(device),
    )
    older = turned.state_dict()
    turned[0].weight.data = turned[0].weight.data.t()
    torch.save(moved.state_dict(), path)
    moved.cpu()[0].weight.mul_(3)
    assert torch.equal(state["0.weight"], expected)
    state["0.weight"].zero_()
    changed[0].weight.detach().numpy()[:] = 1
    assert torch.equal(cast[0].weight, expected.double())
    assert torch.equal(changed[0].weight, torch.ones_like(expected).double())
    assert torch.equal(turned.cpu()[0].weight, expected.t())
    assert torch.equal(older["0.weight"].cpu(), expected)
    assert torch.equal(torch.load(path)["0.weight"], expected)


def a_trained_model_is_cast_with_its_gradients():
    model = train_both([4])
    model(rows(4, device)).sum().backward()
    assert {parameter.grad.dtype for parameter in model.bfloat16().parameters()} == {torch.bfloat16}


def transformers_loads_past_the_gpu():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 64}
    path = saved(
        "clip", lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, bos_token_id=0, eos_token_id=1))
    )
    tokens = torch.arange(8)[None]
    expected = transformers.CLIPTextModel.from_pretrained(path)(tokens)[0].detach()
    model = transformers.CLIPTextModel.from_pretrained(path, device_map="cuda").train()
    assert_close(model(tokens.to(device))[0].detach(), expected)


def deleting_a_model_frees_it():
    before = held("host")
    model = stack().requires_grad_(False).to(device)
    weight = model[0].weight
    del model
    torch.cuda.empty_cache()
    assert_close(weight, stack()[0].weight.detach())
    del weight
    torch.cuda.empty_cache()
    assert held("host") == before


class Halves(torch.Tensor):
    """A subclass of torchao's kind, which keeps its bytes in inner tensors."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Halves(**parts)

    @classmethod
    def __torch_dispatch__(cls, func, _types, args, kwargs):
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            parts = (
                func(part, **{"device": kwargs["device"]} if kwargs else {}) for part in (args[0].codes, args[0].scale)
            )
            return return_and_correct_aliasing(func, args, kwargs, Halves(*parts))
        return func(*(each.codes * each.scale if isinstance(each, cls) else each for each in args), **kwargs)


def with_weights(make_layer, depth):
    model = stack(depth).requires_grad_(False)
    for index in range(0, len(model), 2):
        model[index] = make_layer(model[index])
    return model.requires_grad_(False)


def subclassed(layer):
    layer.weight = torch.nn.Parameter(Halves(layer.weight.mul(512).half(), torch.full((WIDTH, 1), 1 / 512)), False)
    return layer


def nf4(layer):
    quantised = bnb.nn.Linear4bit(
        WIDTH, WIDTH, quant_type="nf4", compute_dtype=torch.float32, compress_statistics=False
    )
    quantised.load_state_dict(layer.state_dict())
    return quantised


def int8(layer):
    quantised = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    quantised.load_state_dict(layer.state_dict())
    return quantised


def q8(layer):
    kind, quantised = gguf.GGMLQuantizationType.Q8_0, GGUFLinear(WIDTH, WIDTH, True, torch.float32)
    quantised.weight = GGUFParameter(torch.from_numpy(gguf.quantize(layer.weight.numpy(), kind)), quant_type=kind)
    quantised.bias = layer.bias
    return quantised


def assert_paged_like_plain(make, tolerance=1e-4):
    results = []
    for where in ("cpu", device):
        x = rows(4, where).requires_grad_()
        y = make().to(where).train()(x)
        results.append((y.detach(), *torch.autograd.grad(y.square().sum(), x)))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)


def a_subclass_is_paged_through_its_inner_tensors():
    assert_paged_like_plain(lambda: with_weights(subclassed, 72))


def nf4_is_paged():
    assert_paged_like_plain(lambda: with_weights(nf4, 260))


def int8_is_paged():
    """bitsandbytes rounds otherwise on the CPU, so the reference is one layer that stays on the GPU."""
    layer = stack(1)[0]
    resident, model = int8(layer).requires_grad_(False), with_weights(lambda _: int8(layer), 130).to(device)
    resident.weight, resident.bias.data = resident.weight.to(device), resident.bias.to(device)
    assert not dt_runtime.is_paged(resident.weight)
    assert torch.equal(model(rows(4, device)), torch.nn.Sequential(*[resident, torch.nn.Tanh()] * 130)(rows(4, device)))


def gguf_is_paged():
    assert_paged_like_plain(lambda: with_weights(q8, 130))


def float8_is_paged_and_cast_layer_by_layer():
    def make():
        model = stack(140).requires_grad_(False)
        apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, None)
        return model

    assert_paged_like_plain(make)


def torchao_and_quanto_are_paged():
    from optimum import quanto
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def by_torchao():
        model = stack(140).requires_grad_(False)
        quantize_(model, Int8WeightOnlyConfig())
        return model

    def by_quanto():
        model = stack(140).requires_grad_(False)
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
        return model

    for make in (by_torchao, by_quanto):
        with torch.no_grad():
            assert_close(make().to(device)(rows(4, device)), make()(rows()), 1e-4)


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
    accelerator.prepare(torch.nn.Identity())  # The ranks free what they shared at their next such call.
if accelerator.is_main_process:
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
