"""Read data sets whose crops and labels are listed in CSV files."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fcformer_io.directories import Directory
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.reid.boxes import find_box_columns, has_precropped_images, is_box_format_ambiguous, parse_box
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.csv_cells import COLUMNS, find_columns, read_lines, read_table_header, reject_line_breaks
from fcformer_io.reid.label_checks import check_identity_names
from fcformer_io.reid.layouts import Layout
from fcformer_io.reid.names import JUNK_IDENTITY, ROLES, Role, normalize_identity, parse_camera

TABLE_SUFFIXES = (".csv", ".tsv")
_MISSING_VALUES = {"", "-", "?", "#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "None", "unknown", "Unknown"}
_UNKNOWN_IDENTITIES = {"unknown", "unidentified", "unlabeled", "unlabelled"}
_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)[.,]00?")
_NUMBER = re.compile(r"[\d.]+")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")
_CLASS_NUMBER = re.compile(r"[0-7]?\d")
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
_IDENTITY_HEADER = re.compile(r"person|ident|individual|subject|employee|customer|visitor|player|animal|reid|who")
_CAMERA_HEADER = re.compile(r"(cam|camera)(idx|index|num|nr|no|label)|(source|src)(cam|camera)(id)?")
_SAMPLE_SIZE = 50


class _CsvRow(NamedTuple):
    """One row of a CSV file: its unparsed labels, and all its cells."""

    line: int
    path: str
    identity: str
    camera: str
    track: str
    split: str
    cells: list[str]


class _Contents(NamedTuple):
    """The crops of a data set's CSV files by role, and the warnings from parsing them."""

    crops: dict[Role, list[Crop]]
    warnings: list[str]


