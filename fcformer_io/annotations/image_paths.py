"""Finding the images of an annotation file, whatever path the exporting machine wrote.

Only names in a directory's listing are ever returned, so no path in an annotation can lead outside.
"""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from fcformer_io.directories import MAX_SEARCH_DEPTH, walk

_MAX_DEPTH = MAX_SEARCH_DEPTH + 2  # images may be two levels below their annotations, as in images/train


class ImageFinder:
    """Resolves the image paths in annotations to files. It caches directory listings, to avoid a `stat` per file."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, dict[str, str]] = {}
        self._normalized_listings: dict[str, dict[str, str]] = {}

    def locate(self, names: Collection[str], candidates: Iterable[Path], recursive: bool = True) -> dict[str, str]:
        """Map each of the annotated paths `names` to an existing file. Names that are not found are omitted.

        The `candidates` directories are searched in order. If they have fewer than half of `names` and `recursive` is
        set, the tree below `root` is searched too.
        """
        directories = [str(directory) for directory in dict.fromkeys(candidates) if directory.is_dir()]
        paths = {name: _to_posix_path(name) for name in names}
        matches = self._search_directories(paths, directories)
        # If the majority are in the candidates, a file of the same name elsewhere probably belongs to another split.
        if recursive and len(matches) < len(names) / 2:
            matches = self._search_tree(paths) | matches
        return matches

    def _search_directories(self, paths: dict[str, str], directories: list[str]) -> dict[str, str]:
        """Find annotated images below `directories`, dropping leading directories of each path until a file matches.

        `paths` maps each name in the annotations to its POSIX form. Return {name: file} for those that are found.
        """
        by_parent = defaultdict(list)
        for name, path in paths.items():
            parent, _, base_name = path.rpartition("/")
            by_parent[parent].append((name, base_name))
        matches: dict[str, str] = {}
        for parent, members in by_parent.items():
            # The exporter's directories may be gone, so successively shorter suffixes of the path are tried.
            parts = parent.split("/") if parent else []
            resolved = [
                self._resolve_subdirectory(base, parts[start:])
                for start in range(len(parts) + 1)
                for base in directories
            ]
            matches |= self._match_base_names(members, [directory for directory in resolved if directory])
        return _drop_collisions(matches, paths)

    def _match_base_names(self, members: list[tuple[str, str]], directories: list[str]) -> dict[str, str]:
        """Return {annotated path: file} for the (annotated path, file name) `members` that are in one of `directories`.

        An exact file name has priority over one that differs in case, Unicode form or URL escapes.
        """
        matches: dict[str, str] = {}
        for get_listing, to_key in ((self._get_listing, str), (self._get_normalized_listing, _normalize_path)):
            for directory in directories:
                if not members:
                    return matches
                listing = get_listing(directory)
                unmatched = []
                for name, base_name in members:
                    if file := listing.get(to_key(base_name)):
                        matches[name] = file
                    else:
                        unmatched.append((name, base_name))
                members = unmatched
        return matches

    def _search_tree(self, paths: dict[str, str]) -> dict[str, str]:
        """Find annotated images anywhere below `root`, each as the one file whose path shares the longest ending.

        `paths` maps each name in the annotations to its POSIX form. Return {name: file}, omitting ties and missing
        files.
        """
        matches = {}
        for name, path in paths.items():
            parts = _normalize_path(path).split("/")
            lengths = {file: _count_common_suffix(parts, file) for file in self._by_normalized_name.get(parts[-1], ())}
            best = [file for file, length in lengths.items() if length == max(lengths.values())]
            if len(best) == 1:
                matches[name] = best[0]
        return _drop_collisions(matches, paths)

    @cached_property
    def _by_normalized_name(self) -> dict[str, list[str]]:
        """The paths of the files below `root`, by their case-folded file name."""
        files = defaultdict(list)
        for directory, _, names in walk(self.root, _MAX_DEPTH):
            for name in names:
                files[_normalize_path(name)].append(str(directory / name))
        return files

    def _resolve_subdirectory(self, directory: str, parts: list[str]) -> str | None:
        """Return the path `parts` below `directory`, or None if a part is not in its parent's listing."""
        for part in parts:
            child = self._get_listing(directory).get(part)
            if child is None:
                return None
            directory = child
        return directory

    def _get_listing(self, directory: str) -> dict[str, str]:
        """Return {entry name: path} for `directory`, cached, including dotfiles. A missing directory gives {}."""
        if directory not in self._listings:
            entries = os.scandir(directory) if Path(directory).is_dir() else ()
            self._listings[directory] = {entry.name: entry.path for entry in entries}
        return self._listings[directory]

    def _get_normalized_listing(self, directory: str) -> dict[str, str]:
        """Return the paths of the entries of `directory` by case-folded name, cached."""
        if directory not in self._normalized_listings:
            entries = sorted(self._get_listing(directory).items())
            self._normalized_listings[directory] = {_normalize_path(name): path for name, path in entries}
        return self._normalized_listings[directory]


def get_image_root(file: Path) -> Path:
    """Return the directory of the annotation `file`, or its parent if that directory is named `annotations`."""
    return file.parent.parent if file.parent.name.lower() == "annotations" else file.parent


def get_base_name(path: str) -> str:
    """Return the file name at the end of `path`, which may be a Windows path or a URL."""
    return _to_posix_path(path).rpartition("/")[2]


def _to_posix_path(annotated_path: str) -> str:
    """Return `annotated_path` with forward slashes and no URL query. For Label Studio, return the query's `d=`."""
    if "?" in annotated_path and "/" in annotated_path:
        address, _, query = annotated_path.partition("?")
        annotated_path = query.removeprefix("d=") if query.startswith("d=") else address
    return annotated_path.replace("\\", "/")


def _drop_collisions(matches: dict[str, str], paths: dict[str, str]) -> dict[str, str]:
    """Return `matches`, {annotated name: file}, without the ambiguous names where several resolved to one file.

    If cam1/0001.jpg and cam2/0001.jpg do, only a name that the file's path ends in is kept. `paths` has each name's
    POSIX form.
    """
    if len(set(matches.values())) == len(matches):
        return matches
    counts = Counter(file for file, _ in {(file, paths[name]) for name, file in matches.items()})
    return {
        name: file
        for name, file in matches.items()
        if counts[file] == 1 or ("/" in paths[name] and Path(file).as_posix().endswith(f"/{paths[name]}"))
    }


def _count_common_suffix(parts: list[str], file: str) -> int:
    """Count the trailing components that the normalized path `parts` shares with `file`."""
    pairs = zip(reversed(parts), reversed(Path(_normalize_path(file)).parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _normalize_path(path: str) -> str:
    """Return `path` case-folded, in Unicode NFC and with URL escapes decoded, for comparison across systems."""
    return unicodedata.normalize("NFC", unquote(path)).casefold()
