import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oil
from oil.choices import MAX_THUMBNAIL_BYTES, Review, ReviewChoice
from oil.classes import CLASSES, OccluderClass
from oil.library import Cutout, LibraryWriter

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP_TEXT = '</script><img src=x onerror="document.title=`run`">{{ 7*7 }}'


@pytest.fixture
def open_review(project, browser):
    """Yield a function that opens the review page. Then assert that no page had an error or fetched a URL."""
    context = browser.new_context(viewport={"width": 1366, "height": 650})
    errors = []
    requests = []

    def open_page(init_script=""):
        page = context.new_page()
        page.add_init_script(init_script)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(Path(project.run_json("fcformer-oil review")["path"]).absolute().as_uri())
        return page

    yield open_page
    context.close()
    assert errors == []
    assert all(url.startswith(("data:", "blob:")) or url.endswith(".html") for url in requests)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save_choices(page):
    with page.expect_download() as download:
        press_keys(page, "s")
    download.value.save_as(download.value.suggested_filename)
    return json.loads(Path("choices.json").read_text())["choices"]


def locate_selection(page):
    return page.locator("figure[aria-selected=true]")


def relabel_selection(page, text):
    press_keys(page, "r")
    page.keyboard.type(text)
    press_keys(page, "Enter")


def write_library(categories, choices=(), classes=CLASSES, shape=(40, 80)):
    """Replace the project's library with rectangles of noise, whose ids are "0", "1" and so on."""
    rgba = np.random.default_rng(0).integers(256, size=(*shape, 4), dtype=np.uint8)
    with Path("data/library.oil").open("wb") as file:
        writer = LibraryWriter(file)
        for index, name in enumerate(categories):
            writer.add(Cutout(str(index), name, classes[name].prior, "a.jpg", "", "", None, 0.5, False, rgba))
        writer.finish(classes, dict(choices))


def encode_image(side, kind):
    file = io.BytesIO()
    Image.new("RGB", (side, side)).save(file, kind)
    return file.getvalue()


def read_choices(files, previous_choices=()):
    review = Review(dict(previous_choices))
    review.merge_files(files)
    return review.choices


def read_classes_by_id():
    return {cutout.id: cutout.category for cutout in oil.Library.open()}


def test_keyboard_choices_apply_to_next_build(project, open_review):
    build = "fcformer-oil build --coco coco --classes car,truck --size 10 --force"
    project.run_json(build)
    before = read_classes_by_id()
    kept_id, dropped_id, relabeled_id, undone_id = list(before)[:4]
    page = open_review()
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    press_keys(page, "k", "d", "r", "t", "r", "u", "Enter", "d", "u")
    assert page.inner_text("#status") == "2 kept, 1 dropped, 7 undecided; not saved"
    save_choices(page)

    assert project.run_json(f"{build} --choices choices.json")["classes"] == {"car": 4, "truck": 6}
    after = read_classes_by_id()
    assert after[kept_id] == "car"
    assert after[relabeled_id] == "truck"
    assert after[undone_id] == "car"
    assert dropped_id not in after
    assert [after[key] for key in after.keys() - before.keys()] == ["car"]
    assert before.keys() - after.keys() == {dropped_id}

    # The next page remembers what the last one dropped.
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    project.run_json(f"{build} --choices choices.json")
    assert dropped_id not in read_classes_by_id()
    assert sum(not choice["keep"] for choice in json.loads(Path("choices.json").read_text())["choices"].values()) == 2


def test_keys_move_focus(project, open_review):
    page = open_review()

    def get_focused_index():
        return page.evaluate("[...document.querySelectorAll('figure')].indexOf(document.activeElement)")

    press_keys(page, "ArrowRight", "ArrowDown")
    assert get_focused_index() > 4
    press_keys(page, "ArrowUp")
    assert get_focused_index() == 1
    press_keys(page, "r", "Escape", "d", "a")
    assert get_focused_index() == 30


