import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

# A third of the demo's training identities, and so of its steps.
SHORT_DEMO_PROGRAM = """
import functools, runpy, sys
from fcformer.demo import pipeline

pipeline.draw_market = functools.partial(pipeline.draw_market, train_identity_count=32)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_installed_wheel_demo_runs_offline_and_improves_map(tmp_path, offline_environment):
    site = tmp_path / "site"
    checkout = Path(__file__).resolve().parents[1]
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, checkout]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run_command(*command):
        environment = offline_environment | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    assert run_command(sys.executable, "-c", "import fcformer; print(fcformer.__file__)").decode().startswith(str(site))
    result = json.loads(
        run_command(sys.executable, "-c", SHORT_DEMO_PROGRAM, site / "bin" / "fcformer", "demo", "--json")
    )
    assert result["data"] == "drawn"
    assert result["trained"]["mAP"] > result["untrained"]["mAP"] + 70
    assert (tmp_path / result["report"]).is_file()
    for figure_path in result["pictures"]:
        with Image.open(tmp_path / figure_path) as sheet:
            assert min(sheet.size) > 500
    assert (
        json.loads(run_command(site / "bin" / "fcformer", "eval", "runs/demo/runs/trained", "--json"))
        == result["trained"]
    )
