"""accelerate's flags and YAML, and DeepSpeed's JSON. The installed accelerate is the reference for its names."""

import dataclasses
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np"]

# What `accelerate config` writes whatever the answers.
STOCK = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "distributed_type": "NO",
    "downcast_bf16": "no",
    "enable_cpu_affinity": False,
    "gpu_ids": "all",
    "machine_rank": 0,
    "main_training_function": "main",
    "mixed_precision": "no",
    "num_machines": 1,
    "num_processes": 1,
    "rdzv_backend": "static",
    "same_network": True,
    "tpu_env": [],
    "tpu_use_cluster": False,
    "tpu_use_sudo": False,
}

ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
    },
    "steps_per_print": 2000,
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
    "train_micro_batch_size_per_gpu": "auto",
}


@dataclasses.dataclass
class Launch:
    ranks: list
    stderr: str

    @property
    def given(self):
        assert all(rank["given"] == self.ranks[0]["given"] for rank in self.ranks)
        return self.ranks[0]["given"]

    @property
    def notes(self):
        return [line for line in self.stderr.splitlines() if line.startswith("note: ")]


def write(path, content, dump):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else dump(content).encode())
    return path


@pytest.fixture
def launch(programs, tmp_path):
    """Runs the probe in an empty folder. `config` and `deepspeed` are a file's settings, or its bytes."""

    def run(words="probe", config=None, deepspeed=None, status=0, mpirun=None, **variables):
        command = [*([*MPIRUN, str(mpirun)] if mpirun else []), programs / "launch_probe"]
        if config is not None:
            command += ["--config_file", write(tmp_path / "a.yaml", config, yaml.safe_dump).name]
        if deepspeed is not None:
            command += ["--deepspeed_config_file", write(tmp_path / "ds.json", deepspeed, json.dumps).name]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("DT_", "CUDA_"))}
        command += words.split()
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True, timeout=120, check=False
        )
        assert done.returncode == status, done.stderr
        return Launch([json.loads(line) for line in done.stdout.splitlines()], done.stderr)

    return run


def test_every_flag_of_accelerate_launch_is_known_with_its_number_of_values(programs):
    from accelerate.commands.launch import launch_command_parser

    words = []
    for action in launch_command_parser()._actions:
        for flag in set(action.option_strings) - {"-h", "--help", "-m", "--module"}:  # The last two take no probe.
            words += [flag] if action.nargs == 0 else [flag, "1"]
    assert len(words) > 200
    # Flags are split before any is judged, so only a clean split reaches the program's name.
    assert "--output_dir" in subprocess.check_output([programs / "launch_probe", *words, "probe", "--help"], text=True)


def test_no_flag_of_accelerate_launch_passes_in_silence(launch):
    from accelerate.commands.launch import launch_command_parser

    # Other tests show that these work or are refused.
    elsewhere = re.compile(
        r"help|config_file|cpu|multi_gpu|tpu(_cluster)?|mixed_precision|num_\w+|use_(fsdp|megatron_lm)|gpu_ids|module"
        r"|mpirun_hostfile|zero_stage|offload_\w+_device|gradient_\w+|deepspeed_config_file|parallelism_config_[tcs]p_size"
        r"|fsdp_(version|offload_params|sharding_strategy|reshard_after_forward|activation_checkpointing)"
    )
    flags = {}
    for action in launch_command_parser()._actions:
        name = next((flag[2:] for flag in action.option_strings if flag.startswith("--")), "help")
        if not elsewhere.fullmatch(name):
            flags[f"--{name}"] = "" if action.nargs == 0 else "=hush"
    (note,) = launch(" ".join(flag + value for flag, value in flags.items()) + " probe").notes
    assert set(re.findall(r"--\w+", note)) == set(flags)
    assert "hush" not in note