def test_unsaved_choices_and_undo_survive_reload(open_review):
    write_library(["car"] * 5)
    page = open_review()
    press_keys(page, "ArrowRight", "d", "a")
    page.reload()
    assert page.inner_text("#status") == "4 kept, 1 dropped, 0 undecided; not saved"
    press_keys(page, "u")
    assert page.inner_text("#status") == "0 kept, 1 dropped, 4 undecided; not saved"


def test_unsaved_choices_and_undo_survive_rebuild(project, open_review):
    build = "fcformer-oil build --coco coco --classes car --size 5 --force"
    project.run_json(build)
    saved_id, dropped_id, kept_id = list(read_classes_by_id())[:3]
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    press_keys(page, "d", "k", "d")
    page.close()
    project.run_json(f"{build} --choices choices.json")
    page = open_review()
    assert page.inner_text("#status") == "1 kept, 3 dropped, 2 undecided; not saved"
    press_keys(page, "u")
    keep_flags = {key: choice["keep"] for key, choice in save_choices(page).items()}
    assert keep_flags == {saved_id: False, dropped_id: False, kept_id: True}


def test_unsaved_undo_of_saved_choice_survives_rebuild(project, open_review):
    build = "fcformer-oil build --coco coco --classes car --size 5 --force"
    project.run_json(build)
    dropped_id = next(iter(read_classes_by_id()))
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    press_keys(page, "u")
    project.run_json(f"{build} --choices choices.json")
    assert save_choices(open_review()) == {dropped_id: None}


def test_page_imports_unsaved_steps_stored_under_checksum(open_review):
    write_library(["car"] * 4, {"2": ReviewChoice(True, "car")})
    drop = {"keep": False, "category": "car"}
    relabeled = {"keep": True, "category": "truck"}
    steps = json.dumps([[["0", drop], ["1", drop]], [["1", relabeled]], [["2", None]]])
    page = open_review(f"localStorage.setItem('fcformer-review-{oil.Library.open().checksum}-steps', '{steps}')")
    assert page.inner_text("#status") == "1 kept, 1 dropped, 2 undecided; not saved"
    press_keys(page, "x")
    page.reload()
    assert save_choices(page) == {"0": None, "1": relabeled, "2": None}
    assert read_choices([Path("choices.json")], oil.Library.open().choices) == {"1": ReviewChoice(True, "truck")}


def test_edits_are_stored_per_library(project, open_review):
    page = open_review()
    press_keys(page, "d")
    Path("other.oil").write_bytes(Path("data/library.oil").read_bytes())
    page.goto(Path(project.run_json("fcformer-oil review other.oil")["path"]).absolute().as_uri())
    assert page.inner_text("#status").startswith("0 kept, 0 dropped")


@pytest.mark.parametrize("key", ["k", "x"])
def test_older_choices_file_does_not_reverse_newer(project, open_review, key):
    build = "fcformer-oil build --coco coco --classes car --size 5 --force"
    project.run_json(build)
    cutout_id = next(iter(read_classes_by_id()))
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    Path("choices.json").rename("older.json")
    press_keys(page, "Home", key)
    save_choices(page)
    project.run_json(f"{build} --choices choices.json")
    problem = project.run_json(f"{build} --choices older.json")["problems"][0]
    assert re.search(r" 1 .*older\.json.*forget.choices", problem)
    assert cutout_id in read_classes_by_id()
    project.run_json(f"{build} --choices older.json --forget-choices")
    assert cutout_id not in read_classes_by_id()


def test_saved_file_lists_reviewed_cutouts(open_review):
    write_library(["car"] * 2, {"absent": ReviewChoice(False, "car")})
    save_choices(open_review())
    assert json.loads(Path("choices.json").read_text())["cutouts"] == ["0", "1"]


@pytest.mark.parametrize(("button", "caption"), [("#drop", "✗ dropped"), ("#keep", "✓ car")])
def test_double_click_decides_one_cutout(open_review, button, caption):
    write_library(["car"] * 3)
    page = open_review()
    page.dblclick(button)
    assert page.locator("figcaption").all_text_contents() == [caption, "", ""]


