"""Format recognition sees the same text in every encoding."""

import pytest

from fcformer_io.text_files import read_first_lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_read_first_lines_ignores_encoding_and_line_endings(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("path,id\r\na,1\rb,2\n".encode(encoding))
    assert read_first_lines(tmp_path / "a.csv") == ["path,id", "a,1", "b,2"]