class CsvTable:
    """A parsed CSV file of crops, with resolved image paths and boxes. An invalid or empty file raises `InputError`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._header = read_table_header(file)
        self._columns = find_columns(self._header, file)
        self._box_columns = find_box_columns(self._header.names)
        self._rows = [self._parse_row(line, cells) for line, cells in read_lines(file, self._header)]
        if not self._rows:
            raise InputError(f"{file} lists no crops. Add a line for each under the header.")
        box_indices = self._box_columns.indices if self._box_columns else []
        if len(box_indices) == 1 and all(len(_NUMBER.findall(row.cells[box_indices[0]])) < 2 for row in self._rows):
            self._box_columns = None  # a column `box` with single numbers is not a bounding box
        elif len(box_indices) > 1:
            self._reject_thousands_separators(box_indices)
        base = _find_base_directory(file, self._rows)
        self._files = [_find_existing_path(base, row.path) for row in self._rows]
        self._boxes = [self._parse_box(row) for row in self._rows]
        file_boxes = [(image, box) for image, box in zip(self._files, self._boxes, strict=True) if box]
        self._are_precropped = bool(file_boxes) and has_precropped_images(file_boxes, file)

    def iterate_crops(self) -> Iterator[tuple[Role, Crop]]:
        """Yield each row's split and `Crop`, once. Raise `InputError` for conflicting or implausible labels."""
        seen: dict[str | ImageBox, tuple[Role, Crop, int]] = {}
        roles = _infer_roles(self.file, self._rows)
        for row, role, image, box in zip(self._rows, roles, self._files, self._boxes, strict=True):
            camera = parse_label(row.camera, self.file, row.line)
            track = parse_label(row.track, self.file, row.line)
            camera, track = ["" if label == "-1" else label for label in (camera, track)]
            path = ImageBox(str(image), box) if box and not self._are_precropped else str(image)
            crop = Crop(path, self._parse_identity(row), camera, track)
            first_role, first_crop, line = seen.setdefault(path, (role, crop, row.line))
            if first_crop != crop:
                raise InputError(
                    f"Lines {line} and {row.line} of {self.file} label {row.path} differently. "
                    "Remove one or, if the image shows several identities, give each a bbox."
                )
            if line == row.line or role != first_role:
                yield role, crop
        self._check_columns([crop.identity for _, crop, _ in seen.values()], is_split="unsplit" not in roles)

    def list_warnings(self) -> list[str]:
        """Return a warning, with its fix, for each column that is ignored or may be misinterpreted."""
        warnings = []
        if self._are_precropped:
            warnings.append(f"The boxes of {self.file} are not used, because its images are crops already.")
        elif self._is_box_format_ambiguous():
            warnings.append(
                f"The boxes of {self.file} are read as left, top, width and height, but could be two corners each. "
                "Rename their column to xywh or xyxy."
            )
        identities = {row.identity for row in self._rows}
        are_class_numbers = len(identities) < 10 and all(map(_CLASS_NUMBER.fullmatch, identities))
        if self._header.names[self._columns["id"]] == "label" and are_class_numbers:
            warnings.append(
                f"The labels of {self.file} are read as identities, but may be classes. "
                "If they are identities, rename the column to pid."
            )
        missing_columns = ["person_id"] if self._is_id_header_generic else []
        missing_columns += [name for name in COLUMNS if name not in self._columns]
        if self._ignored_columns and missing_columns:
            warnings.append(
                f"These columns of {self.file} are not read: {format_truncated_list(list(self._ignored_columns))}. "
                f"If one is the {' or '.join(missing_columns)}, give it that name."
            )
        return warnings

    def rewrite_paths(self, new_path: Callable[[Path], str]) -> bytes | None:
        """Return the file's bytes with each path replaced by `new_path(image)`, or None if no path changes."""
        paths = [new_path(image) for image in self._files]
        if all(Path(path) == Path(row.path) for path, row in zip(paths, self._rows, strict=True)):
            return None
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._header.delimiter)
        writer.writerow(self._header.cells)
        for path, row in zip(paths, self._rows, strict=True):
            cells = row.cells.copy()
            cells[self._columns["path"]] = path if path[0].isalnum() else f"./{path}"  # prevent formula injection
            writer.writerow(cells)
        return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")

    def _reject_thousands_separators(self, box_indices: list[int]) -> None:
        """Raise `InputError` if all non-integers in the columns `box_indices` are like 1,210, which may mean 1210."""
        cells = ((row.line, row.cells[index].strip()) for row in self._rows for index in box_indices)
        separated_cells = ((line, cell) for line, cell in cells if "," in cell or "." in cell)
        line, first_cell = next(separated_cells, (0, ""))
        if _GROUPED_THOUSANDS.fullmatch(first_cell) and all(
            _GROUPED_THOUSANDS.fullmatch(cell) for _, cell in separated_cells
        ):
            raise InputError(
                f"Line {line} of {self.file} has the coordinate {first_cell}, which may have a thousands separator. "
                "Save the boxes as integers without one."
            )

    def _is_box_format_ambiguous(self) -> bool:
        """Return whether there is a box column whose name and values fit both xywh and xyxy."""
        if self._box_columns is None:
            return False
        header_name = self._header.names[self._box_columns.indices[0]]
        return is_box_format_ambiguous(header_name, [box for box in self._boxes if box])

    @cached_property
    def _ignored_columns(self) -> dict[str, int]:
        """The index of each ignored column, by its header."""
        used = {*self._columns.values(), *(self._box_columns.indices if self._box_columns else ())}
        return {cell: index for index, cell in enumerate(self._header.cells) if cell.strip() and index not in used}

    @property
    def _is_id_header_generic(self) -> bool:
        """Whether the identity column has a generic header, which could also mean a row number or a class."""
        return self._header.names[self._columns["id"]] in ("id", "label", "name")

    def _check_columns(self, identities: list[str], is_split: bool) -> None:
        """Raise `InputError` if an ignored column looks like the real identity, camera or split column.

        `identities` has each crop's parsed identity, and `is_split` says that the rows already have splits.
        """
        header_name = self._header.cells[self._columns["id"]]
        if self._is_id_header_generic:
            check_identity_names(
                identities, f"the column {header_name!r} of {self.file}", "Rename the identity column to person_id."
            )
        counts = Counter(identity for identity in identities if identity != JUNK_IDENTITY)
        is_row_number = self._is_id_header_generic and len(counts) > 2 and max(counts.values()) == 1
        candidates = defaultdict(list)
        for column_name, index in self._ignored_columns.items():
            name = self._header.names[index]
            values = {row.cells[index].strip() for row in self._rows} - _MISSING_VALUES
            if not 1 < len(values) < len(self._rows):
                continue
            if all(value.lower() in ROLES for value in values):
                if not is_split:
                    candidates["split"].append(column_name)
            elif _CAMERA_HEADER.fullmatch(name) or all(parse_camera(v) and v.lower().startswith("cam") for v in values):
                if "camera" not in self._columns:
                    candidates["camera"].append(column_name)
            elif is_row_number or (
                self._is_id_header_generic and self._has_other_grouping(index) and _IDENTITY_HEADER.search(name)
            ):
                candidates["person_id"].append(column_name)
        for column in ("person_id", "camera", "split"):
            if candidates[column]:
                is_numbering = is_row_number and column == "person_id"
                detail = f", and {header_name!r} gives each identity one crop" if is_numbering else ""
                column_names = format_truncated_list(list(map(repr, candidates[column])), separator=" or ")
                raise InputError(
                    f"In {self.file}, {column_names} looks like the "
                    f"{column} but is not read{detail}. Rename the correct column to {column}, or remove it."
                )

    def _has_other_grouping(self, index: int) -> bool:
        """Return whether column `index` is named like an identity and groups rows differently from the identities."""
        pairs = {(row.identity, row.cells[index].strip()) for row in self._rows}
        name = self._header.names[index]
        is_identity = name.endswith(("id", "name", "number", "no")) or _IDENTITY_HEADER.fullmatch(name)
        min_group_count = min(len(set(side)) for side in zip(*pairs, strict=True))
        return (
            bool(is_identity) and "track" not in name and min_group_count < 0.8 * len(pairs)
        )  # allow a few duplicate names

    def _parse_row(self, line: int, cells: list[str]) -> _CsvRow:
        """Extract the path and labels from `cells`. Raise `InputError` for an empty path or a multi-line value."""
        values = [cells[self._columns[name]].strip() if name in self._columns else "" for name in COLUMNS]
        path, identity, camera, track, split = values
        reject_line_breaks(values, self.file, line)
        if not path:
            raise InputError(f"Line {line} of {self.file} has no path. Fill it in, or remove the line.")
        return _CsvRow(line, path.replace("\\", "/"), identity, camera, track, split, cells)

    def _parse_identity(self, row: _CsvRow) -> str:
        """Return the normalized identity of `row`, or `JUNK_IDENTITY` if it is marked unknown. Raise if it is empty."""
        if not row.identity:  # merged spreadsheet cells are empty except in their first row
            raise InputError(f"Line {row.line} of {self.file} has no id. Fill it in, or write unknown to drop it.")
        if unicodedata.normalize("NFKC", row.identity).lower().rstrip(".") in _UNKNOWN_IDENTITIES:
            return JUNK_IDENTITY
        identity = parse_label(row.identity, self.file, row.line)
        return identity if identity else JUNK_IDENTITY

    def _parse_box(self, row: _CsvRow) -> Box | None:
        """Return the box of `row`, or None if it has none. Raise `InputError` for an invalid one."""
        if self._box_columns is None:
            return None
        cells = [row.cells[index].strip() for index in self._box_columns.indices]
        try:
            return parse_box(["" if cell in _MISSING_VALUES else cell for cell in cells], self._box_columns.are_corners)
        except ValueError as error:
            raise InputError(f"On line {row.line} of {self.file}, the box {' '.join(cells)!r} {error}") from error


