"""What the trainers make of the folders and captions that people bring, and what they say of them."""

import collections
import re
import shlex

import pytest
from support.files import write_files
from support.probe import InputError

DREAMBOOTH, CONTROLNET = "train_dreambooth", "train_controlnet"


@pytest.fixture
def read(parts, tmp_path):
    """Writes the files, which are empty if only their names are given. In the flags, @ stands for their folder."""

    def run(files, flags, trainer=DREAMBOOTH):
        write_files(tmp_path, files if isinstance(files, dict) else dict.fromkeys(files, ""))
        words = [word.replace("@", f"{tmp_path}/") for word in shlex.split(flags)]
        return without(f"{tmp_path}/", parts("samples", trainer=trainer, flags=words))

    return run


def without(prefix, value):
    if isinstance(value, dict):
        return {key: without(prefix, item) for key, item in value.items()}
    return [without(prefix, item) for item in value] if isinstance(value, list) else value.replace(prefix, "")


def noted(reply, words):
    return [name for remark, names in reply["notes"].items() if words in remark for name in names]


def images(reply):
    return [row[0] for row in reply["rows"]]


def captions(reply):
    assert reply["problems"] == []
    return [row[-1] for row in reply["rows"]]


@pytest.fixture(params=[DREAMBOOTH, CONTROLNET])
def read_folder(request, read):
    """Reads img/ with either trainer. For a ControlNet, each image is its own condition."""
    more = "--external_captions" if request.param == DREAMBOOTH else "--conditioning_data_dir @img"
    return lambda files, flags="": read(files, f"--train_data_dir @img {more} {flags}", request.param)


@pytest.mark.parametrize("mask", ["3-masklabel.png", "3-MaskLabel.JPG", "3_mask.png", "3.mask.png", "3.png-mask.png"])
def test_a_mask_beside_its_image_is_never_trained_on_and_masks_its_loss(read, mask):
    files = ["img/3.png", f"img/{mask}", "img/gas_mask.png"]
    flags = "--instance_data_dir @img --instance_prompt dog"
    plain = read(files, flags)
    assert plain["rows"] == [["img/3.png", ["dog"]], ["img/gas_mask.png", ["dog"]]]
    assert noted(plain, "--masked_loss") == [f"img/{mask}"]
    masked = read(files, f"{flags} --masked_loss")
    assert masked["rows"] == [["img/3.png", f"img/{mask}", ["dog"]], ["img/gas_mask.png", ["dog"]]]
    assert masked["notes"] == {}
    assert images(read(files, "--dataset_name @img --instance_prompt dog")) == images(plain)


def test_a_photo_is_never_its_own_mask(read):
    files = ["img/1.png", "img/1-masklabel.png", "img/2.png"]
    reply = read(files, "--instance_data_dir @img --instance_prompt dog --masked_loss --conditioning_data_dir @img")
    assert reply["problems"] == ['img/2.png has no mask. Put an image with the stem "2-masklabel" in img.']


def test_a_condition_beside_its_image_is_taken_before_the_image_itself(read):
    files = ["img/1.png", "img/1-condlabel.png", "img/2.png"]
    reply = read(files, "--train_data_dir @img --conditioning_data_dir @img --instance_prompt dog", CONTROLNET)
    assert [row[:2] for row in reply["rows"]] == [["img/1.png", "img/1-condlabel.png"], ["img/2.png", "img/2.png"]]


def test_every_format_is_listed_or_named(read_folder):
    taken = [f"img/{ending}.{ending}" for ending in ("TGA", "dds", "dib", "ico", "pcx", "qoi", "sgi")]
    others = {"img/a.icns": "icns", "img/b.bin": b"\0\0\2\0"}
    reply = read_folder(dict.fromkeys(taken, "") | others, "--instance_prompt dog")
    assert images(reply) == taken
    assert noted(reply, "save them as PNG") == list(others)


