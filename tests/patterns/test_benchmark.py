import functools
import json
import os
import time

import numpy as np
import pytest

from benchmarks.whole_models import engines, figures
from benchmarks.whole_models.jobs import Job, run_chains


def test_a_crash_costs_only_its_own_job(tmp_path):
    crash, after = functools.partial(os._exit, 3), (tmp_path / "after").touch
    assert not run_chains([[Job("crash", crash), Job("after", after)]], workers=1, limit=None)
    assert (tmp_path / "after").exists()


def test_a_hang_is_stopped(capsys):
    assert not run_chains([[Job("hang", functools.partial(time.sleep, 3600))]], 1, limit=0.1)
    assert "hang: ran out of time" in capsys.readouterr().err


def test_error_is_the_worst_output_and_nan_never_agrees():
    expected = {"labels": np.arange(4), "scores": np.float32([3, 4])}
    assert engines.error({**expected, "labels": np.array([0, 1, 2, 2])}, expected) == 0.25
    assert engines.error({**expected, "scores": np.float32([3, 5])}, expected) == 0.2
    assert np.isnan(engines.error({**expected, "scores": np.float32([3, np.nan])}, expected))


def test_table_and_chart(tmp_path):
    pytest.importorskip("matplotlib")
    record = {"device_memory": 2**20, "engine_bytes": 1, "error_against": {"onnxruntime": 0.5}}
    variants = {
        "none": {**record, "milliseconds": 3.0, "agrees": True},
        "auto": {**record, "milliseconds": 1.2, "agrees": False},
    }
    document = {"model": "flow", "gpu": "card", "tensorrt": "host", "variants": variants}
    (tmp_path / "flow.json").write_text(json.dumps(document))
    last = figures.table(tmp_path).splitlines()[-1]
    assert "2.50x" in last and "disagrees" in last
    figures.chart(tmp_path, tmp_path / "images" / "chart.svg")
    assert "2.50x" in (tmp_path / "images" / "chart.svg").read_text()
