"""Both tokenizers give transformers' ids, from every form of their files."""

import json
import random
import shutil
import unicodedata

import pytest
import transformers
from sentencepiece import sentencepiece_model_pb2
from support.probe import InputError
from support.tiny_flux import CORPUS, write_clip_vocabulary, write_t5_vocabulary

CLASSES = {"clip": transformers.CLIPTokenizer, "t5": transformers.T5Tokenizer}
COMPONENTS = {"clip": "tokenizer", "t5": "tokenizer_2"}

AWKWARD = [
    *("", " ", "  a  b ", "\t", "\r\n", "\x00", "\x0b", "\x1c", "\x7f", "\x85", "\xa0", "\xad", "\u3000", "\u2028"),
    *("\ufeff", "\ufffd", "\u200b", "\u200d", "\u202e", "\u2581", "\u2581\u2581a\u2581", "\U0010ffff", "\ue000"),
    *("e\u0301", "\u0301", "a\u0323\u0307\u0301", "\u212b", "\u1112\u1161\u11ab", "\uff76\uff9e", "\xaa\u0301"),
    *("\u0130stanbul", "\u039f\u0394\u039f\u03a3", "\u1e9e", "\u01c5", "\ufb01n", "\uff21\uff22", "\u2460", "\u2167"),
    *("\xbd", "x\xb2", "\u0663\u0664", "\u2122", "\u2026", "\u201cit\u2019s\u201d", "\u0645\u0631\u062d\u0628\u0627"),
    *("\U0001f600", "\U0001f469\u200d\U0001f4bb", "\U0001f1ef\U0001f1f5", "1\ufe0f\u20e3", "\u0915\u094d\u0937\u093f"),
    *("!", "wow!!", "-------", "IT'S", "'", "''s", "'sup", "don't", "2024", "&amp;", "a_b", "</w>", "#version", "\\n"),
    *("<|endoftext|>", "<|startoftext|>", "<|ENDOFTEXT|>!", "<|StartOfText|>", "<|endoftext", "<cat>", "<CAT>", "sks"),
    *("</s>", "<pad>", "<unk>", "<s>", "<extra_id_0>", "<extra_id_99>", "<extra_id_100>", "\uff1c/s\uff1e"),
]


def varied_texts(count, words=()):
    """The awkward cases alone, then seeded mixtures of them, ordinary words and random characters."""
    rng = random.Random(0)
    words = [*" ".join(CORPUS).split(), *words]

    def character():
        # Libraries differ on the newest characters, by the version of Unicode that each was built with.
        while True:
            sign = chr(rng.randrange(rng.choice([0x80, 0x500, 0x3400, 0x20000])))
            if unicodedata.ucd_3_2_0.category(sign) not in ("Cn", "Cs"):
                return sign

    def part():
        word = rng.choice(words)
        return rng.choice([word, word, word.upper(), word.title(), rng.choice(AWKWARD), character() + character()])

    mixtures = ["".join(part() + rng.choice(["", " ", " "]) for _ in range(rng.randrange(25))) for _ in range(count)]
    return [*AWKWARD, *CORPUS, "ab" * 20_000, *mixtures]


def assert_same_ids(probe, kind, folder, texts, length=40, reference_folder=None):
    reference = CLASSES[kind].from_pretrained(reference_folder or folder)
    result = probe("tokenize", kind=kind, folder=folder, texts=texts, length=length)
    expected = reference(texts, padding="max_length", max_length=length, truncation=True).input_ids
    wrong = [
        (text, ours, theirs)
        for text, ours, theirs in zip(texts, result["ids"], expected, strict=True)
        if ours != theirs
    ]
    assert not wrong[:1], f"{len(wrong)} of {len(texts)} texts differ"
    assert result["counts"] == [len(ids) for ids in reference(texts, verbose=False).input_ids]
    assert result["vocab_size"] == len(reference)


def write_json(file, value):
    file.write_text(json.dumps(value))


def edit_json(file, edit):
    value = json.loads(file.read_text(encoding="utf-8"))
    edit(value)
    write_json(file, value)


@pytest.fixture
def copy_of(tiny_flux, tmp_path):
    def copy(kind, *names):
        for name in names:
            shutil.copy(tiny_flux / COMPONENTS[kind] / name, tmp_path)
        return tmp_path

    return copy


@pytest.mark.parametrize("config", [[], ["tokenizer_config.json"]], ids=str)
@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("clip", ["vocab.json", "merges.txt"]),
        ("clip", ["tokenizer.json"]),
        ("t5", ["spiece.model"]),
        ("t5", ["tokenizer.json"]),
    ],
    ids=str,
)
def test_every_file_form(probe, copy_of, kind, files, config):
    assert_same_ids(probe, kind, copy_of(kind, *files, *config), varied_texts(300), length=120)