def test_viewer_enlarges_small_cutout(open_review):
    write_library(["car"], shape=(20, 40))
    pixels = np.asarray(Image.open(io.BytesIO(open_review().locator("#onLight").screenshot())).convert("RGB"))
    is_painted = (pixels[2:-2, 2:-2] < 240).any(axis=2)
    assert is_painted.any(axis=0).sum() == pytest.approx(384, abs=8)
    assert is_painted.any(axis=1).sum() == pytest.approx(192, abs=8)


def test_reload_preserves_selection(open_review):
    write_library(["car"] * 100)
    page = open_review()
    press_keys(page, "k", "End", "ArrowLeft")
    page.reload()
    expect(locate_selection(page)).to_be_in_viewport()
    press_keys(page, "d")
    assert {key: choice["keep"] for key, choice in save_choices(page).items()} == {"0": True, "98": False}


def test_key_ignores_selection_outside_viewport(open_review):
    write_library(["car"] * 100)
    page = open_review()
    page.locator("figure").last.scroll_into_view_if_needed()
    press_keys(page, "d")
    assert page.inner_text("#status") == "0 kept, 0 dropped, 100 undecided"
    assert "out of view" in page.inner_text("#notice")
    expect(locate_selection(page)).to_be_in_viewport()
    press_keys(page, "d")
    assert list(save_choices(page)) == ["0"]


def test_tabs_synchronize_choices(open_review):
    write_library(["car"] * 3)
    first = open_review()
    second = open_review()
    press_keys(first, "k")
    expect(second.locator("#status")).to_have_text("1 kept, 0 dropped, 2 undecided; not saved")
    press_keys(second, "End", "d")
    expect(first.locator("#status")).to_have_text("1 kept, 1 dropped, 1 undecided; not saved")
    assert list(save_choices(first)) == ["0", "2"]
    expect(second.locator("#status")).to_have_text("1 kept, 1 dropped, 1 undecided; saved")


def test_unsaved_status_compares_with_last_saved_file(open_review):
    write_library(["car"] * 3)
    page = open_review()

    def get_save_status():
        return page.inner_text("#status").partition("; ")[2]

    press_keys(page, "k", "u")
    assert get_save_status() == ""
    press_keys(page, "k")
    save_choices(page)
    page.reload()
    assert get_save_status() == "saved"
    press_keys(page, "d", "u")
    assert get_save_status() == "saved"
    press_keys(page, "u")
    assert get_save_status() == "not saved"
    # A build may have followed the first file by now, so the second must override it.
    assert save_choices(page) == {"0": None}


def test_page_warns_and_works_without_storage(open_review):
    write_library(["car"] * 3)
    page = open_review("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); }")
    press_keys(page, "k", "d", "d", "u")
    assert "cannot store" in page.inner_text("#notice")
    assert list(save_choices(page)) == ["0", "1"]


@pytest.mark.parametrize(("key", "choice"), [("k", ReviewChoice(True, "car")), ("x", None)])
def test_drop_is_listed_and_undone_in_later_round(project, open_review, key, choice):
    build = "fcformer-oil build --coco coco --classes car --size 5 --force"
    project.run_json(build)
    dropped_id = next(iter(read_classes_by_id()))
    page = open_review()
    thumbnail = locate_selection(page).locator("img").get_attribute("src")
    press_keys(page, "d")
    for _ in range(2):  # the thumbnail must survive a round that does not change its choice
        save_choices(page)
        project.run_json(f"{build} --choices choices.json")
        assert dropped_id not in read_classes_by_id()
        page = open_review()
    press_keys(page, "End")
    assert page.locator("h2").last.inner_text() == "Dropped earlier"
    assert page.get_attribute("#onDark", "src") == thumbnail
    press_keys(page, key)
    save_choices(page)
    project.run_json(f"{build} --choices choices.json")
    assert dropped_id in read_classes_by_id()
    assert oil.Library.open().choices.get(dropped_id) == choice


