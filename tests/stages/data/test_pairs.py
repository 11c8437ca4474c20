import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rig.data import write_files
from seatrial.core.errors import BadInput
from seatrial.stages.data.pictures.reading import Pair, pixels_of
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.training.captions import Pairs


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


CAPTIONS = {f"图 {n:02d}.png": f"第{n}张，灰度 {10 * n}" for n in range(20)}
PICTURES = {name: png(Image.new("L", (5, 3), 10 * n)) for n, name in enumerate(CAPTIONS)}


def parquet(column):
    table = pyarrow.table({"Image": column, "Caption": [*CAPTIONS.values()], "id": [*range(20)]})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def table(header, separator=",", prefix=""):
    return header + "".join(f"{prefix}{n}{separator}{text}\r\n" for n, text in CAPTIONS.items())


FORMS = {
    "csv": PICTURES | {"a.csv": table("image,caption\n")},
    "from a spreadsheet": {f"images/{name}": one for name, one in PICTURES.items()}
    | {"a.CSV": table("说明表\r\n\r\n图片;描述\r\n", ";", "images\\").encode("gbk")},
    "imagefolder": {f"train/{name}": one for name, one in PICTURES.items()}
    | {
        "train/metadata.jsonl": "\n".join(
            json.dumps({"file_name": n, "text": [t]}) for n, t in CAPTIONS.items()
        )
    },
    "side by side": PICTURES
    | {name.replace(".png", ".txt"): f"\ufeff{text}\n" for name, text in CAPTIONS.items()},
    "parquet": {"a.parquet": parquet([{"bytes": one, "path": None} for one in PICTURES.values()])},
    "bare bytes": {"a.parquet": parquet([*PICTURES.values()])},
}


@pytest.fixture
def prepare(store, tmp_path):
    def prepare(files, told=None, **changes):
        path = write_files(tmp_path / "pairs", files)
        spec = DataSpec(**{"path": path, "image_size": 4, "val_share": 0.3, "vocab": 300} | changes)
        return prepare_data(
            spec, store, tmp_path / "out", (told if told is not None else []).append
        )

    return prepare


def test_a_path_that_goes_through_a_parent_finds_its_pictures(prepare, tmp_path):
    data = prepare(FORMS["csv"], path=tmp_path / "pairs/../pairs")
    assert sum(len(Pairs(data.tokens, split)) for split in ("train", "val")) == len(CAPTIONS)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_each_picture_its_own_caption(prepare, form):
    data, found = prepare(FORMS[form]), {}
    tokenizer = load_tokenizer(str(data.tokenizer)).tokenizer
    for pairs in (Pairs(data.tokens, split) for split in ("train", "val")):
        for n in range(len(pairs)):
            found[tokenizer.decode(pairs.caption(n).tolist())] = {*pairs.picture(n).flatten()}
    assert found == {text: {10 * n} for n, text in enumerate(CAPTIONS.values())}


def test_what_is_left_out_is_counted_and_a_table_reaches_nothing_outside(prepare, tmp_path):
    (tmp_path / "secret.png").write_bytes(PICTURES["图 01.png"])
    more = f"cut.png,a\n../secret.png,b\n{tmp_path}/secret.png,c\n图 01.png,\n"
    files = PICTURES | {"a.csv": table("image,caption\n") + more}
    files |= {"cut.png": PICTURES["图 01.png"][:45], "alone.png": PICTURES["图 01.png"]}
    data = prepare(files, told := [])
    assert data.account.dropped == {"unreadable": 3, "no_caption": 2}
    assert ("a.csv, line 22" in told[0].text, "no caption" in told[1].text) == (True, True)
    with pytest.raises(BadInput, match="line 22"):
        prepare(files, strict=True)


def test_a_changed_picture_is_prepared_again(prepare):
    before = prepare(FORMS["csv"])
    assert prepare({}).findings.metrics["data/reused"] == 1
    after = prepare({"图 01.png": png(Image.new("L", (5, 3), 11))})
    assert after.account.tokens_hash != before.account.tokens_hash


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        (PICTURES, {}, "holds no captions"),
        ({"a.csv": table("image,caption\n")}, {}, "no picture with a caption"),
        ({"a.csv": "image,caption_en,caption_zh\na,b,c"}, {}, "one of: caption_en, caption_zh"),
        (FORMS["csv"], {"text_key": "captoin"}, "Did you mean caption"),
        ({"a.csv": "image,id\na,1"}, {}, "one of: id"),
        (FORMS["csv"], {"languages": ["zh"]}, "data.languages is for a corpus of text"),
        (FORMS["csv"], {"val_share": 1e-9}, "leaves no picture"),
        ({"a.parquet": b"PAR1"}, {}, "cannot be read as Parquet"),
    ],
)
def test_bad_input_is_named(prepare, files, changes, message):
    with pytest.raises(BadInput, match=message):
        prepare(files, **changes)


def test_a_picture_is_taken_as_a_viewer_shows_it():
    def pixels(content):
        return pixels_of(Pair("", content, "a"), 2)

    assert (pixels(png(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))) == 255).all()
    assert (pixels(png(Image.fromarray(np.full((2, 2), 2**15, np.uint16)))) == 128).all()
    (turned := Image.Exif())[0x0112] = 3
    corner = Image.fromarray(np.array([[255, 0], [0, 0]], np.uint8))
    assert pixels(png(corner, exif=turned))[..., 0].tolist() == [[0, 0], [0, 255]]
    assert "pixels" in pixels(png(Image.new("1", (9000, 9000))))