class CsvLayout(Layout):
    """The layout of a data set in one CSV file, or in one for each split: `train.csv`, `query.csv`, `gallery.csv`."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.label_files = files
        self.description = "a CSV file" if len(files) == 1 else "a CSV file per split"
        self._retained_tables: dict[Path, CsvTable] | None = None

    def store_tables_in(self, tables: dict[Path, CsvTable]) -> None:
        """Make later parsing add each `CsvTable` to `tables`, by file. By default they are freed, to save memory."""
        self._retained_tables = tables

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        return self._contents.crops[role]

    def list_warnings(self) -> list[str]:
        return self._contents.warnings

    def iterate_files(self) -> Iterator[tuple[Path, list[str]]]:
        """Yield each directory of the crops with its file names, and their siblings below the CSV file's directory."""
        files = (crop.file for crops in self._contents.crops.values() for crop in crops)
        crop_directories = dict.fromkeys(Path(file).parent for file in files)
        table_directory = self.label_files[0].parent.resolve()
        directories = {path.resolve(): Directory(path) for path in crop_directories if path.is_dir()}
        parents = (path.parent for path in crop_directories if table_directory in path.resolve().parents)
        for parent in dict.fromkeys(parents):
            if parent.is_dir():
                for sibling in Directory(parent).children:
                    directories.setdefault(sibling.path.resolve(), sibling)
        return ((directory.path, directory.files) for directory in directories.values() if directory.is_readable)

    @cached_property
    def _contents(self) -> _Contents:
        """The crops of all files by role, sorted by path. Raises `InputError` if only some files have a split."""
        crops: dict[Role, list[Crop]] = defaultdict(list)
        warnings = []
        for table in map(CsvTable, self.label_files):
            if self._retained_tables is not None:
                self._retained_tables[table.file] = table
            warnings += table.list_warnings()
            for role, crop in table.iterate_crops():
                crops[role].append(crop)
        if "unsplit" in crops and len(crops) > 1:
            raise InputError(f"Only some CSV files in {self.root} name a split. Pass one of them.")
        for role_crops in crops.values():
            role_crops.sort(key=lambda crop: str(crop.path))  # row order must not affect the split or training
        return _Contents(crops, warnings)