def test_previous_choices_without_thumbnails_can_be_undone(open_review):
    previous_choices = {
        "0": ReviewChoice(True, "car"),
        "dropped": ReviewChoice(False, "car"),
        "unknown class": ReviewChoice(False, MARKUP_TEXT),
        "lost": ReviewChoice(True, "car"),
    }
    write_library(["car"], previous_choices)
    page = open_review()
    assert page.locator(".placeholder").count() == 3
    press_keys(page, "x", "k")
    page.keyboard.type("kite")
    press_keys(page, "Enter", "x", "x")
    save_choices(page)
    assert read_choices([Path("choices.json")], previous_choices) == {"unknown class": ReviewChoice(True, "kite")}


def test_largest_thumbnail_fits_choices_file(open_review):
    write_library(["car"], shape=(384, 384))
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    assert read_choices([Path("choices.json")])["0"].picture


@pytest.mark.parametrize(
    ("query", "category"),
    [("sign", "road sign"), ("Fire_Hy", "fire hydrant"), ("bike", "bicycle"), ("person", "pedestrian")],
)
def test_relabel_matches_substring_of_name_or_alias(open_review, query, category):
    write_library(["car"])
    page = open_review()
    relabel_selection(page, query)
    assert save_choices(page) == {"0": {"keep": True, "category": category}}


def test_relabel_rejects_unmatched_text(open_review):
    write_library(["car"])
    page = open_review()
    relabel_selection(page, "signal")
    assert "--class-file" in page.inner_text("dialog")
    assert page.inner_text("#status") == "0 kept, 0 dropped, 1 undecided"
    press_keys(page, "Backspace", "Backspace", "ArrowDown", "Enter")
    assert save_choices(page)["0"]["category"] == "billboard"


def test_page_is_operable_by_mouse(open_review):
    write_library(["car"] * 4)
    page = open_review()
    page.locator("figure").nth(1).click()
    page.click("#relabel")
    page.get_by_role("option", name="truck").dblclick()
    for button in ("#drop", "#keep", "#undo"):
        page.click(button)
    assert page.locator("figcaption").all_text_contents() == ["", "✓ truck", "✗ dropped", ""]


def test_panel_fits_laptop_viewport_at_full_size(open_review):
    write_library(["car"], shape=(384, 384))
    page = open_review()
    press_keys(page, "d")
    save_choices(page)
    assert "pasted over people" in page.inner_text("header")
    for backdrop in ("#onDark", "#onLight"):
        sides = "image => [image.naturalWidth, image.clientWidth, image.clientHeight]"
        assert page.locator(backdrop).evaluate(sides) == [384, 384, 384]
    for selector in ("html", "aside"):
        overflow = "part => [part.scrollWidth - part.clientWidth, part.scrollHeight - part.clientHeight]"
        assert page.locator(selector).evaluate(overflow) == [0, 0]


@pytest.mark.parametrize(
    ("category", "center"), [("bench", None), ("suitcase", None), ("umbrella", 1.45), ("custom", 1)]
)
def test_paste_preview_uses_class_size(open_review, category, center):
    classes = CLASSES | {"custom": OccluderClass("weak")}
    write_library(["car"], classes=classes)
    page = open_review()
    relabel_selection(page, category)
    expect(page.locator("#pasted")).to_be_visible()
    height = classes[category].get_height_meters(aspect=2)
    top = center + height / 2 if center else height
    box = [float(page.get_attribute("#pasted", name)) for name in ("width", "height", "y")]
    assert box == pytest.approx([2 * height, height, -top])


def test_paste_preview_uses_library_pedestrian_or_fallback_figure(open_review):
    write_library(["car", "pedestrian"])
    page = open_review()
    assert page.is_visible("#pedestrian")
    assert not page.is_visible("#plainFigure")
    press_keys(page, "End", "d", "Home")
    assert not page.is_visible("#pedestrian")
    assert page.is_visible("#plainFigure")


