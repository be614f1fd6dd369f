import numpy as np
import pytest

from fcformer import InputError
from fcformer.evaluation.score_embeddings import score_embeddings
from fcformer.inference.embeddings_file import read_embeddings
from fcformer.metrics.cmc import Labelled, score
from fcformer.metrics.expansion import Expansion
from fcformer.metrics.matching import Matching
from fcformer.metrics.reranking import Reranking

VALID_ARRAYS = {"features": np.array([[4, 0], [3, 1], [0, 2]], np.float32), "ids": [7, 7, 8], "cameras": [1, 2, 1]}


@pytest.fixture
def save_npz(tmp_path):
    def save_npz(name="crops.npz", **changes):
        np.savez(
            tmp_path / name, **{key: value for key, value in (VALID_ARRAYS | changes).items() if value is not None}
        )
        return tmp_path / name

    return save_npz


def test_single_camera_scores_serialize_to_json(project, save_npz):
    file = save_npz("one.npz", features=np.eye(4) + 1, ids=[1, 1, 2, 2], cameras=[1] * 4)
    assert project.run_json(f"fcformer eval --query {file} --gallery {file}")["same_camera_matches"] is True
    assert Matching(*[read_embeddings(file)] * 2).counts_same_camera is True


@pytest.mark.parametrize("method", [{}, {"rerank": Reranking(k1=5)}, {"expansion": Expansion()}])
def test_score_embeddings_matches_score_on_arrays(save_npz, method):
    rng = np.random.default_rng(0)
    splits = [Labelled(rng.normal(size=(n, 4)), *rng.integers(3, size=(3, n))) for n in (10, 40)]
    files = [save_npz(f"{index}.npz", **split._asdict()) for index, split in enumerate(splits)]
    assert score_embeddings(*files, **method) == score(*splits, **method).summary()


@pytest.mark.parametrize(
    "changes",
    [
        {"features": VALID_ARRAYS["features"].astype(np.float16) * 1000},
        {"features": np.asfortranarray(VALID_ARRAYS["features"], ">f8")},
        {"features": VALID_ARRAYS["features"].astype(np.int8)},
        {"ids": [7.0, 7.0, 8.0], "cameras": [b"1", b"2", b"1"]},
        {"ids": ["0007", "07", "8"], "paths": [b"\xff.jpg", b"b", b"c"]},
        {"format_version": 1, "notes": np.array([{"never": "read"}])},
    ],
)
def test_score_embeddings_is_invariant_to_dtypes_and_layout(save_npz, changes):
    expected = score_embeddings(save_npz(), save_npz("same.npz"))
    assert score_embeddings(save_npz(), save_npz("other.npz", **changes)) == expected
    assert score_embeddings(save_npz("other.npz", **changes), save_npz()) == expected


def test_read_embeddings_drops_junk_and_empties_unknown_labels(save_npz):
    features = [[np.nan, 0], [1, 0], [0, 1]]
    crops = read_embeddings(save_npz(features=features, ids=[-1, 0, 8], cameras=[1, -1, np.nan], tracks=[1, -1, 2]))
    assert [field.tolist() for field in crops[:4]] == [features[1:], ["0", "8"], ["-1", ""], ["", "2"]]


def test_score_embeddings_excludes_self_matches_and_warns_without_cameras(save_npz, capsys):
    file = save_npz(ids=[7, 8, 7], cameras=None, camids=[1, 2, 3])
    scores = score_embeddings(file, file)
    assert scores["rank1"] == 0
    assert scores["skipped_queries"] == 1
    assert any("'cameras'" in line and line.count(str(file)) == 1 for line in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": None, "feats": [1]}, "no array 'features'. It holds ids, cameras, feats"),
        ({"ids": None}, "no array 'ids'"),
        ({"ids": np.array([7, "a", None])}, "'ids' .* Python objects"),
        ({"features": np.ones(3)}, r"shape \(3,\)"),
        ({"features": np.ones((0, 2))}, r"shape \(0, 2\)"),
        ({"features": [["a"]] * 3}, "Save numbers"),
        ({"features": np.ones((3, 5))}, r"\b5\b.*bad\.npz.*\b2\b.*crops\.npz"),
        ({"features": [[1, 0], [np.nan, 0], [1e300, 0]]}, "not finite or too large: 1, 2"),
        ({"features": [[1, 0], [1, 0], [0, 0]]}, "all zero: 2"),
        ({"cameras": [1, 2]}, r"'cameras' .* shape \(3,\)"),
        ({"paths": [1, 2, 3]}, "'paths' .* Save text"),
        ({"ids": [7, np.nan, 8]}, "no id: 1"),
        ({"ids": [-1, -1, -1]}, "junk"),
        ({"format_version": 2, "features": None}, "Upgrade"),
        ({"format_version": "one"}, "not one number"),
    ],
)
def test_score_embeddings_names_invalid_file_and_defect(save_npz, changes, message):
    with pytest.raises(InputError, match=message) as error:
        score_embeddings(save_npz("bad.npz", **changes), save_npz())
    assert "bad.npz" in str(error.value)


def test_read_embeddings_rejects_missing_or_corrupt_file(tmp_path):
    file = tmp_path / "crops.npz"
    with pytest.raises(InputError, match=r"crops\.npz") as error:
        read_embeddings(file)
    assert error.value.__cause__ is None
    np.savez_compressed(file, **VALID_ARRAYS)
    content = file.read_bytes()
    np.savez(file, features=np.ones((3, 999)))
    bad_header = file.read_bytes().replace(b"999)", b"999(")
    for corrupt_content in (b"", b"features", content[:-30], content[:70] + bytes(30) + content[100:], bad_header):
        file.write_bytes(corrupt_content)
        with pytest.raises(InputError, match=r"crops\.npz") as error:
            read_embeddings(file)
        assert error.value.__cause__ is not None  # the decoder's error, and not a later check of the arrays