def is_table_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is an existing file with a CSV or TSV suffix."""
    return os.fspath(path).lower().endswith(TABLE_SUFFIXES) and Path(path).is_file()


def _infer_roles(file: Path, rows: list[_CsvRow]) -> list[Role]:
    """Return each CSV row's split: from its split column, else the name of `file`, else directories like `train/`.

    Directories count only if every row has one and they differ; otherwise all rows are "unsplit". An invalid value in
    the split column raises `InputError`.
    """
    if any(row.split for row in rows):
        invalid_row = next((row for row in rows if row.split.lower() not in ROLES), None)
        if invalid_row:
            raise InputError(
                f"Line {invalid_row.line} of {file} has the split {invalid_row.split!r}. "
                "Write train, query, gallery, test or val, or remove the column to split the identities automatically."
            )
        return [ROLES[row.split.lower()] for row in rows]
    if file.stem.lower() in ROLES:
        return [ROLES[file.stem.lower()]] * len(rows)
    directory_names = [row.path.lower().split("/")[-2::-1] for row in rows]
    roles: list[Role] = [next((ROLES[name] for name in names if name in ROLES), "unsplit") for names in directory_names]
    return roles if "unsplit" not in roles and len(set(roles)) > 1 else ["unsplit"] * len(rows)


def parse_label(text: str, file: Path, line: int) -> str:
    """Normalize the cell `text` to an identity, camera or track. Missing-value markers become an empty string.

    "007" and "7.0" become "7". A rounded number such as 1.2E+15 raises an `InputError` that names `line` of `file`.
    """
    if text in _MISSING_VALUES:
        return ""
    if _ROUNDED_NUMBER.fullmatch(text):
        raise InputError(
            f"Line {line} of {file} has {text}, a long number that a spreadsheet has rounded, so that different "
            "labels may have become one. Export it again with that column formatted as text."
        )
    integer_match = _INTEGRAL_DECIMAL.fullmatch(text)
    return normalize_identity(integer_match[1] if integer_match else text)


def _find_base_directory(file: Path, rows: list[_CsvRow]) -> Path:
    """Return the directory that the paths in `rows` are relative to: the first in which a sampled path exists.

    The candidates are the directory of `file`, its `images`, and two ancestors, but never the working directory. If
    none fits, raise `InputError`.
    """
    sample = rows[:: max(1, len(rows) // _SAMPLE_SIZE)]
    for base in (file.parent, file.parent / "images", *file.resolve().parents[:3]):
        if any(_find_existing_path(base, row.path).is_file() for row in sample):
            return base
    raise InputError(
        f"The crops that {file} lists are not there, such as {file.parent / rows[0].path} on line {rows[0].line}. "
        "Make each path absolute, or relative to the CSV file's directory."
    )


def _find_existing_path(base: Path, relative_path: str) -> Path:
    """Return `base / relative_path` in the Unicode normalization that exists: macOS stores NFD, spreadsheets NFC.

    If no form exists, the path is returned as written.
    """
    if relative_path.isascii():
        return base / relative_path
    spellings = [base / relative_path, *(base / unicodedata.normalize(form, relative_path) for form in ("NFC", "NFD"))]
    return next(filter(Path.exists, spellings), spellings[0])