def test_page_escapes_class_names_and_urls(project, open_review):
    annotations = Path("coco/annotations/instances.json")
    content = json.loads(annotations.read_text())
    content["categories"][0]["name"] = MARKUP_TEXT
    for image in content["images"]:
        image["flickr_url"] = MARKUP_TEXT
    annotations.write_text(json.dumps(content))
    Path("custom.toml").write_text(f"'{MARKUP_TEXT}' = {{ prior = 'weak' }}")
    build = "fcformer-oil build --coco coco --class-file custom.toml --size 7 --force"
    project.run_json(build)
    for _ in range(2):  # the second page also holds the name among the earlier choices
        page = open_review()
        press_keys(page, "End", "k")
        assert page.locator("h2").last.text_content() == MARKUP_TEXT
        assert page.inner_text("aside").count(MARKUP_TEXT) == 2
        relabel_selection(page, "script")
        assert page.title() == "Review library.oil"
        assert page.locator("img").count() == 9
        save_choices(page)
        assert project.run_json(f"{build} --choices choices.json")["classes"][MARKUP_TEXT] == 1


def test_dropped_object_is_excluded_from_other_source(project, library):
    content = json.loads(Path("coco/annotations/instances.json").read_text())
    for annotation in content["annotations"]:
        if isinstance(annotation["segmentation"], list):
            annotation["segmentation"] = [[value + 0.6 for value in annotation["segmentation"][0]]]
    Path("coco/annotations/second.json").write_text(json.dumps(content))
    choices = {cutout.id: {"keep": False, "category": "car"} for cutout in library if cutout.category == "car"}
    Path("choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    assert "car" not in project.run_json("fcformer-oil build --coco coco --choices choices.json --force")["classes"]


def test_kept_cutout_survives_smaller_size_and_missing_one_is_reported(project, library):
    worst_cutout = min(library, key=lambda cutout: cutout.quality)
    choices = {key: {"keep": True, "category": "Kite"} for key in (worst_cutout.id, "00000000-0")}
    Path("choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}), "utf-8-sig")
    result = project.run_json("fcformer-oil build --coco coco --size 3 --choices choices.json --force")
    assert result["count"] == 3
    assert read_classes_by_id()[worst_cutout.id] == "kite"
    assert next(cutout.prior for cutout in oil.Library.open() if cutout.id == worst_cutout.id) == "weak"
    assert "kept in review" in result["problems"][0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "fcformer-oil review"),
        ('{"format_version": 3, "other": []}', "format version 3"),
        ('{"format_version": 1, "choices": {"a": {"keep": true, "category": "kyte"}}}', "'kyte'"),
    ],
)
def test_build_rejects_invalid_choices_file(project, content, message):
    Path("choices.json").write_text(content)
    assert message in project.expect_error("fcformer-oil build --coco coco --choices choices.json --force")


@pytest.mark.parametrize(
    "thumbnail",
    [b"text", encode_image(8, "PNG"), encode_image(385, "WEBP"), encode_image(8, "WEBP") + bytes(MAX_THUMBNAIL_BYTES)],
    ids=["not an image", "not WebP", "too wide", "too many bytes"],
)
def test_build_rejects_invalid_thumbnail(project, thumbnail):
    choice = {"keep": False, "category": "car", "picture": base64.b64encode(thumbnail).decode()}
    Path("choices.json").write_text(json.dumps({"format_version": 2, "choices": {"a": choice}}))
    assert "picture" in project.expect_error("fcformer-oil build --coco coco --choices choices.json --force")


def test_review_does_not_overwrite_library(project):
    assert ".html" in project.expect_error("fcformer-oil review -o data/library.oil --force")


def test_review_uses_next_unused_file_name(project):
    assert [project.run_json("fcformer-oil review")["path"] for _ in range(2)] == ["review.html", "review-2.html"]
