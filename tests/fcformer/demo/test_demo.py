import pytest
from click.testing import CliRunner

import fcformer
import fcformer.cli
from fcformer.demo import pipeline
from fcformer.demo.pedestrians import draw_market

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo") / "new"


@pytest.fixture(scope="module")
def output(output_directory):
    """The terminal output of the demo on 12 identities. `test_wheel.py` runs it at full size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pipeline,
            "draw_market",
            lambda path: draw_market(path, train_identity_count=8, test_identity_count=4, crops_per_camera=2),
        )
        return (
            CliRunner().invoke(fcformer.cli.main, ["demo", "-o", str(output_directory)], catch_exceptions=False).output
        )


def test_demo_output_is_short(output):
    assert len(output.splitlines()) < 20


def test_demo_labels_its_data_as_synthetic(output):
    assert "synthetic" in output.partition("mAP")[2]


@pytest.mark.parametrize("fragment", [".partial", "--download"])
def test_demo_suppresses_messages_of_its_steps(output, fragment):
    assert fragment not in output


@pytest.mark.parametrize("name", ["library.png", "preview.png", "runs/trained/report.html"])
def test_demo_prints_paths_of_results(output, output_directory, name):
    assert str(output_directory / name) in output
    assert (output_directory / name).is_file()


def test_demo_report_says_that_its_data_is_synthetic(output, output_directory):
    assert 'id="synthetic"' in (output_directory / "runs/trained/report.html").read_text()


def test_demo_reports_score_without_cameras(output, output_directory):
    scores = fcformer.evaluate(output_directory / "runs" / "trained", use_cameras=False)
    rows = [line.split() for line in output.splitlines()]
    assert ["trained", f"{scores['rank1']:.1f}", f"{scores['mAP']:.1f}"] in rows
