"""Text, lists and image folders as people save them."""

import csv
import io
import json
import random
import re
import unicodedata

import pytest
from support.files import write_files
from support.images import image_bytes
from support.probe import InputError

CAPTIONS = ['naïve “café”, 3 €; a 5" nail', "two\nlines"]
NAMES = ["a.png", "sub/b é.png"]
ROWS = [
    {"image": NAMES[0], "edges": NAMES[1], "text": CAPTIONS[0]},
    {"image": NAMES[1], "edges": NAMES[0], "text": CAPTIONS[1]},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16le", "utf-16be", "cp1252"]
MARKED = ["utf-8-sig", "utf-16", "utf-32"]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "train", dict.fromkeys(NAMES, b""))


def clean(folder):
    rows = [[str(folder / row["image"]), str(folder / row["edges"]), [row["text"]]] for row in ROWS]
    return {"rows": rows, "problems": []}


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end_gives_the_clean_result(readers, folder, encoding, line_end):
    texts = {"list.jsonl": "\n {} \n\t\n{}\n\n".format(*LINES), "list.csv": as_csv(ROWS), "a.txt": "\nnaïve\n“café” \n"}
    write_files(folder, {name: text.replace("\n", line_end).encode(encoding) for name, text in texts.items()})
    # A byte order mark overrules the flag.
    flag = {"text_encoding": "shift_jis" if encoding in MARKED else encoding}
    assert readers("records", path=folder / "list.jsonl", **flag) == clean(folder)
    assert readers("records", path=folder / "list.csv", **flag) == clean(folder)
    assert readers("records", folder=folder, captions="files", **flag)["rows"][0][1] == ["naïve\n“café”"]


