import itertools

import pytest

from fcformer.figures.report import CHART_WIDTH
from fcformer.runs.curves import create_stage_plotters, draw_curves
from fcformer_io.plots import create_subplots

TERMS = [
    {"identity": 20, "cross_triplet": 0, "global_triplet": 1, "completion": 1, "consistency": 2, "visibility": 0.3},
    {"graph_ranking": 0.3},
    {"recovery_identity": 0.4, "recovery_triplet": 0.1},
]
METRICS = [
    {"stage": stage, "step": 60_000 * (2 * stage + index), "lr": 2e-5 / index, "loss": sum(terms.values()), **terms}
    for stage, terms in enumerate(TERMS)
    for index in (1, 2)
]


@pytest.fixture(scope="module")
def charts():
    rendered_charts = []
    for stage in create_stage_plotters(METRICS):
        for draw in stage.values():
            figure, (chart,) = create_subplots([CHART_WIDTH], 3.4)
            draw(chart)
            figure.draw_without_rendering()
            rendered_charts.append(chart)
    return rendered_charts


def test_curves_plot_stages_on_separate_axes(charts):
    loss, _, _, graph, recovery = charts
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[60_000, 24.3], [120_000, 24.3]]]
    assert [line.get_xydata().tolist() for line in graph.lines] == [[[180_000, 0.3], [240_000, 0.3]]]
    assert graph.get_ylim() == pytest.approx((0, 0.3), abs=0.02)
    assert [line.get_label() for line in recovery.lines] == ["recovery identity", "recovery triplet", "total"]


def test_chart_text_is_legible_unclipped_and_disjoint_at_phone_width(charts):
    for chart in charts:
        texts = [chart.title, *(chart.get_legend().texts if chart.get_legend() else ())]
        for index, axis in enumerate((chart.xaxis, chart.yaxis)):
            low, high = axis.get_view_interval()
            texts += [
                axis.label,
                *(tick for tick in axis.get_ticklabels() if low <= tick.get_position()[index] <= high),
            ]
        boxes = [text.get_window_extent() for text in texts]
        assert min(text.get_fontsize() for text in texts) >= 10
        assert all(chart.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_stage_with_fewer_than_min_point_count_records_has_no_plots():
    stages = create_stage_plotters(METRICS[:-1], min_point_count=2)
    assert [len(stage) for stage in stages] == [3, 1, 0]


def test_draw_curves_adds_row_for_recovery_stages():
    assert draw_curves(METRICS).height == 2 * draw_curves(METRICS[:1]).height


def test_draw_curves_omits_stages_of_one_record():
    assert draw_curves([*METRICS[:3], METRICS[4]]).tobytes() == draw_curves(METRICS[:2]).tobytes()
