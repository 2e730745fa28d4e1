"""Folders and Hub ids: what is found, what is downloaded, and how bad files are named."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.files import edit_json
from support.hub_cache import lay_out
from support.probe import InputError, Probe
from support.processes import run_program

WEIGHTS = "diffusion_pytorch_model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


@pytest.fixture
def model(tiny_sdxl, tmp_path):
    return shutil.copytree(tiny_sdxl, tmp_path / "model")


def faults(formats, **request):
    with pytest.raises(InputError) as error:
        formats("open", **request)
    return str(error.value)


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl", "flux"])
def test_the_family_is_found_with_and_without_an_index(formats, tiny, tmp_path, family):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    assert formats("open", model=folder)["family"] == family
    (folder / "model_index.json").unlink()
    assert formats("open", model=folder)["family"] == family


def test_a_lone_variant_is_used_and_a_mistyped_one_refused(formats, model):
    for file in model.glob("*/*.safetensors"):
        file.rename(file.with_suffix(".fp16.safetensors"))
    (model / "unet" / f"{WEIGHTS}.index.json").write_text("{}")
    assert "fp16 weights of text_encoder, text_encoder_2, unet, vae" in formats("open", model=model)["notes"][0]
    assert formats("open", model=model, variant="fp16")["notes"] == []
    assert 'variant "pf16"' in faults(formats, model=model, variant="pf16")


def test_every_bad_file_is_named_in_one_report(formats, model):
    (model / "vae" / WEIGHTS).write_text(POINTER)
    file = model / "text_encoder" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    (model / "text_encoder_2" / "model.safetensors").unlink()
    shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    (model / "text_encoder_2" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    edit_json(model / "unet" / "config.json", cross_attention_dim=8)
    expected = [f"vae/{WEIGHTS} is a Git LFS pointer", "text_encoder/model.safetensors is truncated"]
    expected += [f"{shard} is missing" for shard in shards.values()]

    report = faults(formats, model=model)
    assert all(text in report for text in [*expected, "has shape [32, 44], but config.json makes it [32, 8]"]), report

    (model / "tokenizer" / "tokenizer.json").write_text(POINTER)
    (model / "scheduler" / "scheduler_config.json").write_text("[" * 100_000)
    report = faults(formats, model=model)
    assert all(text in report for text in [*expected, "tokenizer.json is a Git LFS", "is nested more than"]), report


def test_pickles_are_refused_by_name(formats, model, tmp_path):
    (tmp_path / "model.CKPT").write_bytes(b"\x80\x02.")
    assert "model.CKPT holds pickled weights" in faults(formats, model=tmp_path / "model.CKPT")
    assert "holds pickled weights" in faults(formats, model=model, vae=tmp_path / "model.CKPT")
    (model / "unet" / WEIGHTS).rename(model / "unet" / "diffusion_pytorch_model.bin")
    for describe_only in (False, True):
        assert "only pickled weights" in faults(formats, model=model, describe_only=describe_only)


@pytest.mark.parametrize("name", ["./absent", "/no/such/folder", "models/absent.safetensors", "a b/c"])
def test_a_mistyped_path_is_not_looked_up(formats, name):
    assert "is not a Hub id" in faults(formats, model=name)


def test_configs_as_editors_save_them_are_read(formats, model):
    expected = formats("open", model=model)["unet"]["config"]
    file = model / "unet" / "config.json"
    file.write_text(file.read_text(), encoding="utf-16", newline="\r\n")
    assert formats("open", model=model)["unet"]["config"] == expected


def test_a_dry_run_needs_configs_alone(formats, tiny_flux, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors", "tokenizer.json", "vocab.json", "spiece.model")
    folder = shutil.copytree(tiny_flux, tmp_path / "model", ignore=ignore)
    opened = formats("open", model=folder, describe_only=True)
    assert "files are absent for text_encoder, text_encoder_2, tokenizer" in opened["notes"][0]
    assert opened["transformer"]["dtype"] == "BFloat16"
    assert f"has no {WEIGHTS}" in faults(formats, model=folder)


def test_the_digest_follows_the_weights(formats, model, tmp_path):
    single = tmp_path / "model.safetensors"
    formats("open", model=model, to_file=single)
    for request, file in (({"model": model}, model / "vae" / WEIGHTS), ({"model": single, "config": model}, single)):
        before = formats("open", **request)["vae"]["digest"]
        assert formats("open", **request)["vae"]["digest"] == before
        content = bytearray(file.read_bytes())
        content[-1000] ^= 1
        file.write_bytes(content)
        assert formats("open", **request)["vae"]["digest"] != before


def test_the_cache_is_read_by_revision_and_place(formats, tiny_sd1, tiny_sd2, tiny_sdxl, tmp_path):
    lay_out(tmp_path / "hub", "owner/name", tiny_sd1)
    commit = lay_out(tmp_path / "hub", "owner/name", tiny_sd2, revision="two").name
    lay_out(tmp_path / "own", "owner/name", tiny_sdxl)
    for request, family in (
        ({}, "sd1"),
        ({"revision": "two"}, "sd2"),
        ({"revision": commit}, "sd2"),
        ({"cache_dir": tmp_path / "own"}, "sdxl"),
        ({"cache_dir": tmp_path / "empty"}, "sd1"),
    ):
        assert formats("open", model="owner/name", **request)["family"] == family
    assert "HF_HUB_OFFLINE forbids" in faults(formats, model="owner/name", revision="three")
    assert "is not in the cache" in faults(formats, model="owner/other")
    formats("environment", variables={"HF_HUB_CACHE": "", "HF_HOME": str(tmp_path)})
    assert formats("open", model="https://huggingface.co/owner/name/tree/two")["family"] == "sd2"


def test_only_what_is_needed_is_downloaded_and_once(formats, hub, programs, model, tmp_path):
    needed = {str(path.relative_to(model)) for path in model.rglob("*") if path.is_file()}
    for name in ("all.safetensors", "unet/diffusion_pytorch_model.bin", "vae_1_0/config.json", "unet/model.onnx"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (model / "unet" / "diffusion_pytorch_model.fp16.safetensors").write_text("unwanted")
    hub.publish("owner/name", model)
    assert "it is gated" in faults(formats, model="owner/name")

    formats("environment", variables={"HF_TOKEN": hub.token})
    formats("open", model="owner/name", describe_only=True)
    assert hub.downloads
    assert not any(name.endswith(".safetensors") for name in hub.downloads)

    # A second process stands for another rank.
    counter = tmp_path / "python"
    counter.write_text(f'#!/bin/sh\necho >> "{tmp_path}/starts"\nexec "{sys.executable}" "$@"\n')
    counter.chmod(0o755)
    variables = {"HF_TOKEN": "", "DT_PYTHON": str(counter), "HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": ""}
    variables |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    ranks = [formats, Probe(programs / "formats_probe")]
    for rank in ranks:
        rank("environment", variables=variables)
    with ThreadPoolExecutor() as pool:
        opened = list(pool.map(lambda rank: rank("open", model="owner/name", token=hub.token), ranks))
    ranks[1].close()
    assert opened[0] == opened[1]
    assert len((tmp_path / "starts").read_text()) == 2  # One listing, and one download.
    assert {name for name in needed if name.endswith(".safetensors")} <= set(hub.downloads) <= needed
    assert len(hub.downloads) == len(set(hub.downloads))


def test_half_a_model_is_never_taken_for_the_whole(formats, hub, tiny_sd1, tmp_path):
    hub.publish("owner/name", tiny_sd1)
    request = {"model": "owner/name", "token": hub.token}
    formats("open", **request)
    cached = tmp_path / "hub/models--owner--name"
    (config,) = cached.glob("snapshots/*/tokenizer/tokenizer_config.json")
    for has_listing in (True, False):
        config.unlink()
        for listing in [] if has_listing else [*cached.glob(".dt-files-*"), *cached.glob("trees/*")]:
            listing.unlink()
        formats("environment", variables={"HF_HUB_OFFLINE": "1"})
        assert "lacks some files" in faults(formats, **request)
        formats("environment", variables={"HF_HUB_OFFLINE": ""})
        formats("open", **request)
        assert config.exists()


def test_a_model_without_a_listing_is_compared_with_the_hub_once(formats, hub, tiny_sd1, tmp_path):
    lay_out(tmp_path / "hub", "owner/name", tiny_sd1)
    assert "set HF_HUB_OFFLINE=1" in faults(formats, model="owner/name")
    hub.publish("owner/name", tiny_sd1)
    formats("open", model="owner/name", token=hub.token)
    hub.repositories.clear()
    formats("open", model="owner/name")
    assert not hub.downloads


def test_half_a_data_set_is_never_taken_for_the_whole(formats, hub, tmp_path):
    hub.repositories["owner/data"] = {"a [1].txt": b"a", "b.txt": b"b"}
    hub.withheld = {"b.txt"}
    with pytest.raises(InputError, match="the download failed"):
        formats("dataset", id="owner/data", token=hub.token)
    hub.withheld = set()
    formats("dataset", id="owner/data", token=hub.token, only="a [1].txt")
    folder = Path(formats("dataset", id="owner/data", token=hub.token))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == hub.repositories["owner/data"]


@pytest.mark.parametrize("has_listing", [True, False])
def test_what_another_client_half_downloaded_is_completed(formats, hub, tmp_path, has_listing):
    files = hub.repositories["owner/data"] = {f"{i}.txt": b"%d" % i for i in range(60)}
    call = "import huggingface_hub as h; h.snapshot_download('owner/data', repo_type='dataset', allow_patterns='?.txt')"
    online = {"HF_ENDPOINT": hub.address, "HF_TOKEN": hub.token, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    run_program([sys.executable, "-c", call], HF_HOME=str(tmp_path), HF_HUB_DISABLE_TELEMETRY="1", **online)
    if not has_listing:
        shutil.rmtree(tmp_path / "hub/datasets--owner--data/trees")
    folder = Path(formats("dataset", id="owner/data", token=hub.token))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files
    assert sorted(hub.downloads) == sorted(files)


def test_a_copy_that_cannot_be_shown_whole_is_taken_only_offline(formats, hub, tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/a.txt").write_text("a")
    snapshot = lay_out(tmp_path / "hub", "owner/unlisted", tmp_path / "part", kind="dataset")
    with pytest.raises(InputError, match="set HF_HUB_OFFLINE=1"):
        formats("dataset", id="owner/unlisted", token=hub.token)
    formats("environment", variables={"HF_HUB_OFFLINE": "1"})
    assert Path(formats("dataset", id="owner/unlisted", token=hub.token)) == snapshot
