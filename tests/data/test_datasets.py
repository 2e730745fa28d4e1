"""Data sets as the `datasets` library lays them out: image folders, parquet, configurations and the Hub's cache."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import write_files
from support.hub_cache import lay_out
from support.images import image_bytes
from support.probe import InputError

CARD = """---
license: mit
configs:
- config_name: small
  default: true
  data_files:
  - split: test
    path: small/one*
  - split: train
    path: small/two*
- config_name: all
  data_files: ["**/*.parquet"]
- config_name: large
  data_dir: large
- config_name: held_out
  data_files: [{split: test, path: small/one*}]
---
# Shapes
"""


def parquet(rows, **settings):
    file = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), file, **settings)
    return file.getvalue().to_pybytes()


def shard(text):
    image = {"bytes": image_bytes(0), "path": None}
    return parquet([{"image": image, "edges": image, "text": text}])


def listing(text):
    return [{"file_name": "a.png", "edges_file_name": "a.png", "text": text}]


@pytest.fixture
def read(readers, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return lambda path, **options: readers("records", path=path, cache=cache, **options)


def captions(reply):
    assert reply["problems"] == []
    return [row[-1][0] for row in reply["rows"]]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"metadata.jsonl": listing("1"), "train/metadata.jsonl": listing("2"), "a.png": ""}, ["1"]),
        ({"train/metadata.jsonl": listing("1"), "train/a.png": "", "test/metadata.jsonl": listing("2")}, ["1"]),
        (
            {"x/metadata.jsonl": listing("1"), "y/metadata.jsonl": listing("2"), "x/a.png": "", "y/a.png": ""},
            ["1", "2"],
        ),
        ({"metadata.csv": "file_name,edges_file_name,text\na.png,a.png,1", "a.png": ""}, ["1"]),
        ({"metadata.parquet": parquet(listing("1")), "a.png": ""}, ["1"]),
        ({"train.jsonl": listing("1"), "validation.jsonl": listing("2"), "a.png": ""}, ["1"]),
        (
            {"data/train-1.parquet": shard("2"), "data/train-0.parquet": shard("1"), "data/val-0.parquet": ""},
            ["1", "2"],
        ),
        ({"latest.parquet": shard("1"), ".cache/train.parquet": "", "README.md": b"\x81\x81"}, ["1"]),
    ],
)
def test_the_train_split_of_a_folder(read, tmp_path, files, expected):
    assert captions(read(write_files(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test/metadata.jsonl": listing("1")}, "no train split"),
        ({"data/train-00000-of-00002.parquet": shard("1")}, 'only 1 of the 2 files "data/train-'),
        ({"data-00000-of-00001.arrow": ""}, "to_parquet"),
        ({"images.zip": ""}, "Unpack"),
        ({"a.png": ""}, 'no metadata.jsonl.*no column "edges"'),
        ({"README.md": "---\nconfigs: [\n---\n"}, "README.md is wrong at line"),
        ({"train.parquet": shard("1")[:-9]}, "train.parquet: .*damaged or cut short"),
        ({"train.parquet": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"train.parquet": parquet([{"photo": b"", "label": 1}])}, 'no column "image".*"label", "photo"'),
    ],
)
def test_a_folder_that_will_not_do(read, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write_files(tmp_path, files))


def test_images_without_a_list(read, tmp_path):
    write_files(
        tmp_path, {"train/cat/a.png": "", "train/cat/a.txt": "purr", "train/dog/a.png": "", "test/cat/b.png": ""}
    )
    assert captions(read(tmp_path, columns=["image"], caption="label")) == ["cat", "dog"]
    assert [row[1] for row in read(tmp_path, columns=["image"])["rows"]] == [["purr"], []]


def test_configurations_in_a_folder_and_in_the_hubs_cache(read, tmp_path):
    files = {"small/one.parquet": "1", "small/two.parquet": "2", "large/train.parquet": "3", "large/test.parquet": "4"}
    folder = write_files(tmp_path / "shapes", {"README.md": CARD, **{name: shard(files[name]) for name in files}})
    lay_out(tmp_path / "hub", "owner/shapes", folder, kind="dataset")
    for source in (folder, "owner/shapes"):
        for config, expected in [("", ["2"]), ("large", ["3"]), ("all", ["4", "3", "1", "2"])]:
            assert captions(read(source, hub=tmp_path / "hub", config=config)) == expected
    with pytest.raises(InputError, match='"small", "all", "large", "held_out" with --dataset_config_name'):
        read(folder, config="tiny")
    with pytest.raises(InputError, match="no train split"):
        read(folder, config="held_out")
    with pytest.raises(InputError, match="no file or folder"):
        read("data/train.jsonl")


@pytest.mark.parametrize(
    "settings",
    [{"row_group_size": 4}, {"compression": "zstd", "use_dictionary": False, "data_page_version": "2.0"}],
)
def test_parquet_cells_of_every_kind(read, tmp_path, settings):
    images = [image_bytes(i % 7) for i in range(10)]
    rows = [
        {"n": i, "image": {"bytes": png, "path": f"{i}.png"}, "edges": images[-i], "text": ["é"] * (1 + i % 3)}
        for i, png in enumerate(images)
    ]
    rows[5]["image"] = {"bytes": None, "path": "beside.png"}
    write_files(tmp_path, {"beside.png": images[5], "train.parquet": parquet(rows, **settings)})
    expected = [[list(png), list(row["edges"]), row["text"]] for png, row in zip(images, rows, strict=True)]
    assert read(tmp_path, bytes=True) == {"rows": expected, "problems": []}
    assert read(tmp_path)["rows"][2][0].endswith('train.parquet, row 3, column "image"')
    assert '"n" holds a number' in read(tmp_path, caption="n")["problems"][0]

    rows[1]["image"], rows[8]["text"] = None, None
    write_files(tmp_path, {"train.parquet": parquet(rows, **settings)})
    assert re.search(r'row 2: .*"image".*null.*row 9: .*"text" holds null', " ".join(read(tmp_path)["problems"]))