@pytest.mark.parametrize(("kind", "length"), [("clip", 2), ("clip", 3), ("clip", 77), ("t5", 1), ("t5", 512)])
def test_cutting_and_padding(probe, tiny_flux, kind, length):
    assert_same_ids(probe, kind, tiny_flux / COMPONENTS[kind], ["a " * count for count in range(0, 530, 5)], length)


@pytest.mark.parametrize(
    "files",
    [["vocab.json", "merges.txt"], ["tokenizer.json", "tokenizer_config.json"], ["vocab.json", "merges.txt", "listed"]],
    ids=str,
)
def test_tokens_are_added_as_add_tokens_adds_them(probe, copy_of, tmp_path_factory, files):
    folder = copy_of("clip", *(name for name in files if name != "listed"))
    reference = transformers.CLIPTokenizer.from_pretrained(folder)
    if "listed" in files:  # As version 4 saves it.
        listed = {id: token.__getstate__() for id, token in reference.added_tokens_decoder.items()}
        write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": listed})
    added, texts = ["<cat>", '<Toy "é">', "sks"], varied_texts(60, ['<toy "é">'])
    reference.add_tokens(added)
    expected = reference(texts, padding="max_length", max_length=40, truncation=True).input_ids
    assert probe("tokenize", kind="clip", folder=folder, added=added, texts=texts, length=40)["ids"] == expected

    saved = tmp_path_factory.mktemp("saved")
    probe("add_tokens", folder=folder, added=["<earlier>"], to=saved)
    probe("add_tokens", folder=folder, added=added, to=saved)
    assert probe("tokenize", kind="clip", folder=saved, texts=texts, length=40)["ids"] == expected
    assert_same_ids(probe, "clip", saved, texts)


@pytest.mark.parametrize("added", [[""], ["<cat> "], ["a"], ["<|endoftext|>"], ["<cat>", "<CAT>"]], ids=str)
def test_a_token_that_is_not_new_is_refused(probe, tiny_flux, tmp_path, added):
    with pytest.raises(InputError, match="the new token"):
        probe("add_tokens", folder=tiny_flux / "tokenizer", added=added, to=tmp_path)
    assert not any(tmp_path.iterdir())


def test_merges_as_older_versions_wrote_them(probe, copy_of):
    folder = copy_of("clip", "tokenizer.json")
    edit_json(
        folder / "tokenizer.json", lambda file: file["model"].update(merges=[*map(" ".join, file["model"]["merges"])])
    )
    assert_same_ids(probe, "clip", folder, varied_texts(50))


def test_merges_saved_on_windows(probe, tiny_flux, copy_of):
    folder = copy_of("clip", "vocab.json", "merges.txt")
    merges = folder / "merges.txt"
    merges.write_text(merges.read_text(encoding="utf-8") + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert_same_ids(probe, "clip", folder, CORPUS, reference_folder=tiny_flux / "tokenizer")


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"pad_token": "!"}},
        {"tokenizer_config.json": {"pad_token": "<|endoftext|>"}, "special_tokens_map.json": {"pad_token": "!"}},
        {"tokenizer_config.json": {"added_tokens_decoder": {}}, "special_tokens_map.json": {"pad_token": "!"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<|endoftext|>", "normalized": True}}},
        {"tokenizer_config.json": {"pad_token": "<new>", "additional_special_tokens": ["<cat>"]}},
        {"added_tokens.json": {"sks": 1001, "<CAT>": 1000}},
    ],
    ids=str,
)
def test_special_tokens_come_from_the_small_files(probe, tmp_path, files):
    write_clip_vocabulary(tmp_path)
    for name, contents in files.items():
        write_json(tmp_path / name, contents)
    assert_same_ids(probe, "clip", tmp_path, varied_texts(100))


@pytest.mark.parametrize("kind", CLASSES)
def test_added_tokens(probe, tiny_flux, tmp_path, kind):
    tokenizer = CLASSES[kind].from_pretrained(tiny_flux / COMPONENTS[kind])
    alone = transformers.AddedToken("sks", single_word=True, lstrip=True, rstrip=True)
    tokenizer.add_tokens(["<cat>", "<cat> toy", transformers.AddedToken("<CAT>", normalized=False), alone])
    tokenizer.save_pretrained(tmp_path)
    assert_same_ids(probe, kind, tmp_path, varied_texts(200, ["<cat>", "<cat>  toy", "sks"] * 5), length=120)