def test_every_key_that_accelerate_config_writes_is_known(launch):
    from accelerate.commands.config import cluster
    from accelerate.commands.config.config_args import ClusterConfig, SageMakerConfig

    # A null is checked for its key alone. The questionnaire's own source names the keys of the blocks.
    config = {field.name: None for kind in (ClusterConfig, SageMakerConfig) for field in dataclasses.fields(kind)}
    prefix = ""
    for new_prefix, block, prefixed, key in re.findall(
        r'prefix = "(\w+)"|(\w+_config)\[(prefix \+ )?"(\w+)"\]', inspect.getsource(cluster)
    ):
        prefix = new_prefix or prefix
        if block:
            config[block] = {**(config[block] or {}), (prefix if prefixed else "") + key: None}
    assert sum(map(len, filter(None, config.values()))) > 50
    assert launch(config=config).given == {}


def test_a_stock_config_works_and_takes_two_lines(launch):
    config = STOCK | {"distributed_type": "MULTI_GPU", "gpu_ids": "1,2", "mixed_precision": "fp16", "num_processes": 2}
    run = launch(config=config)
    assert (len(run.ranks), run.given) == (2, {"gpus": "1,2", "mixed_precision": "fp16"})
    assert run.notes == [
        "note: a.yaml gives --num_processes 2 --gpu_ids 1,2 --mixed_precision fp16.",
        (
            "note: not needed in that file: main_training_function (for TPUs); "
            "rdzv_backend, same_network (ranks meet through MPI)."
        ),
    ]


