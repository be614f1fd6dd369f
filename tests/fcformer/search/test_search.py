import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fcformer

GALLERY = "data/people/bounding_box_test"


def test_image_gallery_and_embeddings_gallery_give_the_same_hits(project, run):
    project.run_json(f"fcformer embed {run} {GALLERY} -o g.npz")
    query = sorted(Path(GALLERY).iterdir())[3]
    results = [
        project.run_json(f"fcformer search {run} {query} data/people/query --gallery {gallery} --top 99")
        for gallery in (GALLERY, "g.npz")
    ]
    hits = [
        [(Path(hit["path"]).name, hit["id"]) for answer in result["queries"] for hit in answer["hits"]]
        for result in results
    ]
    assert hits[0] == hits[1]
    assert len(hits[0]) == 16 * 15
    assert hits[0][0] == (query.name, str(int(query.name[:4])))
    first = results[1]["queries"][0]
    assert first["hits"][0]["similarity"] == pytest.approx(1)
    assert first["nobody"] is None
    with Image.open(results[1]["path"]) as sheet:
        assert sheet.height > 16 * 160


def test_search_reports_no_match_below_the_threshold(project, run):
    gallery_image = min(Path(GALLERY).iterdir())
    command = f"fcformer search {run} {gallery_image} img.jpg --gallery {GALLERY} --threshold 0.9999"
    assert [answer["nobody"] for answer in project.run_json(command)["queries"]] == [False, True]
    assert "img.jpg: nobody" in project.run_command(command).stdout


def test_csv_output_escapes_formulas(project, run):
    for name in ("=1+1", 'Zo\u00eb, "Z"'):
        Path("gallery", name).mkdir(parents=True)
        shutil.copy("img.jpg", Path("gallery", name))
    project.run_json(f"fcformer search {run} img.jpg --gallery gallery --csv hits.csv")
    rows = list(csv.DictReader(Path("hits.csv").read_text("utf-8-sig").splitlines()))
    assert sorted(row["id"] for row in rows) == ["'=1+1", 'Zo\u00eb, "Z"']


def rewrite_arrays(save=np.savez, **changes):
    with np.load("g.npz") as stored:
        arrays = {name: changes.get(name, lambda array: array)(array) for name, array in stored.items()}
    save("g.npz", **{name: array for name, array in arrays.items() if array is not None})


@pytest.mark.parametrize(
    "change",
    [
        lambda: rewrite_arrays(np.savez_compressed),
        lambda: rewrite_arrays(features=np.asfortranarray),
        lambda: rewrite_arrays(features=lambda rows: rows.astype(">f8") * np.arange(1, 16)[:, None]),
        lambda: rewrite_arrays(paths=lambda _: None, ids=lambda ids: ids.astype(int)),
        lambda: shutil.rmtree(GALLERY),
    ],
)
def test_search_reads_any_npz_encoding_of_a_gallery(project, run, change):
    def list_hits():
        return [(hit.row, hit.id) for hit in fcformer.search(run, "img.jpg", "g.npz").answers[0].hits]

    fcformer.embed(run, GALLERY, "g.npz")
    expected = list_hits()
    change()
    assert list_hits() == expected
    assert project.run_json(f"fcformer search {run} img.jpg --gallery g.npz")["gallery"] == 15


@pytest.fixture(scope="module")
def embeddings_file(run, market, tmp_path_factory):
    path = tmp_path_factory.mktemp("embeddings") / "g.npz"
    fcformer.embed(run, market / "bounding_box_test", path)
    return path


def corrupt_one_byte():
    content = bytearray(Path("g.npz").read_bytes())
    content[20_000] ^= 1
    Path("g.npz").write_bytes(content)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: rewrite_arrays(model=lambda _: "0" * 32), "", "another model"),
        (lambda: None, "--feature global", "another --feature"),
        (lambda: rewrite_arrays(model=lambda _: None), "", "no array 'model'"),
        (lambda: rewrite_arrays(paths=lambda paths: paths[1:]), "", "one for each row"),
        (lambda: rewrite_arrays(paths=lambda paths: paths.astype(object)), "", "Python objects"),
        (lambda: rewrite_arrays(format_version=lambda _: 2), "", "format version 2"),
        (lambda: rewrite_arrays(features=lambda rows: rows * (np.arange(15) != 4)[:, None]), "", "Row 4"),
        (lambda: Path("g.npz").write_bytes(Path("g.npz").read_bytes()[:-99]), "", "as a whole .npz"),
        (corrupt_one_byte, "", "as a whole .npz"),
        (lambda: Path("g.npz").unlink(), "", "--gallery g.npz"),
        (lambda: Path("img.jpg").write_bytes(b""), "", "img.jpg"),
        (lambda: None, "--top 0", "--top must"),
        (lambda: None, "--threshold 70", "--threshold must"),
        (lambda: None, "--threshold 0.5 --calibration c.json", "--threshold or --calibration"),
        (lambda: None, "--calibration img.jpg", "another kind of file"),
    ],
)
def test_search_rejects_invalid_galleries_and_options(project, run, embeddings_file, change, options, message):
    shutil.copy(embeddings_file, "g.npz")
    change()
    assert message in project.expect_error(f"fcformer search {run} img.jpg --gallery g.npz {options}")


def test_search_streams_the_gallery_in_bounded_memory(project, run):
    model = fcformer.load(run, feature="global")
    features = np.random.default_rng(0).standard_normal((600_000, 64), np.float32)
    features[543_210] = model.embed("img.jpg")
    np.savez("g.npz", features=features, paths=np.arange(len(features)).astype(str), model=model.digest)
    tracemalloc.start()
    best = fcformer.search(model, "img.jpg", "g.npz").answers[0].hits[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert best.row == 543_210
    assert best.path == "543210"
    assert peak < features.nbytes / 2