@pytest.mark.parametrize(
    ("encoding", "caption"),
    # In Shift-JIS, the second bytes of the first three characters are a backslash, a bar and an underscore.
    [("shift_jis", "ソポダの表の猫"), ("windows-1250", "příliš žluťoučký kůň"), ("gbk", "一只橙色的猫")],
)
def test_a_legacy_encoding_is_read_if_it_is_named_and_refused_if_not(readers, folder, encoding, caption):
    rows = [{"image": "a.png", "edges": "a.png", "text": text} for text in ["plain"] * 3000 + [caption]]
    texts = {"list.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "list.csv": as_csv(rows)}
    write_files(folder, {name: text.encode(encoding) for name, text in (texts | {"a.txt": caption}).items()})
    for name, line in [("list.jsonl", 3001), ("list.csv", 3002)]:
        assert readers("records", path=folder / name, text_encoding=encoding)["rows"][-1][2] == [caption]
        with pytest.raises(InputError, match=f"{name}: .* at line {line}\\. .*--text_encoding"):
            readers("records", path=folder / name)
    assert readers("records", folder=folder, captions="files", text_encoding=encoding)["rows"][0][1] == [caption]
    (problem,) = readers("records", folder=folder, captions="files")["problems"]
    assert re.search("a.txt: .* at line 1.*--text_encoding", problem)


def test_text_decodes_as_in_python(readers, tmp_path):
    letters = " ".join(bytes(range(128, 256)).decode("cp1252", "ignore"))
    cases = [(letters, "cp1252"), *(("猫 🐈 кот\u2028", name) for name in ("utf-8", "utf-16", "utf-32"))]
    for text, encoding in cases:
        (tmp_path / "text").write_bytes(text.encode(encoding))
        assert readers("text", path=tmp_path / "text", text_encoding=encoding) == text


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("fine\r\ncafé au lait".encode("cp1252"), "not text in UTF-8 at line 2.*--text_encoding"),
        ("a café, a café".encode()[:-1], "at line 1"),
        ("a cat".encode("utf-16le"), "at line 1.*utf-16le"),
        ("a\nfine\ncat".encode("utf-16")[:-1], "not text in UTF-16LE at line 3"),
        (image_bytes(0), "it is not text"),
        (b"{\\rtf1\\ansi a cat}", "rich text"),
        (b"a" * 1001, "limit of 1000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_would_be_misread_is_refused(readers, tmp_path, contents, cause):
    (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(InputError, match=f"a.txt: .*{cause}"):
        readers("text", path=tmp_path / "a.txt")


@pytest.mark.parametrize(
    "text",
    [
        *(as_csv(ROWS, delimiter=separator) for separator in ";\t|"),
        as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
        "sep=;\n" + as_csv(ROWS, delimiter=";"),
        "My images, March\n,,\n" + as_csv([{**row, "": ""} for row in ROWS]) + ",,,\n\n",
        as_csv([{"": i, **{key.upper(): row[key] for key in row}} for i, row in enumerate(ROWS)]),
        as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
        as_csv(ROWS).replace("image", "File Name"),
        json.dumps(ROWS, indent=2),
    ],
)
def test_a_table_as_spreadsheets_and_scripts_save_it(readers, folder, text):
    assert readers("records", path=write_files(folder, {"list": text}) / "list") == clean(folder)


def test_csv_cells_come_back_as_python_wrote_them(readers, folder):
    chance = random.Random(0)
    for separator in ",;\t|":
        texts = ["".join(chance.choices('ab ,;|\t"\né', k=chance.randint(0, 9))).strip() for _ in range(200)]
        write_files(folder, {"list.csv": as_csv([{**ROWS[0], "text": text} for text in texts], delimiter=separator)})
        assert [row[2][0] for row in readers("records", path=folder / "list.csv")["rows"]] == texts


@pytest.mark.parametrize("written", ["sub\\b é.png", "SUB/B\u202fÉ.PNG", unicodedata.normalize("NFD", " sub/b é.png")])
def test_a_path_written_on_another_system(readers, folder, written):
    write_files(folder, {"list.jsonl": [{**ROWS[0], "edges": written}, ROWS[1]]})
    assert readers("records", path=folder / "list.jsonl") == clean(folder)


def test_every_bad_row_is_named(readers, folder):
    faults = [
        (LINES[1] + ",", "no comma"),
        ("3", "it holds a JSON number"),
        ('{"image": "sub\\b é.png", "edges": "C:\\data"}', "write / or"),
        (json.dumps({**ROWS[0], "text": None}), '"text" holds null'),
        (json.dumps({**ROWS[0], "edges": 4}), '"edges" must hold a file\'s path, not a number'),
        (json.dumps({**ROWS[0], "image": "sub"}), 'the image "sub" .* is missing'),
        (json.dumps({**ROWS[0], "image": "a.png\0\x1b"}), r'"a.png\\x00\\x1b" .* is missing'),
        (json.dumps({**ROWS[0], "image": "https://example.com/a.png"}), "is a URL"),
        (json.dumps({"image": "a.png", "edges": "a.png"}), 'lacks the column "text"'),
        ('{"text": ' + "[" * 100_000, "64 levels"),
    ]
    cells = [
        ("a.png,a.png,a cat, sitting", "4 cells, and the header 3"),
        ("a.png,a.png", "2 cells"),
        ('a.png,a.png,"a "big" cat"', "goes on after its closing quote"),
        ("," * 2000, "1024 cells"),
        ("a.png,a.png," + "x" * (1 << 20), "limit of 1 MiB"),
        ('a.png,a.png,"a cat', "never closed"),
        ("a.png,b.png,a cat", '"b.png" .* is missing'),
    ]
    for name, first, lines in [("list.jsonl", LINES[0], faults), ("list.csv", "image,edges,text", cells)]:
        write_files(folder, {name: "\n".join([first, *(line for line, _ in lines)])})
        problems = readers("records", path=folder / name)["problems"]
        for number, (problem, (_, cause)) in enumerate(zip(problems, lines, strict=True), start=2):
            assert re.search(f"{name}, line {number}: .*{cause}", problem)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.jsonl", "\n", "lists no samples"),
        ("list.csv", "image,edges,text\n", "lists no samples"),
        ("list.jsonl", json.dumps(ROWS[0], indent=1), "spread over several lines"),
        ("list.csv", "image;edges;caption\na.png;a.png;x", 'no column "text".*"caption".*--caption_column'),
        ("list.csv", "image,edges,text,text\na.png,a.png,x,y", "its name twice"),
        ("list.csv", "PK\3\4", "workbook"),
    ],
)
def test_a_list_with_nothing_to_train_on(readers, folder, name, text, message):
    write_files(folder, {name: text})
    try:
        complaint = readers("records", path=folder / name)["problems"][0]
    except InputError as error:
        complaint = str(error)
    assert re.search(f"{name}.*{message}", complaint)


def test_a_folder_holds_its_images_in_order_and_nothing_else(readers, tmp_path):
    images = ["B.JPG", "a.png", "broken.jpeg", "download", "phone.HEIC", "scan.dat"]
    strays = [".hidden.png", "._a.png", ".ipynb_checkpoints/a-checkpoint.png", "Thumbs.db", "more/c.png"]
    write_files(tmp_path, {**dict.fromkeys(images + strays, image_bytes(0)), "broken.jpeg": ""})
    write_files(tmp_path, {"notes.md": "BMW on a mountain road", "a.npz": "PK", "a.txt": "unused"})
    assert readers("records", folder=tmp_path)["rows"] == [[str(tmp_path / name), []] for name in images]


def test_an_empty_folder(readers, tmp_path):
    write_files(tmp_path, {"notes.txt": ""})
    with pytest.raises(InputError, match="--folder holds no images"):
        readers("records", folder=tmp_path)
    with pytest.raises(InputError, match="--folder: No such file"):
        readers("records", folder=tmp_path / "absent")
    assert readers("records", folder=tmp_path / "absent", may_be_empty=True)["rows"] == []


def test_captions_from_files_and_from_names(readers, tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.png", "b.png", "c.v2.png", "d.png", "e.png", "my-red_dog_(12).png"], ""))
    write_files(tmp_path, {"a.txt": "one", "a.caption": "other", "B.CAPTION": "\xa0two", "c.v2.png.txt": "three"})
    write_files(tmp_path, {"d.txt": "\n", "e.txt": b"\0\1\2\3\4\5\6\7", "captions/b.txt": "elsewhere"})

    def captions(**options):
        return [row[1] for row in readers("records", folder=tmp_path, **options)["rows"]]

    assert captions(captions="files") == [["one"], ["two"], ["three"], [], [], []]
    assert "e.txt: it is not text" in readers("records", folder=tmp_path, captions="files")["problems"][0]
    assert captions(captions="files", captions_folder=tmp_path / "captions") == [[], ["elsewhere"], [], [], [], []]
    assert captions(captions="names")[-1] == ["myred dog"]


def test_masks_are_matched_by_stem(readers, tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "m/a.PNG", "m/a.txt", "m/c.png", "m/c.bmp"], ""))
    reply = readers("records", folder=tmp_path, masks_folder=tmp_path / "m")
    assert reply["rows"][0] == [str(tmp_path / "a.jpg"), str(tmp_path / "m" / "a.PNG"), []]
    assert re.search(r'b.jpg has no mask.*c.jpg has the masks "c.bmp" and "c.png"', " ".join(reply["problems"]))