@pytest.mark.parametrize(
    "variables",
    [{"HF_HOME": "~/hf", "XDG_CACHE_HOME": "~/x"}, {"XDG_CACHE_HOME": "~/x"}, {}],
    ids=["hf", "xdg", "home"],
)
def test_the_default_config_is_found_where_accelerate_looks(launch, tmp_path, monkeypatch, variables):
    import accelerate.commands.config.config_args as reference

    monkeypatch.delenv("HF_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, value in {"HOME": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    # It finds the path as it is imported, so it is run afresh.
    monkeypatch.delitem(sys.modules, reference.__name__)
    path = Path(runpy.run_module(reference.__name__)["default_config_file"])
    assert path.is_relative_to(tmp_path)
    path.parent.mkdir(parents=True)
    # As `accelerate config default` does, which writes JSON under this name.
    reference.ClusterConfig("LOCAL_MACHINE", "NO", "bf16", False, False, num_processes=1).to_json_file(path)
    run = launch()
    assert run.given == {"mixed_precision": "bf16"}
    assert run.stderr.count(str(path)) == 1


def test_a_default_config_can_be_left_out(launch, tmp_path):
    write(tmp_path / "accelerate" / "default_config.yaml", STOCK | {"distributed_type": "XLA"}, yaml.safe_dump)
    home = {"HF_HOME": str(tmp_path)}
    assert "--config_file /dev/null" in launch(status=2, **home).stderr
    assert launch("--config_file /dev/null probe", **home).notes == []
    assert launch("--cpu probe", **home).given == {"device": "cpu"}
    assert launch(config=STOCK, **home).given == {"mixed_precision": "no"}


def test_flags_beat_variables_which_beat_json_which_beats_yaml(launch):
    block = {"zero_stage": 0, "offload_param_device": "cpu", "gradient_accumulation_steps": 2, "gradient_clipping": 3}
    run = launch(
        "--mixed-precision bf16 probe --max_grad_norm 0.5",
        config=STOCK | {"distributed_type": "DEEPSPEED", "mixed_precision": "fp8", "deepspeed_config": block},
        deepspeed={
            "zero_optimization": {"stage": 1, "offload_param": {"device": "auto"}},
            "gradient_accumulation_steps": 4,
        },
        DT_GRADIENT_ACCUMULATION_STEPS="8",
        DT_MIXED_PRECISION="fp16",
    )
    assert run.given == {
        "mixed_precision": "bf16",
        "max_grad_norm": "0.5",
        "gradient_accumulation_steps": "8",
        "zero_stage": "1",
        "offload_param_device": "cpu",
    }
    assert "note: ds.json gives --zero_stage 1; overruled: --gradient_accumulation_steps 4." in run.notes


def fsdp(**keys):
    return {"distributed_type": "FSDP", "num_processes": 1, "fsdp_config": {f"fsdp_{k}": v for k, v in keys.items()}}


OFFLOADED = {"offload_optimizer_device": "cpu", "offload_param_device": "cpu"}


@pytest.mark.parametrize(
    ("flags", "config", "given"),
    [
        (
            "--use_deepspeed --zero_stage=2 --gradient_accumulation_steps=1 --offload_param_device=cpu "
            "--offload_optimizer_device=cpu --num_processes=1 --gradient_clipping=0.7",
            None,
            OFFLOADED | {"zero_stage": "2", "gradient_accumulation_steps": "1", "max_grad_norm": "0.7"},
        ),
        ("--use_fsdp --num_processes=1", None, {"zero_stage": "3"}),
        ("--use_fsdp --num_processes=1 --fsdp_sharding_strategy=NO_SHARD", None, {"zero_stage": "0"}),
        ("", fsdp(sharding_strategy=2, offload_params=True), OFFLOADED | {"zero_stage": "2"}),
        ("", fsdp(version=2, reshard_after_forward=False, sharding_strategy="FULL_SHARD"), {"zero_stage": "2"}),
        ("", fsdp(activation_checkpointing=True), {"zero_stage": "3", "gradient_checkpointing": "given"}),
        ("--multi_gpu", fsdp(offload_params=True), {}),
        ("", {"distributed_type": "NO", "num_processes": 4, "fp16": True}, {"mixed_precision": "fp16"}),
        ("", {"distributed_type": "NO", "use_cpu": True, "gpu_ids": [0, 3]}, {"device": "cpu", "gpus": "0,3"}),
        ("--gpu_ids=all", {"distributed_type": "NO", "gpu_ids": 1}, {}),
    ],
)
def test_accelerates_settings_become_dts(launch, flags, config, given):
    run = launch(f"{flags} probe", config=config)
    assert (len(run.ranks), run.given) == (1, given)


def test_gpu_ids_and_the_users_variable(launch):
    run = launch("--multi_gpu --gpu_ids 2,5 probe", CUDA_VISIBLE_DEVICES="7")
    assert (len(run.ranks), run.given) == (2, {"gpus": "2,5"})
    run = launch(config=STOCK | {"gpu_ids": "2"}, CUDA_VISIBLE_DEVICES="7")
    assert run.given["gpus"] == "7"
    assert "overruled: --gpu_ids 2" in run.stderr


def test_threads_can_be_chosen(launch):
    assert launch("--num_cpu_threads_per_process 1 probe", OMP_NUM_THREADS="2").ranks[0]["threads"] == 1


def test_a_files_nvme_path_counts_only_for_a_device_that_is_nvme(launch):
    offloads = {"offload_optimizer_device": "cpu", "offload_optimizer_nvme_path": "/unused"}
    offloads |= {"offload_param_device": "nvme", "offload_param_nvme_path": "/fast"}
    run = launch(config={"distributed_type": "DEEPSPEED", "num_processes": 1, "deepspeed_config": offloads})
    assert (run.given["offload_param_device"], run.given["nvme_path"]) == ("nvme", "/fast")
    assert "offload_optimizer_nvme_path (its device is not nvme)" in run.stderr

    both = {f"offload_{part}": {"device": "nvme", "nvme_path": f"/{part}"} for part in ("optimizer", "param")}
    run = launch(deepspeed={"zero_optimization": both})
    assert run.given["nvme_path"] == "/optimizer"
    assert "nvme_path (dt keeps all state in one folder" in run.stderr
    run = launch(
        "--offload_optimizer_device cpu --offload_param_device cpu probe", deepspeed={"zero_optimization": both}
    )
    assert "nvme_path" not in run.given


@pytest.mark.parametrize(("encoding", "folder"), [("shift_jis", "/データ表"), ("windows-1250", "/úložiště")])
def test_config_files_are_read_in_the_text_encoding(launch, encoding, folder):
    config = f"deepspeed_config:\n  offload_param_device: nvme\n  offload_param_nvme_path: {folder}\n"
    deepspeed = '{"zero_optimization":\n{"offload_param":\n{"device": "nvme", "nvme_path": "' + folder + '"}}}'
    for name, file in [("a.yaml", {"config": config}), ("ds.json", {"deepspeed": deepspeed})]:
        encoded = {kind: text.encode(encoding) for kind, text in file.items()}
        assert launch(f"probe --text_encoding {encoding}", **encoded).given["nvme_path"] == folder
        assert re.search(f"{name} .* at line 3.*--text_encoding", launch(**encoded, status=2).stderr)


def test_several_machines_are_mpiruns_job(launch):
    config = STOCK | {"distributed_type": "MULTI_GPU", "num_machines": 2, "num_processes": 16, "machine_rank": 1}
    refusal = launch("--mpirun_hostfile nodes probe", config=config, status=2).stderr
    assert "mpirun -np 16 -N 8 --hostfile nodes dt_launch" in refusal
    run = launch(config=config, mpirun=2)
    assert len(run.ranks) == 2
    assert run.stderr.count("overruled: --num_processes 16") == 1


def test_auto_leaves_values_to_the_flags_and_the_yaml_may_name_the_json(launch, tmp_path):
    write(tmp_path / "configs" / "zero3.json", ALL_AUTO, json.dumps)
    config = {"distributed_type": "DEEPSPEED", "num_processes": 1}
    config["deepspeed_config"] = {"deepspeed_config_file": "zero3.json"}
    write(tmp_path / "configs" / "a.yaml", config, yaml.safe_dump)
    run = launch("--config_file configs/a.yaml probe --learning_rate 0.25")
    assert run.given == {
        "zero_stage": "3",
        "offload_optimizer_device": "cpu",
        "lr_scheduler": "constant_with_warmup",
        "learning_rate": "0.25",
    }
    assert len(run.notes) == 3


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("flags", "deepspeed", "given"),
    [
        ("", {"gradient_clipping": 0.0, "bf16": {"enabled": True}}, {"max_grad_norm": 0, "mixed_precision": "bf16"}),
        (
            "",
            optimizer("Adam", lr=3e-5, betas=[0.8, 0.99], eps=1e-6),
            {
                "learning_rate": 3e-5,
                "adam_beta1": 0.8,
                "adam_beta2": 0.99,
                "adam_epsilon": 1e-6,
                "adam_weight_decay": 0,
            },
        ),
        (
            "",
            optimizer(" adamw ", lr=1, weight_decay=0.1)
            | scheduler("WarmupDecayLR", warmup_max_lr=0.01, warmup_type="linear", total_num_steps=2e3),
            {"learning_rate": 0.01, "adam_weight_decay": 0.1, "lr_scheduler": "linear"}
            | {"lr_warmup_steps": 1000, "max_train_steps": 2000},
        ),
        (
            "--lr_scheduler cosine",
            scheduler("WarmupLR", warmup_num_steps=9),
            {"lr_scheduler": "cosine", "lr_warmup_steps": 9},
        ),
        ("--train_batch_size 2", {"train_batch_size": 6}, {"train_batch_size": 2, "gradient_accumulation_steps": 3}),
        (
            "--num_processes 2",
            {"train_batch_size": 12, "gradient_accumulation_steps": 2},
            {"train_batch_size": 3, "gradient_accumulation_steps": 2},
        ),
        ("", {"fp16": {"enabled": False, "loss_scale": 8}, "amp": {"enabled": False, "opt_level": "O1"}}, {}),
        ("", b'\xef\xbb\xbf{\r\n// why\r\n"_note": "x", "zero_optimization": {"stage": 1}}\r\n', {"zero_stage": 1}),
    ],
)
def test_deepspeeds_settings_become_dts_and_the_trainers(launch, flags, deepspeed, given):
    assert launch(f"probe {flags}", deepspeed=deepspeed).given == {name: str(value) for name, value in given.items()}


