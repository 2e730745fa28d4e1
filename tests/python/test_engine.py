"""dt_runtime.Engine, the package around it, and the manual's examples."""

import json
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_manuals_example_learns(dt_launch, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(example)
    done = dt_launch("--device", "sim", "--mixed_precision", "bf16", "train.py", ranks=2, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)", done.stdout, re.MULTILINE)]
    assert losses[-1] < losses[0] / 10
    assert (tmp_path / "student.safetensors").stat().st_size > 1000


def test_the_engine_beside_plain_torch(python, tmp_path):
    python(Path(__file__).with_name("scripts") / "engine.py", tmp_path)


def test_adafactor_and_prodigy_match_their_references_in_any_layout(python, tmp_path):
    for ranks in (2, 1):
        python(Path(__file__).with_name("scripts") / "rules.py", tmp_path, 2, ranks=ranks)


def test_the_stubs_describe_the_extension(python, package):
    check = """if True:
        import ast, pathlib, dt_runtime._C as C
        def described(body): return {node.name if hasattr(node, "name") else node.target.id for node in body
                                     if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)}
        def public(names): return {name for name in names if not name.startswith("_")}
        tree = ast.parse(pathlib.Path(C.__file__).with_name("_C.pyi").read_text())
        assert public(described(tree.body)) == public(dir(C))
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                assert public(described(node.body)) == public(vars(getattr(C, node.name))), node.name
    """
    python("-c", check)


def test_another_torch_is_refused_at_import(python, package, tmp_path):
    copy = shutil.copytree(package / "dt_runtime", tmp_path / "dt_runtime", ignore=shutil.ignore_patterns("*.so"))
    (copy / "build.json").write_text(json.dumps({"dt": "0.1.0", "torch": "2.11.0+cpu"}))
    done = python("-c", "import dt_runtime", PYTHONPATH=str(tmp_path), status=1)
    assert "ImportError: dt_runtime was built for torch 2.11.0+cpu, but this is torch 2." in done.stderr
