"""Gives paged tensors an address for kernels that are no operators: Inductor's, Triton's and those of a Function.

Each launch holds only its own tensors, so a compiled model may be as large as any other.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import session
from dt_runtime._torch.wrapping import Function, after_import, hide_from_compiler, wrap

# Their functions use operators alone, and some of them are given a whole model's weights.
_USING_OPERATORS = ("torch.", "bitsandbytes.", "torchao.", "optimum.")


def _launch(kernel: Function, named: Iterable[tuple[object, object]], written: Collection[object]) -> Any:
    paged = [(name, value) for name, value in named if isinstance(value, torch.Tensor) and _C.is_paged(value)]
    if not paged:
        return kernel()
    read = [value for name, value in paged if name not in written]
    return _C._call_resident(read, [value for name, value in paged if name in written], kernel)


def _names_in(node: ast.AST) -> set[str]:
    """Those that may flow into the node's value as pointers, which what is loaded through one does not."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("load"):
        return set()
    if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
        return set()
    own = {node.id} if isinstance(node, ast.Name) else set()
    return own.union(*map(_names_in, ast.iter_child_nodes(node)))


@functools.cache
def written_by(source: str) -> frozenset[str]:
    """The names through which a Triton kernel may store. Any that it passes to another function counts."""
    nodes = list(ast.walk(ast.parse(source)))
    names: set[str] = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        callee = ast.unparse(call.func)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if "store" in callee or "atomic" in callee:
            pointers = call.args[:1] or arguments
            names = names.union(*map(_names_in, pointers if callee.startswith("tl.") else [call.func]))
        elif isinstance(call.func, ast.Name):
            names = names.union(*map(_names_in, arguments))
    flows = [
        (
            set().union(*map(_names_in, node.targets if isinstance(node, ast.Assign) else [node.target])),
            _names_in(node.value),
        )
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None
    ]
    while more := set().union(*(sources for targets, sources in flows if targets & names)) - names:
        names |= more
    return frozenset(names)


@functools.cache
def _written_by_function(function: Function) -> frozenset[str]:
    return written_by(textwrap.dedent(inspect.getsource(function)))


def _run_triton(original: Function, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    named = [*zip(kernel.arg_names, args, strict=False), *kwargs.items()]
    if not any(isinstance(value, torch.Tensor) and _C.is_paged(value) for _, value in named):
        return original(kernel, *args, **kwargs)
    return _launch(lambda: original(kernel, *args, **kwargs), named, _written_by_function(kernel.fn))


def _run_inductors_triton(original: Function, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    named = zip(kernel.triton_meta["signature"], args, strict=False)
    return _launch(lambda: original(kernel, *args, **kwargs), named, kernel.mutated_arg_names)


def _load_inductors_cpp(original: Function, compiler: object, types: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

    written = {index for index, kind in enumerate(types) if not kind.startswith("const")}

    def resident(kernel: Function) -> Function:
        return lambda *values: _launch(lambda: kernel(*values), enumerate(values), written)

    loaded = original(compiler, types, *args, **kwargs)
    return LambdaFuture(lambda: resident(loaded.result())) if isinstance(loaded, CodeCacheFuture) else resident(loaded)


def _compile(original: Function, backend: Any, *args: Any, **kwargs: Any) -> Any:
    from torch._inductor import config

    if running := session.current():
        if backend.config.get("cpp_wrapper", config.cpp_wrapper):
            raise _C.InputError(
                "Inductor's cpp_wrapper launches kernels where dt cannot bring their weights. Turn it off."
            )
        if backend.config.get("triton.cudagraphs", config.triton.cudagraphs):
            running.say_once("CUDA graphs are left out of torch.compile, since paged weights have no fixed address.")
            backend.config["triton.cudagraphs"] = False
    return original(backend, *args, **kwargs)


def _apply_function(original: Function, kind: type, *args: Any, **kwargs: Any) -> Any:
    """A function of a script's own may call an extension, in forward and in backward."""
    given = () if kind.__module__.startswith(_USING_OPERATORS) else (*args, *kwargs.values())
    paged = [each for each in given if isinstance(each, torch.Tensor) and _C.is_paged(each)]
    if not paged:
        return original(*args, **kwargs)
    try:
        result = _C._call_resident(paged, [], lambda: original(*args, **kwargs))
    except torch.OutOfMemoryError:
        if not _C._drop_weight_cache():  # It could not give way while it had these tensors.
            raise
        result = _C._call_resident(paged, [], lambda: original(*args, **kwargs))
    for output in result if isinstance(result, tuple) else (result,):
        if isinstance(node := getattr(output, "grad_fn", None), torch.autograd.function.BackwardCFunction):
            vars(node)["_paged_by_dt"] = paged
    return result


def _run_backward(original: Function, node: object, *args: Any) -> Any:
    paged = vars(node).get("_paged_by_dt")
    if paged is None:
        return original(node, *args)
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        del vars(node)["_paged_by_dt"]
    return _C._call_resident(paged, [], lambda: original(node, *args))


def _patch(kind: str, name: str, replacement: Function, module: ModuleType) -> None:
    wrap(getattr(module, kind), name, replacement)


def install() -> None:
    for module, kind, name, replacement in (
        ("triton.runtime.jit", "JITFunction", "run", _run_triton),
        ("triton.runtime.interpreter", "InterpretedFunction", "run", _run_triton),
        ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run", _run_inductors_triton),
        ("torch._inductor.async_compile", "AsyncCompile", "cpp_pybinding", _load_inductors_cpp),
        ("torch", "_TorchCompileInductorWrapper", "__call__", _compile),
    ):
        after_import(module, functools.partial(_patch, kind, name, replacement))
    own_apply = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return _apply_function(own_apply.__get__(None, kind), kind, *args, **kwargs)

    hide_from_compiler(apply, _apply_function)
    torch.autograd.Function.apply = classmethod(apply)
    wrap(torch.autograd.function.BackwardCFunction, "apply", _run_backward)
