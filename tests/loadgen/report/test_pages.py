"""The pages and charts of a load test."""

from array import array
from xml.etree import ElementTree

import pytest

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.driver import Run
from loadgen.load.experiment import Step, outline, plan
from loadgen.load.results import gather, read
from loadgen.load.summary import summarise
from loadgen.records import Record
from loadgen.report.load import load_page
from loadgen.report.svg import Line, bar_chart, line_chart, span_chart


def test_the_report_of_a_long_run_stays_small(words):
    config = LoadConfig()
    run = Run(planned=20_000, duration_s=20_002, output_tokens=60_000)
    for at in range(run.planned):
        stages = dict.fromkeys(("queue", "prefill", "transfer", "decode"), 0.2)
        chunks = array("d", [at + 1, at + 1.5, at + 2])
        run.records.append(Record(at, at, at + 2, chunks, output_tokens=3, stages=stages))
        run.samples.add({"t": at, "waiting/prefill": at % 7, "workers/decode": 1 + at % 2})
    step = Step(outline(config, plan(config, words, None), None), run, summarise(run))
    assert (step.summary["ttft_ms"]["p99"], step.summary["itl_ms"]["p50"]) == (1000, 500)
    assert len(load_page([gather(config, [step], "model", None, [], "long")]).html()) < 150_000


def test_results_of_another_version_are_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 2}')
    with pytest.raises(LoadError, match="format version 2"):
        read(tmp_path)


def test_charts_are_valid_svg_whatever_their_data():
    name = '<b>&"'
    charts = [
        line_chart([Line(name, points)], name, name, log_x=True, log_y=True, y_mark=(name, 3))
        for points in ([], [(0, 0)], [(0, 5), (1e-4, 5), (1e7, 0)])
    ]
    charts += [span_chart([[(name, 0, 1)], []], {name: "red"}, name), bar_chart({name: 0}, name)]
    for chart in charts:
        assert name in "".join(ElementTree.fromstring(chart).itertext())
