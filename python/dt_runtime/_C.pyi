"""The C++ API, whose headers say more. Every rank makes the collective calls, in the same order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias, overload

import torch

_Path: TypeAlias = str | PathLike[str]
_Model: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]
_Offload: TypeAlias = Literal["auto", "none", "cpu", "nvme"]
_State: TypeAlias = Literal["fp32", "8bit", "8bit_sr", "fp32_sr"]

class InputError(ValueError):
    """A setting, file or argument that must change. The message names the cause and the remedy."""

class DamagedCheckpoint(InputError):
    """A checkpoint's file is missing or not as it was written. An older checkpoint may be sound."""

class NonFiniteGradient(RuntimeError):
    """So many steps in a row were skipped that going on is useless."""

class Config:
    """Settings, named and spelt as dt_launch's flags: `Config(zero_stage=3, device_memory="8GiB")`."""

    def __init__(self, **settings: object) -> None: ...
    @staticmethod
    def from_environment(**settings: object) -> Config:
        """What dt_launch was told, overridden by the `settings` that are not None."""
    @property
    def zero_stage(self) -> int | None: ...
    @property
    def offload_optimizer_device(self) -> _Offload: ...
    @property
    def offload_param_device(self) -> _Offload: ...
    @property
    def offload_activation_device(self) -> _Offload: ...
    @property
    def mixed_precision(self) -> Literal["no", "fp16", "bf16"]: ...
    @property
    def gradient_accumulation_steps(self) -> int: ...
    @property
    def device(self) -> Literal["auto", "cuda", "cpu", "sim"]: ...
    @property
    def device_memory(self) -> int | None: ...
    @property
    def host_memory(self) -> int | None: ...
    @property
    def weight_cache(self) -> int | None: ...
    @property
    def bucket_size(self) -> int | None: ...
    @property
    def trace(self) -> str: ...
    @property
    def nvme_path(self) -> str: ...
    @property
    def frozen_host_memory(self) -> int | None: ...
    @property
    def optimizer_host_memory(self) -> int | None: ...
    @property
    def device_update_share(self) -> float | None: ...
    @property
    def gradient_queue(self) -> int | None: ...
    @property
    def update_in_backward(self) -> bool: ...
    @property
    def card(self) -> str: ...
    @property
    def stall_timeout(self) -> int: ...
    @property
    def deterministic(self) -> bool: ...

class Weights:
    """Named tensors, each read when it is asked for. `dict(weights)` reads them all."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None: ...
    @staticmethod
    def open(path: _Path) -> Weights:
        """A safetensors file, or the shards that its index lists."""
    def save(self, path: _Path, *, metadata: Mapping[str, str] = ..., max_shard_size: int = ...) -> None: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    def _origin(self, name: str) -> bytes: ...
    def keys(self) -> list[str]: ...
    def __contains__(self, name: str, /) -> bool: ...
    def __getitem__(self, name: str, /) -> torch.Tensor: ...

class OptimizerOptions:
    """The settings of a group of parameters, and how its state is stored. The defaults are torch.optim.AdamW's."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    @property
    def state(self) -> _State: ...
    @property
    def rule(self) -> str: ...
    def __init__(
        self,
        *,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        state: _State = "fp32",
        rule: str = "adamw",
    ) -> None: ...

AdamW: TypeAlias = OptimizerOptions

class Adafactor(OptimizerOptions):
    """transformers' Adafactor with `scale_parameter=False` and `relative_step=False`."""

    def __init__(
        self, *, lr: float = 1e-3, eps: float = 1e-30, state: _State = "fp32", weight_decay: float = 0
    ) -> None: ...

class Prodigy(OptimizerOptions):
    """prodigyopt's Prodigy. Groups may differ only in `eps` and `weight_decay`, and by an `lr` of 0, which freezes."""

    def __init__(
        self,
        *,
        lr: float = 1,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0,
        beta3: float | None = None,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1,
    ) -> None: ...

class ParameterGroup:
    def __init__(self, parameters: Iterable[torch.Tensor], options: OptimizerOptions) -> None: ...

class TrainedModel:
    def __init__(
        self,
        module: _Model,
        *,
        weights: Weights | None = None,
        dtype: torch.dtype | None = None,
        store_as_fp8: bool = False,
        guard_addresses: bool = True,
    ) -> None: ...