def test_t5_with_fewer_sentinels(probe, tmp_path):
    write_t5_vocabulary(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"extra_ids": 3})
    assert_same_ids(probe, "t5", tmp_path, AWKWARD)


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:1000])


def cut_after_the_pieces(folder):
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "spiece.model").read_bytes())
    (folder / "spiece.model").write_bytes(type(model)(pieces=model.pieces).SerializeToString())


def damage_the_table(folder):
    model = (folder / "spiece.model").read_bytes()
    trie = model.index(b"nmt_nfkc") + 16
    (folder / "spiece.model").write_bytes(model[:trie] + b"\xff" * 64 + model[trie + 64 :])


def make_bpe(folder):
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "spiece.model").read_bytes())
    model.trainer_spec.model_type = model.trainer_spec.BPE
    (folder / "spiece.model").write_bytes(model.SerializeToString())


def replace(name, contents):
    return lambda folder: (folder / name).write_text(contents)


@pytest.mark.parametrize(
    ("kind", "files", "damage", "message"),
    [
        ("clip", [], None, "neither tokenizer.json nor vocab.json"),
        ("clip", ["vocab.json"], None, "cannot read .*merges.txt"),
        ("clip", ["vocab.json", "merges.txt"], cut("vocab.json"), "vocab.json is malformed"),
        ("clip", ["vocab.json"], replace("merges.txt", "zz top"), 'merges.txt holds the merge "zz top"'),
        ("clip", [], replace("tokenizer.json", '{"added_tokens": [], "model": {"type": "Unigram"}}'), "not a CLIP"),
        ("clip", [], replace("tokenizer_config.json", '{"tokenizer_class": "T5Tokenizer"}'), '"tokenizer_class"'),
        ("clip", ["vocab.json", "merges.txt"], replace("added_tokens.json", '{"<x>": 1e110}'), "an impossible id"),
        ("t5", ["spiece.model"], replace("tokenizer_config.json", '{"extra_ids": 1e110}'), 'impossible "extra_ids"'),
        ("t5", [], None, "neither tokenizer.json nor spiece.model"),
        ("t5", ["spiece.model"], cut("spiece.model"), "spiece.model is cut short"),
        ("t5", ["spiece.model"], cut_after_the_pieces, "spiece.model is cut short"),
        ("t5", ["spiece.model"], make_bpe, "is not Unigram"),
        ("t5", ["spiece.model"], damage_the_table, "damaged normalisation table"),
        ("t5", [], replace("spiece.model", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("t5", [], replace("tokenizer.json", '{"added_tokens": []}'), "tokenizer.json is malformed"),
        ("t5", [], replace("tokenizer_config.json", '{"padding_side": "left"}'), '"padding_side" is "left"'),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(probe, copy_of, kind, files, damage, message):
    folder = copy_of(kind, *files)
    if damage:
        damage(folder)
    with pytest.raises(InputError, match=message):
        probe("tokenize", kind=kind, folder=folder, texts=["a"], length=8)


@pytest.mark.parametrize("kind", CLASSES)
def test_bad_arguments_are_refused(probe, tiny_flux, kind):
    folder = tiny_flux / COMPONENTS[kind]
    with pytest.raises(InputError, match='not UTF-8 at byte 3, after "caf"'):
        probe("tokenize", kind=kind, folder=folder, texts=[list("café au lait".encode("latin-1"))], length=8)
    with pytest.raises(InputError, match="length of 0 is too short"):
        probe("tokenize", kind=kind, folder=folder, texts=["a"], length=0)


@pytest.mark.parametrize(
    ("kind", "settings", "files"),
    [
        ("clip", "flux1-dev/tokenizer", ["vocab.json", "merges.txt"]),
        ("clip", "sd15/tokenizer", ["vocab.json", "merges.txt"]),
        ("clip", "sd21/tokenizer", ["vocab.json", "merges.txt"]),
        ("clip", "sdxl/tokenizer_2", ["vocab.json", "merges.txt"]),
        ("t5", "flux1-dev/tokenizer_2", ["tokenizer.json"]),
        ("t5", "flux1-dev/tokenizer_2", ["spiece.model"]),
    ],
    ids=str,
)
def test_published_vocabularies(probe, published, tmp_path, kind, settings, files):
    for file in [*(published / settings).glob("*.json"), *(published / "tokenizers" / kind / name for name in files)]:
        shutil.copyfile(file, tmp_path / file.name)
    vocabulary = json.loads((published / "tokenizers/clip/vocab.json").read_text(encoding="utf-8"))
    words = [token.removesuffix("</w>") for token in vocabulary]
    assert_same_ids(probe, kind, tmp_path, varied_texts(3000, words), length=77 if kind == "clip" else 512)
