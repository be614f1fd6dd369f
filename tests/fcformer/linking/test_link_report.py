import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fcformer.linking import report
from fcformer.linking.identities import Appearance, Identity, SequenceSummary, Thumbnail
from fcformer_io.output_kinds import REPORT_KIND

MARKUP_TEXT = '<b>&"{{ 7*7 }}' + "x" * 80
SUMMARY = SequenceSummary("gate", 100, 1200, 9, 4, 1, 5, 30, [], None)


def encode_jpeg(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, "JPEG")
    return file.getvalue()


JPEG = encode_jpeg(96, 96)


def create_identity(number, scores=(), crop_count=3, sequence="gate"):
    """Return an identity whose appearance at index i has track ID i and spans 10 i to 10 i + 5 seconds."""
    appearances = []
    for index, score in enumerate([None, *scores]):
        start = 10 * index
        thumbnails = [Thumbnail(start + offset, JPEG) for offset in range(crop_count)]
        appearances.append(Appearance(sequence, index, start, start + 5, start, start + 5, 6, thumbnails, score))
    return Identity(number, "person", appearances)


def render_report(directory, identities, summary=SUMMARY):
    report.write_link_report(directory / "report.html", [summary], identities)
    return (directory / "report.html").read_text("utf-8")


def find_identity_numbers(html):
    return [int(number) for number in re.findall(r'id="identity-(\d+)"', html)]


def test_page_in_browser(tmp_path, browser):
    scores = {"before": {"IDF1": 58.94, "switches": 1200.0}, "after": {"IDF1": 72.5, "switches": 7.0}}
    summaries = [SUMMARY, SUMMARY._replace(name=MARKUP_TEXT, motion_only_classes=[MARKUP_TEXT], scores=scores)]
    shared_identity = create_identity(4, [5, 0.0])._replace(class_name=MARKUP_TEXT)
    shared_identity.appearances[2] = shared_identity.appearances[2]._replace(sequence=MARKUP_TEXT)
    identities = [create_identity(1), create_identity(2, [2] * 9), create_identity(3, [1], 0), shared_identity]
    report.write_link_report(tmp_path / "report.html", summaries, identities)
    page = browser.new_page()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.add_style_tag(content=".identity { content-visibility: visible }")  # it would clip any overflow

    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert find_identity_numbers(page.content()) == [4, 3, 2, 1]
    assert page.locator(".sequence h3").all_inner_texts() == ["gate", MARKUP_TEXT]
    assert page.locator("#identity-4 .axis b").all_inner_texts() == ["gate", MARKUP_TEXT]
    assert MARKUP_TEXT in page.locator(".warning").inner_text()
    assert page.locator(".scores td").all_inner_texts() == ["58.9%", "72.5%", "1,200", "7"]
    captions = page.locator("#identity-4 .pair figcaption").all_inner_texts()
    assert [text.split()[1:] for text in captions] == [
        ["0", "0:02.0"],
        ["1", "0:10.0"],
        ["1", "0:12.0"],
        ["2", "0:20.0"],
    ]
    assert page.locator("#identity-3 .pair .missing").count() == 2
    for width in (1366, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate("""[...document.querySelectorAll('.pair')].every(({children: [before, after]}) =>
            before.offsetTop === after.offsetTop && before.offsetLeft < after.offsetLeft)""")
        lane, bar = (page.locator(f"#identity-2 {name}").nth(4).bounding_box() for name in (".lane", ".bar"))
        assert (bar["x"] - lane["x"]) / lane["width"] == pytest.approx(0.4, abs=0.01)
        assert bar["width"] / lane["width"] == pytest.approx(0.05, abs=0.01)
    page.close()


@pytest.mark.parametrize("identity_count", [0, 1])
def test_page_without_joins_crops_or_duration(tmp_path, identity_count):
    name = "caf\udce9"  # from a file name that is not UTF-8
    identities = [create_identity(1, crop_count=0, sequence=name)] * identity_count
    html = render_report(tmp_path, identities, SUMMARY._replace(name=name, duration_seconds=0))
    assert REPORT_KIND.signature.decode() in html
    assert html.count('class="bar"') == identity_count
    assert 'class="join"' not in html
    assert 'id="omitted"' not in html


@pytest.mark.parametrize(("limit", "value"), [("MAX_IDENTITIES", 3), ("MAX_JPEG_BYTES", 20 * len(JPEG))])
def test_page_omits_identities_past_limit(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(report, limit, value)
    html = render_report(tmp_path, [create_identity(number, [10 - number]) for number in range(1, 10)])
    assert find_identity_numbers(html) == [9, 8, 7]
    assert re.findall(r"\d+", re.search(r'id="omitted">(.*)', html)[1]) == ["3", "9"]


@given(st.lists(st.floats(0, 9), max_size=3 * report.MAX_JOINS), st.integers(0, 12))
def test_segments_keep_least_certain_joins_within_limits(scores, crop_count):
    segments = report._select_segments(create_identity(1, scores, crop_count).appearances)
    joins = [segment for segment in segments if segment.joined_to]
    assert sorted(join.appearance.join_score for join in joins) == sorted(scores)[: report.MAX_JOINS]
    assert all(join.joined_to.source_track == join.appearance.source_track - 1 for join in joins)
    context_crops = [crop for segment in segments for crop in segment.context_crops]
    join_crops = {crop for join in joins for crop in join.join_crops}
    available_crops = {crop for segment in segments for crop in segment.appearance.thumbnails} - join_crops
    assert len(context_crops) == len(available_crops.intersection(context_crops))
    assert len(context_crops) == min(len(available_crops), report.MAX_CONTEXT_CROPS)
