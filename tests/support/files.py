"""Writes and changes the files that a test gives to dt."""

import json


def write_files(folder, files):
    """A file's contents are bytes, text, or rows to write as JSON Lines."""
    for name, contents in files.items():
        text = "".join(json.dumps(row) + "\n" for row in contents) if isinstance(contents, list) else contents
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