class StepResult:
    @property
    def grad_norm(self) -> float:
        """Over all groups and ranks, before the optimizer's own clipping."""
    @property
    def skipped(self) -> bool:
        """The gradient was not finite, so no weight changed."""

class Optimizer:
    def step(self) -> StepResult | None:
        """Collective. Call it after each backward: it updates once `gradient_accumulation_steps` have come."""
    def step_now(self) -> StepResult | None:
        """Collective. Updates with however many micro-batches there are."""
    def zero_grad(self) -> None:
        """Discards gathered gradients. A step does so itself."""
    def set_max_grad_norm(self, max_norm: float | None) -> None: ...
    @property
    def group_count(self) -> int: ...
    def options(self, group: int = 0) -> OptimizerOptions:
        """A copy of a group's settings."""
    def set_options(self, options: OptimizerOptions, group: int = 0) -> None: ...

class MemoryReport:
    """This rank's bytes, by purpose."""

    @property
    def device(self) -> dict[str, int]: ...
    @property
    def host(self) -> dict[str, int]: ...
    @property
    def disk(self) -> dict[str, int]: ...
    @property
    def peak_device_bytes(self) -> int | None:
        """Since the last report, activations included. None on the CPU."""

class Engine:
    """Gives each parameter a home, and brings it to the device while an operator needs it."""

    def __init__(self, config: Config | None = None) -> None:
        """Collective. Without a config, it takes dt_launch's."""
    def close(self) -> None:
        """Collective. Frees everything; the models' parameters are then empty."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        """Closes the engine. After an exception it does not wait for the other ranks, whose next wait fails."""
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype:
        """The type of `mixed_precision`, which models compute in and expect of their inputs."""
    @property
    def config(self) -> Config: ...
    @property
    def loss_scale(self) -> float: ...
    def manage(
        self,
        module: _Model,
        *,
        weights: Weights | None = None,
        dtype: torch.dtype | None = None,
        store_as_fp8: bool = False,
        alone: bool = False,
        guard_addresses: bool = True,
    ) -> None:
        """Collective, unless `alone`. Takes over a frozen model."""
    @overload
    def prepare(
        self,
        module: _Model,
        adamw: OptimizerOptions,
        *,
        weights: Weights | None = None,
        dtype: torch.dtype | None = None,
        store_as_fp8: bool = False,
    ) -> Optimizer:
        """Collective. Takes over a model, and trains the parameters that require gradients."""
    @overload
    def prepare(self, models: Sequence[TrainedModel], groups: Sequence[ParameterGroup]) -> Optimizer:
        """Collective. Several models under one gradient norm. Parameters in no group are frozen."""
    def release(self, module: _Model) -> None:
        """Collective, unless it was managed alone. Frees what one call of manage or prepare took over."""
    def backward(self, loss: torch.Tensor) -> None:
        """Collective. Takes one micro-batch's mean loss. Trained parameters' `.grad` stays None."""
    def clip_grad_norm(self, parameters: Iterable[torch.Tensor], max_norm: float) -> float:
        """Collective, just before a step. Clips whole models' gradients, and returns their norm."""
    def weights(self, module: _Model, dtype: torch.dtype | None = None) -> Weights:
        """A model's parameters and buffers, by default in fp32. One rank may read or save them alone."""
    def all_reduce(self, values: Sequence[float], reduction: Literal["sum", "mean", "max"]) -> list[float]:
        """Collective."""
    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective. The ranks' tensors, stacked."""
    def barrier(self) -> None: ...
    def trim(self) -> None:
        """Frees the device's cache of weights until the next step. Call it before validating."""
    def memory(self) -> MemoryReport: ...

class PendingCheckpoint:
    def ready(self) -> bool: ...
    def wait(self) -> None: ...

def save_checkpoint(
    engine: Engine,
    folder: _Path,
    *,
    shared: Mapping[str, bytes] = ...,
    own: Mapping[str, bytes] = ...,
    replaces: Sequence[_Path] = (),
    joins: bool = False,
) -> PendingCheckpoint:
    """Collective. Starts to save the engine's optimizers and trained weights. Dropping the result waits."""

