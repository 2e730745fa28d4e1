"""Speaks to the Hugging Face Hub and to Weights & Biases for dt, through their own clients.

The program holds this file, and starts it as `python client.py MODULE [OTHER_PYTHON...]`. Standard input is a socket
that carries one JSON object a line each way. The first is the request; a reply is {"note": ...}, {"error": ...} or
the result.
"""

import fnmatch
import glob
import importlib.util
import json
import os
import re
import select
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Message = dict[str, Any]

RUN_FILE_VERSION = 1
MOST_PROGRESS_BARS = 50

partial_files: list[str] = []
partial_files_lock = threading.RLock()


def reply(**message: Any) -> None:
    with open(0, "w", encoding="ascii", closefd=False) as channel:
        print(json.dumps(message), file=channel)


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def end_with_program() -> None:
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    end_now()


def end_now(*_: object) -> None:
    """Leaves neither this process, nor what it started, nor half a file."""
    partial_files_lock.acquire()
    time.sleep(0.1 if partial_files else 0)  # A thread that has just noted a file may not have made it yet.
    for file in partial_files:
        Path(file).unlink(missing_ok=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def note_partial_file(event: str, arguments: tuple[Any, ...]) -> None:
    """The Hub's client gives each attempt a file of a new name, which no later one takes up or removes."""
    if event == "open" and re.search(r"(\.incomplete|/tmp_[-0-9a-f]{36})$", str(arguments[0])):
        with partial_files_lock:
            partial_files.append(str(arguments[0]))


def find_interpreter(module: str, others: list[str]) -> None:
    """Returns in an interpreter that has the module."""
    found = importlib.util.find_spec(module)
    if found is not None and found.origin is not None:
        return
    while others:
        python = others.pop(0)
        try:
            os.execvp(python, [python, sys.argv[0], module, *others])
        except OSError:
            continue
    reply(error=f"no Python here has {module}; run `pip install {module}`, or set DT_PYTHON to one that has it")
    sys.exit(1)


def explain(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    causes = {
        "GatedRepoError": "it is gated; accept its terms on its page, and run `hf auth login` or set HF_TOKEN",
        "RepositoryNotFoundError": "there is no such repository, or it is private and needs `hf auth login`",
        "RevisionNotFoundError": "it has no such revision",
    }
    if type(error).__name__ in causes:
        return causes[type(error).__name__]
    if status in (401, 403):
        return f"the Hub refused access ({status}); run `hf auth login` with a token that allows it"
    return first_line(error)


def hub(request: Message) -> Any:
    from huggingface_hub import HfApi, get_token

    # The HTTP client would refuse such a token with an error that quotes it.
    token = request["token"].strip() or get_token()
    if token and not re.fullmatch("[!-~]+", token):
        raise ValueError("the token holds a blank or a letter that no token has; copy it again")
    return HfApi(token=token)


def list_files(request: Message) -> None:
    api, where = hub(request), {"repo_id": request["id"], "repo_type": request["kind"]}
    commit = api.repo_info(**where, revision=request["revision"]).sha
    reply(commit=commit, files=api.list_repo_files(**where, revision=commit))


def download(request: Message) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

    api, names = hub(request), request["files"]
    where = {"repo_id": request["id"], "repo_type": request["kind"], "cache_dir": request["cache"]}
    sys.addaudithook(note_partial_file)
    signal.signal(signal.SIGTERM, end_now)  # A scheduler signals every process of a job.
    if len(names) > MOST_PROGRESS_BARS:
        disable_progress_bars("huggingface_hub")
    # This pins the commit and notes it in the cache. It matches every pattern against every name, so it gets just one.
    folder = api.snapshot_download(**where, revision=request["revision"], allow_patterns=[glob.escape(names[0])])
    with ThreadPoolExecutor(8) as pool:
        arrivals = pool.map(lambda name: api.hf_hub_download(**where, filename=name, revision=Path(folder).name), names)
        list(tqdm(arrivals, total=len(names), unit="file"))  # type: ignore[no-untyped-call]
    # Where the Hub stops answering, the client hands back whatever the cache holds.
    missing = [name for name in request["files"] if not Path(folder, name).is_file()]
    if missing:
        reply(error=f"{missing[0]} did not arrive")
    else:
        reply(folder=folder)


def has_own_readme(api: Any, repository: str, signature: str) -> bool:
    if "README.md" not in api.list_repo_files(repository):
        return False
    with tempfile.TemporaryDirectory() as cache:
        return (
            signature.encode() not in Path(api.hf_hub_download(repository, "README.md", cache_dir=cache)).read_bytes()
        )


def open_repository(api: Any, request: Message) -> tuple[Any, Message]:
    """Returns its address, and the reply that describes it. Nothing becomes public unless that was asked for."""
    address = api.create_repo(request["id"], private=not request["public"], exist_ok=True)
    name = address.repo_id
    private = api.repo_info(name, revision="main").private
    if private is False and not request["public"]:
        return address, {"refusal": f"{name} is public; pass --hub_public, or name another with --hub_model_id"}
    if private and request["public"]:
        return address, {"refusal": f"{name} is private; leave out --hub_public, or make it public on its page"}
    return address, {"id": name, "keeps_readme": has_own_readme(api, name, request["signature"])}


def create(request: Message) -> None:
    reply(**open_repository(hub(request), request)[1])


def upload(request: Message) -> None:
    api = hub(request)
    repository, facts = open_repository(api, request)
    reply(**facts)
    if "refusal" in facts:
        return
    sys.stdin.buffer.read()  # The program now writes that id into the card.
    files = [name for name in request["files"] if name != "README.md" or not facts["keeps_readme"]]
    stale = [
        name
        for name in api.list_repo_files(repository.repo_id)
        if name not in files and any(fnmatch.fnmatchcase(name, pattern) for pattern in request["replaces"])
    ]
    api.upload_folder(
        repo_id=repository.repo_id,
        folder_path=request["folder"],
        allow_patterns=[glob.escape(name) for name in files],
        delete_patterns=[glob.escape(name) for name in stale] or None,
        commit_message="Add the result of training",
    )
    reply(address=str(repository), removed=stale)


def run_id(request: Message) -> str:
    """That of the run which is resumed, or else a new one, which is noted for the next time."""
    path = Path(request["folder"], "wandb_run.json")
    if request["resumed"]:
        try:
            return str(json.loads(path.read_text())["id"])
        except (OSError, ValueError, KeyError, TypeError):
            pass
    identity = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": RUN_FILE_VERSION, "id": identity}) + "\n")
    return identity


def track(request: Message) -> None:
    import wandb

    folder = os.environ.get("WANDB_DIR") or request["folder"]
    options = {
        "project": request["project"],
        "id": run_id(request),
        "resume": "allow",
        "dir": folder,
        "config": request["settings"],
        "allow_val_change": True,
        "settings": {"console": "off", "save_code": False, "program": "dt_launch", "init_timeout": request["patience"]},
    }
    try:
        run = wandb.init(**options)
        reply(note=f"wandb shows this run at {run.url}" if run.url else f"wandb logs this run in {folder}.")
    except Exception as error:
        later = f"`wandb sync` sends the run from {folder} later"
        reply(note=f"wandb logs offline, since it cannot go online ({first_line(error)}). {later}.")
        wandb.teardown()
        run = wandb.init(mode="offline", **options)
    for line in sys.stdin.buffer:
        entry = json.loads(line)
        if "images" in entry:
            images = [wandb.Image(path, caption=caption) for path, caption in entry["images"]]
            run.log({"validation": images}, step=entry["step"])
        else:
            run.log({name: float(value) for name, value in entry["scalars"].items()}, step=entry["step"])
    run.finish()
    wandb.teardown()
    reply(done=True)


COMMANDS: dict[str, Callable[[Message], None]] = {
    "list": list_files,
    "download": download,
    "create": create,
    "upload": upload,
    "track": track,
}


def main() -> None:
    find_interpreter(sys.argv[1], sys.argv[2:])
    threading.Thread(target=end_with_program, daemon=True).start()
    request = json.loads(sys.stdin.buffer.readline())
    try:
        COMMANDS[request["command"]](request)
    except Exception as error:
        reply(error=explain(error))


if __name__ == "__main__":
    main()