def test_labels_without_their_image_are_no_images_either(read_folder):
    reply = read_folder(["img/1.png", "img/3-condlabel.png", "img/2-masklabel.png"], "--instance_prompt dog")
    assert images(reply) == ["img/1.png"]
    assert sorted(noted(reply, "")) == ["img/2-masklabel.png", "img/3-condlabel.png"]


def test_subfolders_with_repeats(read_folder):
    files = {
        "img/2_sks dog/a.png": "",
        "img/1_sks toy/b.png": "",
        "img/1_sks toy/c.png": "",
        "img/1_sks toy/c.txt": "own",
    }
    a, b, c = list(files)[:3]
    reply = read_folder(files)
    assert images(reply) == [a, a, b, c]
    assert captions(reply) == [["sks dog"], ["sks dog"], ["sks toy"], ["own"]]
    assert reply["description"] == [
        "Images: 3, from img.",
        "  1 in img/2_sks dog/, with repeats 2",
        "  2 in img/1_sks toy/, with repeats 1",
        f'Captions from caption files: 1 of 3. {c} has "own".',
        f'Captions from the names of folders: 2 of 3. {a} has "sks dog".',
    ]
    reply = read_folder(["img/top.png"], "--instance_prompt zwx --dataset_repeats 2")
    assert collections.Counter(images(reply)) == {"img/top.png": 2, a: 4, b: 2, c: 2}
    assert {caption for (caption,) in captions(reply)} == {"zwx", "own"}
    assert noted(reply, 'theirs is "zwx"') == ["img/top.png", a, b]


