import pytest

from fcformer_io.directories import Directory, walk, walk_files


@pytest.fixture
def root(tmp_path):
    for name in ("b/2.jpg", "b/1.jpg", "a/deep/3.jpg", "4.jpg", ".hidden/5.jpg", "__MACOSX/6.jpg", "b/.7.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def list_directories(root, **options):
    return [directory.relative_to(root).as_posix() for directory, _, _ in walk(root, **options)]


def test_walk_files_is_top_down_sorted_and_skips_dotfiles(root):
    assert [file.name for file in walk_files(root)] == ["4.jpg", "3.jpg", "1.jpg", "2.jpg"]


def test_walk_stops_at_max_depth(root):
    assert list_directories(root, max_depth=1) == [".", "a", "b"]


@pytest.mark.parametrize(
    ("aliases", "expected"), [(False, [".", "a", "a/deep", "b"]), (True, [".", "a", "a/deep", "b", "c"])]
)
def test_walk_visits_aliases_only_on_request(root, aliases, expected):
    (root / "c").symlink_to("b")
    assert list_directories(root, aliases=aliases) == expected


@pytest.mark.parametrize("aliases", [False, True])
def test_walk_does_not_follow_symlink_cycle(root, aliases):
    (root / "a/deep/up").symlink_to(root)
    assert list_directories(root, aliases=aliases) == [".", "a", "a/deep", "b"]


def test_children_exclude_symlink_to_ancestor(root):
    (root / "a/up").symlink_to(root)
    assert [child.name for child in Directory(root / "a").children] == ["deep"]


def test_self_referential_symlink_is_listed_as_file(root):
    (root / "loop").symlink_to("loop")
    assert Directory(root).files == ["4.jpg", "loop"]


def test_walk_reports_unlistable_directory(root):
    errors = []
    list(walk(root / "missing", on_error=errors.append))
    assert [error.filename for error in errors] == [str(root / "missing")]