@pytest.mark.parametrize(
    ("words", "config", "deepspeed", "message"),
    [
        ("--tpu", None, None, "--tpu is not supported"),
        ("--use_megatron_lm", None, None, "--zero_stage 3"),
        ("-m --no_python", None, None, "Keep one"),
        ("--cpu --multi_gpu", None, None, "Keep one"),
        ("--gpu_ids 0,0", None, None, "each GPU's number once"),
        ("--parallelism_config_tp_size 2", None, None, "--zero_stage 3"),
        ("", {"mixed_precision": "fp8"}, None, "The nearest is --mixed_precision bf16"),
        ("", {"compute_environment": "AMAZON_SAGEMAKER"}, None, "starts no jobs elsewhere"),
        ("", {"mixed_percision": "no"}, None, "Did you mean mixed_precision?"),
        ("", {"deepspeed_confg": {"zero_stage": 2}}, None, "Did you mean deepspeed_config?"),
        ("", {"deepspeed_config": {"offload_param_device": "ssd"}}, None, "none, cpu, nvme or auto"),
        ("", {"num_processes": "two"}, None, 'in a.yaml, num_processes cannot be "two"'),
        ("", b"a: 1\n  b: 2\n", None, "not valid YAML at line 2"),
        ("", b"debug: true\ndebug: false\n", None, "twice"),
        ("", b"a: &a\n  b: *a\n", None, "too deeply nested"),
        ("", b"# a comment\n", None, "holds no settings"),
        ("", None, b"\n", "is empty"),
        ("", b"```yaml\ndebug: true\n```\n", None, "Markdown fence"),
        ("", b"debug: true\0\1\2", None, "it is not text"),
        ("--text_encoding klingon", None, None, '--text_encoding cannot be "klingon"'),
        ("", None, b'{"fp16": {},\n}', "line 2"),
        ("", None, {"zero_optimization": {"stge": 2}}, "Did you mean zero_optimization.stage?"),
        ("", None, {"stage": 2}, "Did you mean zero_optimization.stage?"),
        ("", None, {"fp16": True}, "a block of settings"),
        ("", None, {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Keep one"),
        ("--mixed_precision fp16", None, {"fp16": {"loss_scale": 128}}, "Give 0"),
        ("", None, {"gradient_clipping": "high"}, 'in ds.json, gradient_clipping cannot be "high"'),
        ("", None, optimizer("Lamb", max_coeff=1), "Give AdamW"),
        ("", None, optimizer("Adam", adam_w_mode=False, weight_decay=0.1), "a decay of 0"),
        ("", None, scheduler("WarmupLR", warmup_num_steps=9), '"warmup_type": "linear"'),
        ("", None, scheduler("OneCycle", cycle_min_lr=0), "--lr_scheduler"),
        ("", None, {"zero_optimization": {"zero_quantized_gradients": True}}, "--mixed_precision bf16"),
        ("", None, {"compression_training": {"a": {"enabled": False}, "b": {"enabled": True}}}, "the plain way"),
        ("", None, {"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2}, "1 x 2 x a whole number"),
    ],
)
def test_a_refusal_names_cause_and_remedy(launch, words, config, deepspeed, message):
    assert message in launch(f"{words} probe", config, deepspeed, status=2).stderr


def test_a_program_of_ones_own_gets_the_runtime_settings_but_no_trainers(launch, tmp_path):
    write(tmp_path / "mine", b'#!/bin/sh\necho "{\\"given\\": $DT_ZERO_STAGE}"\n', None).chmod(0o755)
    assert launch("mine", deepspeed={"zero_optimization": {"stage": 1}}).given == 1
    assert "cannot set in this program" in launch("mine", deepspeed={"gradient_clipping": 1}, status=2).stderr
    stock = scheduler("WarmupLR", warmup_min_lr="auto", warmup_max_lr="auto", warmup_num_steps="auto")
    assert "remove this block" in launch("mine", deepspeed=stock, status=2).stderr
