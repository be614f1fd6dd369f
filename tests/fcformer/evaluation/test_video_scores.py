from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, save
from support.boxes import save_tracks
from support.videos import render_tracks, save_sequence

import fcformer
from fcformer.evaluation.evaluator import Evaluator, select_unseen_tracks
from fcformer.inference.model import LEAK_WARNING
from fcformer.metrics.matching import Matching
from fcformer_io.reid import find_data

# Four consecutive groups of three co-occurring tracks.
GROUPS = {
    3 * group + lane + 1: (3 * group + lane, lane, 6 * group + 1, 6 * group + 6)
    for group in range(4)
    for lane in range(3)
}


@pytest.fixture
def site(project):
    return save_sequence(Path("site/door.avi"), GROUPS).parent


def save_onnx(file, is_constant=False):
    """Write an ONNX model whose feature is a crop's mean color or, with `is_constant`, all ones."""
    nodes = [helper.make_node("GlobalAveragePool", ["x"], ["mean"])]
    nodes.append(helper.make_node("Div" if is_constant else "Add", ["mean", "mean"], ["y"]))
    inputs_and_outputs = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", ["n", 3, 32, 16]), ("y", None))
    ]
    save(
        helper.make_model(
            helper.make_graph(nodes, "color", *inputs_and_outputs),
            ir_version=9,
            opset_imports=[helper.make_opsetid("", 18)],
        ),
        file,
    )
    return file


def test_check_eval_and_embed_accept_a_video(project, run, site):
    assert project.run_json("fcformer check site")["splits"]["train"]["tracks"] == 8
    scores = project.run_json(f"fcformer eval {run} --data site")
    # Of a track's six frames, half a second apart, the middle two are under two seconds from all the others.
    assert (scores["people"], scores["queries"], scores["skipped_queries"]) == (12, 48, 24)
    assert scores["interval"]["mAP"][0] < scores["mAP"] <= scores["interval"]["mAP"][1]
    assert project.run_json(f"fcformer embed {run} site -o site.npz")["images"] == 72
    assert project.run_json("fcformer eval --query site.npz --gallery site.npz")["mAP"] == pytest.approx(scores["mAP"])
    assert project.run_json(f"fcformer eval {run} --data site --protocol held-out")["too_few_people"]


def test_eval_and_stress_report_scores_by_real_occlusion(project, run, site):
    rows = [(*row, 1, 1, 0.4 if row[0] % 6 == 0 else 1) for row in render_tracks(GROUPS)[1]]
    save_tracks(site / "door.txt", rows, "")
    real = project.run_json(f"fcformer eval {run} --data site")["by_real_occlusion"]
    assert [(band["name"], band["queries"]) for band in real] == [("0-10%", 24), ("50-70%", 12)]
    stress = project.run_json(f"fcformer stress {run} --data site --by region")
    assert stress["by_real_occlusion"] == real
    assert all(row["interval"]["mAP"][0] < row["mAP"] for row in stress["by_region"])
    assert "50-70%" in project.run_command(f"fcformer eval {run} --data site").stdout


def test_eval_against_compares_runs_and_onnx_files(project, run, site):
    save_onnx("color.onnx")
    save_onnx("constant.onnx", is_constant=True)
    result = project.run_json("fcformer eval color.onnx --data site --against constant.onnx")
    assert result["against"]["verdict"] == "better"
    assert result["against"]["difference"]["mAP"] == pytest.approx(result["mAP"] - result["against"]["scores"]["mAP"])
    assert "Worse: mAP -" in project.run_command(f"fcformer eval constant.onnx --data site --against {run}").stdout
    self_comparison = project.run_json(f"fcformer eval {run} --against {run}")["against"]
    assert (self_comparison["verdict"], self_comparison["interval"]["mAP"]) == ("not told apart", [0, 0])
    assert "--bgr" in project.expect_error(f"fcformer eval {run} --bgr")
    assert "--recover" in project.expect_error("fcformer eval color.onnx --recover")


def test_evaluate_scores_only_held_out_tracks_of_a_training_video(project, run, site):
    tuned = fcformer.train(site, overrides=["epochs=1", "stage_steps=0"], start_from=run, report=False)
    scores = fcformer.evaluate(tuned)
    assert scores["people"] == 3  # the fourth held-out track co-occurs with none of them
    assert scores["may_know_people"]
    assert "people_trained_on" not in scores
    assert fcformer.evaluate(run, site, against=tuned)["people"] == 3
    exported = fcformer.load(fcformer.export(tuned, feature="global")["path"])
    output = project.run_command(f"fcformer eval {run} --data site --against model.onnx --protocol all").stdout
    assert f"model: {LEAK_WARNING.format(people_trained_on=8)}" in output
    # The same video under another name, and tracked again.
    (site / "door.avi").rename(site / "gate.avi")
    save_tracks(
        site / "gate.txt",
        [(frame, track + 50, left + 1, *rest) for frame, track, left, *rest in render_tracks(GROUPS)[1]],
    )
    assert len(np.unique(select_unseen_tracks(find_data(site), None, exported).query.ids)) == 4


def test_recovery_shortlist_excludes_adjacent_frames_of_the_query(project, run, site):
    evaluator = Evaluator(fcformer.load(run), find_data(site, "all"))
    crops = evaluator.embed_query()
    recoverer = evaluator.model.recoverer
    shortlists = recoverer.find_shortlists(
        recoverer.to_device(crops), recoverer.to_device(crops), Matching(crops, crops)
    )
    first = shortlists.rows[:, 0].numpy()
    time_gaps = np.abs(crops.frame_metadata["seconds"][first] - crops.frame_metadata["seconds"])
    assert time_gaps[crops.ids[first] == crops.ids].min() >= 2
    assert "--aqe" in project.expect_error(f"fcformer eval {run} --data site --occluded --aqe")