class Checkpoint:
    @staticmethod
    def open(folder: _Path, engine: Engine | None = None) -> Checkpoint:
        """Checks every byte. With an engine it is collective, and the ranks share that work."""
    @property
    def world_size(self) -> int: ...
    @property
    def shared(self) -> dict[str, bytes]: ...
    def own(self, rank: int) -> dict[str, bytes]: ...
    def weights(self, optimizer: int = 0, model: int = 0) -> Weights: ...
    def restore(self, engine: Engine) -> None:
        """Collective. The engine must have prepared the same models, on any number of ranks."""

class BuildEmpty:
    """Modules that are built in this context skip their random initialisation, and those parameters hold no memory."""

    def __init__(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class ResidentGuard:
    """Keeps a managed parameter on the device, for code that takes its `data_ptr()`."""

    def __init__(self, tensor: torch.Tensor, /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def is_paged(tensor: torch.Tensor) -> bool:
    """Whether it is a managed parameter, its gradient or its optimizer state, or a view of one."""

def report_progress() -> None:
    """Says that this rank has not stalled, in long work that the other ranks wait for."""

def _run(body: Callable[[], tuple[int, str] | None], /) -> int: ...
def _default_generator(device: torch.device, /) -> torch.Generator: ...
def _engines_made() -> int: ...

# dt/interop.h documents the rest.
def _expose(optimizer: Optimizer, /) -> None: ...
def _backward(
    engine: Engine,
    roots: Sequence[torch.Tensor],
    run: Callable[[], object],
    loss_scale: float,
    complete: bool,
    tentative: bool,
    /,
) -> bool: ...
def _step(
    optimizer: Optimizer, groups: Sequence[AdamW], parameters: Sequence[tuple[torch.Tensor, int, int]], /
) -> StepResult: ...
def _state_of(optimizer: Optimizer, parameter: torch.Tensor, /) -> dict[str, torch.Tensor]: ...
def _steps_of(optimizer: Optimizer, parameter: torch.Tensor, /) -> int: ...
def _assign(optimizer: Optimizer, parameter: torch.Tensor, values: torch.Tensor, /) -> None: ...
def _keep_values(tensor: torch.Tensor, /) -> None: ...
def _begin_lockstep(engine: Engine, /) -> None: ...
def _end_lockstep(engine: Engine, settles: bool, /) -> None: ...
def _page_out(engine: Engine, tensor: torch.Tensor, /) -> None: ...
def _set_loss_scale(engine: Engine, scale: float, /) -> None: ...
def _simulate_cuda(config: Config) -> bool: ...
def _see_phase(engine: Engine, name: str) -> None: ...
def _see_step(engine: Engine) -> None: ...
def _wait_for_autograd(device: torch.device) -> None: ...
def _end_dry_run(engine: Engine) -> tuple[bool, str]: ...
def _in_files(tensors: dict[str, torch.Tensor]) -> Weights: ...
def _map_again(found: Weights, name: str) -> torch.Tensor | None: ...
def _lazy_copy(original: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor: ...
def _original_of(tensor: torch.Tensor) -> torch.Tensor | None: ...
def _has_home(tensor: torch.Tensor) -> bool: ...
def _writes_to(tensor: torch.Tensor) -> int: ...
def _storage_id(tensor: torch.Tensor) -> int: ...
def _storage_users(tensor: torch.Tensor) -> int: ...
def _weak_storage(tensor: torch.Tensor) -> int: ...
def _owns_memory(tensor: torch.Tensor) -> bool: ...
def _is_sole_owner(tensor: torch.Tensor) -> bool: ...
def _is_upload_or_copy_of_paged(source: object, copy: object) -> bool: ...
def _loose_bytes(engine: Engine) -> int: ...
def _drop_weight_cache() -> bool: ...
def _call_resident(read: list[torch.Tensor], written: list[torch.Tensor], kernel: Callable[[], Any]) -> Any: ...
def _call_with_paging(code: Callable[[], Any]) -> Any: ...

class _SavedTensor:
    def get(self) -> torch.Tensor: ...

def _save_for_backward(engine: Engine, tensor: torch.Tensor) -> _SavedTensor: ...