def test_every_other_subfolder_with_images_is_named(read_folder, tmp_path):
    passed = ["0_off/x.png", "1_dog/more/x.png", "2024_05/x.png", "deep/er/x.webp", "texts/a.txt"]
    write_files(tmp_path, {"elsewhere/x.png": "", "img/empty/notes.md": ""})
    (tmp_path / "img/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "img/empty/loop").symlink_to(tmp_path / "img/empty")
    reply = read_folder([f"img/{name}" for name in ["1_dog/a.png", *passed]])
    assert images(reply) == ["img/1_dog/a.png"]
    folders = ["0_off", "1_dog/more", "2024_05", "deep", "link", "texts"]
    assert sorted(noted(reply, "subfolders are passed over")) == [f"img/{name}" for name in folders]


def test_a_folder_with_only_other_subfolders_is_refused_with_their_names(read_folder):
    with pytest.raises(InputError, match=r'holds no images.*img/cats", ".*img/dogs".*"1_dog"'):
        read_folder(["img/cats/a.png", "img/dogs/a.png"])


def test_folders_of_masks_and_captions_mirror_the_subfolders(read):
    files = dict.fromkeys(
        ["img/1_x/a.png", "img/1_y/a.png", "m/1_x/a.png", "m/a_mask.png", "m/z.png", "m/old/a.png"], ""
    )
    files |= {"c/1_y/a.txt": "why", "c/a.txt": "top", "c/old/a.txt": "", "img/1_x/a.txt": "beside"}
    reply = read(files, "--instance_data_dir @img --captions_dir @c --masked_loss --conditioning_data_dir @m")
    assert reply["rows"] == [["img/1_x/a.png", "m/1_x/a.png", ["top"]], ["img/1_y/a.png", "m/a_mask.png", ["why"]]]
    assert sorted(noted(reply, "")) == ["c/old", "img/1_x/a.txt", "m/old", "m/z.png"]


@pytest.mark.parametrize("trainer", [DREAMBOOTH, CONTROLNET])
def test_what_a_table_leaves_out_is_named(read, tmp_path, trainer):
    row = {"image": "./a.png", "conditioning_image": str(tmp_path / "d/edges/a.png"), "text": "a", "tags": "b"}
    left = ["b.png", "a.txt", "extra/c.png", "metadata.csv", ".hidden/d.png"]
    files = {f"d/{name}": "" for name in ["a.png", "edges/a.png", *left]} | {"d/metadata.jsonl": [row], "far/e.png": ""}
    write_files(tmp_path, files)
    (tmp_path / "d/link").symlink_to(tmp_path / "far")
    reply = read([], "--dataset_name @d --caption_column text", trainer)
    expected = ['"tags"', "d/b.png", "d/a.txt", "d/extra/", "d/link/", "d/metadata.csv"]
    expected += ['"conditioning_image"', "d/edges/"] if trainer == DREAMBOOTH else []
    assert sorted(noted(reply, "")) == sorted(expected)
    assert reply["description"][1] == 'Captions from the column "text": 1 of 1. d/./a.png has "a".'


def test_captions_that_a_data_set_has_but_no_flag_asks_for_are_named(read):
    flags = "--instance_prompt dog --dataset_name @"
    table = read({"t/a.png": "", "t/metadata.jsonl": [{"file_name": "a.png", "text": "a"}]}, f"{flags}t")
    assert noted(table, "--caption_column") == ['"text"']
    bare = read(["b/train/3_x/a.png", "b/train/3_x/a.txt", "b/test/b.png"], f"{flags}b")
    assert noted(bare, "--caption_column text") == ["b/train/3_x/a.txt"]
    assert noted(bare, "repeats") == ["b/train/3_x"]
    assert noted(bare, "train split") == ["b/test/"]


def test_a_search_for_captions_that_finds_none_says_so(read_folder):
    reply = read_folder({"img/a.png": "", "img/a.tags": "x", "img/metadata.jsonl": ""}, "--instance_prompt dog")
    assert reply["description"][1:] == [
        "Captions from caption files: 0 of 1.",
        'Captions from --instance_prompt: 1 of 1. img/a.png has "dog".',
    ]
    assert noted(reply, "--caption_extension") == ["img/a.tags"]
    assert noted(reply, "--dataset_name") == ["img/metadata.jsonl"]


@pytest.mark.parametrize("extension", [".tags", "tags", ".TAGS"])
def test_another_extension(read, extension):
    files = {"img/a.png": "", "img/a.tags": "tags", "img/a.txt": "text"}
    reply = read(files, f"--instance_data_dir @img --instance_prompt dog --caption_extension {extension}")
    assert captions(reply) == [["tags"]]
    assert noted(reply, "") == ["img/a.txt"]


def test_each_caption_file_that_is_unread_empty_or_shared_is_named(read_folder, read):
    files = dict.fromkeys(
        ["img/a.png", "img/a.txt", "img/a.caption", "img/b.png", "img/gone.txt", "img/a.png.bak"], "x"
    )
    reply = read_folder(files | {"img/b.txt": " \n"}, "--instance_prompt dog")
    assert noted(reply, "no image has their name, or it has another") == ["img/a.caption", "img/gone.txt"]
    assert noted(reply, "are empty") == ["img/b.txt"]
    assert noted(read(["img/a.jpg"], "--instance_data_dir @img"), "several images") == ["img/a.txt"]
    unasked = read([], "--instance_data_dir @img --instance_prompt dog")
    assert noted(unasked, "--external_captions") == ["img/a.caption", "img/a.txt", "img/b.txt", "img/gone.txt"]


@pytest.fixture(params=["file", "cell"])
def read_caption(request, read):
    def run(caption, flags=""):
        files = {"d/a.png": "", "d/a.txt": caption}
        if request.param == "file":
            return read(files, f"--instance_data_dir @d --external_captions {flags}")
        files["rows.jsonl"] = [{"image": "d/a.png", "conditioning_image": "d/a.png", "text": caption}]
        return read(files, f"--jsonl_for_train @rows.jsonl {flags}", CONTROLNET)

    return run


@pytest.mark.parametrize("placeholder", ["[trigger]", "[Trigger]", "[name]"])
def test_a_placeholder_stands_for_the_instance_prompt(read_caption, placeholder):
    reply = read_caption(f"{placeholder} on grass", "--instance_prompt 'sks dog'")
    assert captions(reply) == [["sks dog on grass"]]
    assert noted(reply, "takes the place of") == ["d/a.png"]


def test_a_placeholder_may_be_in_the_prefix_or_suffix(read_caption):
    reply = read_caption("on grass,", "--instance_prompt sks --caption_prefix [trigger] --caption_suffix [name]")
    assert captions(reply) == [["sks on grass, sks"]]


def test_a_trigger_that_nothing_defines_is_refused(read_caption):
    (problem,) = read_caption("[trigger] on grass")["problems"]
    assert re.search(r"a.png holds \[trigger\].*--instance_prompt", problem)


def test_lines_are_joined_with_a_note_or_drawn(read_caption):
    joined = read_caption("a dog\na pup\na hound")
    assert captions(joined) == [["a dog a pup a hound"]]
    assert noted(joined, "joined. --enable_wildcard") == ["d/a.png"]
    drawn = read_caption("a dog \n\na pup\n", "--enable_wildcard --caption_prefix sks, --caption_suffix outside")
    assert captions(drawn) == [["sks, a dog outside", "sks, a pup outside"]]
    assert drawn["notes"] == {}


@pytest.mark.parametrize(
    ("caption", "remark"),
    [
        ("a {red|blue} dog", "--enable_wildcard"),
        ("a (red:1.2) dog", "as written"),
        ("photo of [filewords]", "as written"),
        ("sks ||| grass, sky", "as written"),
        ("rem (re:zero), :), {x}, a|b, 4:3 (wide)", None),
    ],
)
def test_syntax_that_is_trained_as_written_is_named(read_caption, caption, remark):
    reply = read_caption(caption)
    assert captions(reply) == [[caption]]
    assert noted(reply, remark or "") == (["d/a.png"] if remark else [])


@pytest.mark.parametrize(
    ("caption", "flags", "expected"),
    [
        (
            "sks, a,b ,c,",
            "--shuffle_caption --keep_tokens 1",
            [f"sks, {', '.join(order)}" for order in ["abc", "acb", "bac", "bca", "cab", "cba"]],
        ),
        ("sks, a, b", "--caption_tag_dropout_rate 0.5 --keep_tokens 1", ["sks", "sks, a", "sks, b", "sks, a, b"]),
        ("{a|b} {{c}} {|d}", "--enable_wildcard", ["a {c} ", "a {c} d", "b {c} ", "b {c} d"]),
        ("sks,a", "--shuffle_caption --keep_tokens 1", ["sks,a"]),
        ("{a|b}, c", "", ["{a|b}, c"]),
    ],
)
def test_each_variant_of_a_caption_is_as_likely_as_any_other(parts, caption, flags, expected):
    reply = parts("captions", caption=caption, flags=flags.split(), draws=3000)
    assert collections.Counter(reply["texts"]) == pytest.approx(dict.fromkeys(expected, 3000 / len(expected)), rel=0.15)
    assert reply["varies"] == (len(expected) > 1)


def test_images_are_held_out_with_all_their_repeats(read_folder):
    files = [f"img/3_dog/{number}.png" for number in range(10)]

    def held_out(flags):
        reply = read_folder(files, flags)
        names = noted(reply, "--validation_split")
        assert collections.Counter(images(reply)) == dict.fromkeys(set(files) - set(names), 3)
        return names

    assert [len(held_out(f"--validation_split {share}")) for share in (0, 0.01, 0.3, 0.39)] == [0, 1, 3, 3]
    chosen = held_out("--validation_split 0.3 --seed 1")
    assert held_out("--validation_split 0.3 --seed 2 --validation_seed 1") == chosen
    assert held_out("--validation_split 0.3 --seed 2") != chosen
    with pytest.raises(InputError, match="would hold out all 10"):
        held_out("--validation_split 1")
