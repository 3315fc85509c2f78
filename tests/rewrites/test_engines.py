"""Every case in real engines: built by TensorRT-RTX, and run by a TensorRT with a GPU."""

import pytest

from tests.engines.conftest import warm_builder  # noqa: F401
from tests.engines.models import LARGEST, SMALLEST, USUAL, engine
from tests.rewrites.cases import FAMILIES, check, joined_feeds, merged
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401


@pytest.mark.rtx
@pytest.mark.parametrize("family", FAMILIES)
def test_the_family_builds(in_rtx, family):  # noqa: F811
    for model, _, shapes in merged(FAMILIES[family]()):
        assert in_rtx(plan_of, model, **shapes)


@pytest.mark.engine
@pytest.mark.parametrize("family", FAMILIES)
def test_the_family_gives_the_right_values(family):
    wrong = {}
    for model, cases, shapes in merged(FAMILIES[family]()):
        with engine(model, **shapes) as session:
            for sizes in (SMALLEST, USUAL, LARGEST):
                outputs = session.run(joined_feeds(cases, sizes))
                for name, case in cases.items():
                    names = [info.name for info in case.model.graph.output]
                    try:
                        check(case, case.feeds(sizes), {n: outputs[f"{name}/{n}"] for n in names})
                    except AssertionError as error:
                        wrong[name] = str(error)
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
