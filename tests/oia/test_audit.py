import pytest
from PIL import Image

import oia


def test_audit_measures_rendered_coverage(project):
    result = project.run_json("fcformer-oia audit --count 400 --coverage 0.2 0.4")
    assert result["within_2_points"] > 0.95
    assert sum(result["histogram"]["counts"][3:9]) == 400


def test_audit_measures_class_frequencies(project):
    result = project.run_json("fcformer-oia audit --count 400 --class-weights car=2,truck=0 --coverage 0.1 0.4")
    assert "truck" not in result["classes"]
    assert result["classes"] == pytest.approx(result["classes_asked"], abs=0.08)


def test_audit_reports_class_too_thin_for_coverage(library):
    assert "railing" in oia.audit(library, count=400, coverage=(0.4, 0.5)).never_drawn


def test_audit_prints_class_table_and_saves_figure(project):
    lines = project.run_command("fcformer-oia audit --count 20 --classes car").stdout.splitlines()
    assert lines[2:4] == ["class  pasted  expected", "car    100.0%    100.0%"]
    assert Image.open("audit.png").width > 1000


def test_audit_box_rule_coverage_is_below_target(library):
    result = oia.audit(library, count=400, rule="box").summary()
    assert result["mean_coverage"] < 0.85 * result["mean_drawn"]


def test_audit_heat_maps_show_group_positions(library):
    heat = oia.audit(library, count=400, occluders=(1, 2)).heat
    assert list(heat) == ["strong", "weak", "surfaces", "bystanders"]
    assert heat["strong"][-40:].mean() > 3 * heat["strong"][:40].mean()
    assert heat["bystanders"][:, :20].mean() > heat["bystanders"][:, 54:74].mean()


def test_audit_lists_unsampled_classes(project):
    command = "fcformer-oia audit --count 200 --coverage 0.5 0.5 --classes truck,suitcase"
    assert project.run_json(command)["never_drawn"] == ["suitcase"]
    assert ": suitcase." in project.run_command(command).stdout


@pytest.mark.parametrize("options", [{"count": 0}, {"count": 1_000_001}, {"size": (4097, 128)}])
def test_audit_limit_error_names_parameter(library, options):
    with pytest.raises(oia.InputError, match=f"`{next(iter(options))}`"):
        oia.audit(library, **options)
