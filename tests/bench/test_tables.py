"""The measured figures in the docs, which `make figures` writes from figures/data/."""

import importlib
import json
import shutil

import matplotlib.pyplot as plt
import pytest

from benchmarks.tables import features, race, serving
from benchmarks.tables.markdown import NOT_RECORDED
from benchmarks.tables.pages import BLOCK, PAGES, filled
from minillm.bench.record import DATA, ROOT
from minillm.bench.spread import Measured
from minillm.course.figures import results
from minillm.course.figures.race_rows import OTHER_HOST, RACED, RaceRow


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_the_page_agrees_with_the_data(name):
    page = read_page(name)
    assert page == filled(page, PAGES[name]), f"{name} is out of date: run `make figures`"


def test_only_the_tables_without_measurements_are_written_by_hand():
    lines = BLOCK.sub("", read_page("docs/performance.md")).splitlines()
    headings = [lines[number - 1] for number, line in enumerate(lines) if line.startswith("|---")]
    assert [heading.split("|")[1].strip() for heading in headings] == ["Flag", "Lesson"]


def test_only_the_text_between_markers_is_replaced():
    page = "before\n<!-- generated: a -->\nstale\n<!-- end -->\nafter\n"
    fresh = "before\n<!-- generated: a -->\n\n\\1 fresh\n\n<!-- end -->\nafter\n"
    assert filled(page, {"a": lambda: "\\1 fresh"}) == fresh


@pytest.mark.parametrize(
    ("page", "wrong"),
    [
        ("no markers", "a"),
        ("<!-- generated: a -->\n<!-- end -->" * 2, "a"),
        ("<!-- generated: a -->\nprose\n<!-- generated: b -->\n<!-- end -->", "a, b"),
    ],
)
def test_wrong_markers_are_named(page, wrong):
    with pytest.raises(ValueError, match=f"exactly once: {wrong}$"):
        filled(page, {"a": str})


@pytest.mark.parametrize(
    ("runs", "shown"),
    [
        ([0.3974, 0.3964, 0.3982], "0.397"),
        ([1.288, 1.556, 1.288], "1.3"),
        ([2.702], "2.7"),
        ([2.0, 2.001], "2.00"),
        ([0.9996, 0.9997], "1.00"),
        ([25_680, 25_880, 25_680], "25,700"),
        ([4707, 6286, 6862], "6,300"),
    ],
)
def test_a_figure_has_the_digits_that_its_runs_support(runs, shown):
    assert str(Measured.of(runs)) == shown


def test_a_ratio_is_no_surer_than_its_parts():
    steady = Measured.of([3.0, 3.001])
    assert str(steady / Measured.of([2.0, 2.001])) == "1.50"
    assert str(steady / Measured.of([1.8, 2.2])) == "1.5"


@pytest.mark.parametrize(
    ("ours", "beside", "elsewhere", "verdict"),
    [
        ([1.0, 1.0], [1.05, 1.05], [2.0, 2.0], "win"),
        ([1.0, 1.0], [1.03, 1.03], [2.0, 2.0], "tie"),
        ([1.0, 1.0], [2.0, 2.0], [0.97, 0.97], "tie"),
        ([1.0, 1.0, 1.3], [1.2, 1.2], [2.0, 2.0], "tie"),
        ([1.0, 1.0], [2.0, 2.0], [0.95, 0.95], "loss"),
    ],
)
def test_a_verdict_needs_a_margin_and_runs_that_do_not_overlap(ours, beside, elsewhere, verdict):
    row = RaceRow("shape", "workload", {"runs": ours}, {"runs": beside}, {"runs": elsewhere})
    assert row.verdict == verdict


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of figures/data/ that the generator reads, with a made-up race in it."""
    ignore = shutil.ignore_patterns("race_*", "serving_load.json")
    folder = shutil.copytree(DATA, tmp_path / "figures" / "data", ignore=ignore)
    monkeypatch.setattr(importlib.import_module("minillm.course.recorded"), "MATERIALS", tmp_path)
    elsewhere = []
    for shape, workloads in RACED.items():
        save(folder, f"race_minillm_{shape}", timed(shape, workloads, 1.0))
        save(folder, f"race_vllm_{shape}", timed(shape, workloads, 3.0))
        elsewhere += timed(shape, workloads, 2.0)
    save(folder, OTHER_HOST, elsewhere)
    return folder


def save(folder, name, rows):
    about = {"command": f"make {name}", "hardware": "a card", "packages": {"vllm": "9.9"}}
    (folder / f"{name}.json").write_text(
        json.dumps({"version": 1, **about, "rows": rows}), encoding="utf-8"
    )


def timed(shape, workloads, seconds):
    figures = {"output_tokens_per_s": 100.0, "first_token_ms": 5.0, "floor_seconds": 0.5}
    figures |= {"seconds": seconds, "runs": [seconds, seconds]}
    return [{"model": shape, "workload": name, **figures} for name in workloads]


def unwrapped(text):
    return " ".join(text.split())


def test_the_headline_takes_vllm_s_better_host(folder):
    headline = unwrapped(race.headline())
    assert "2.00 times as fast as vLLM 9.9**, in geometric mean over 20 rows" in headline
    assert headline.endswith("It wins 20, ties none and loses none.")
    assert "over 20 rows is 3.0." in race.side_by_side()
    assert "| SmolLM2-360M | `top5` | 1.00 | 3.00 | 2.00 | 2.00 | win | 2, 2, 2 |" in race.times()


def test_ties_and_losses_are_marked_in_words_and_in_the_picture(folder):
    rows = timed("smollm2-360m", ["text"], 1.02) + timed("smollm2-360m", ["top5"], 0.5)
    save(folder, "race_vllm_smollm2-360m", rows)
    assert unwrapped(race.headline()).endswith(
        "It wins 18, ties 1 and loses 1. Tied: `text` on the SmolLM2-360M shape. "
        "Lost: `top5` on the SmolLM2-360M shape."
    )
    assert "| 1.02 | **tie** |" in race.times()
    assert "| 0.50 | **loss** |" in race.times()
    results.race()
    labels = [text.get_text().strip() for ax in plt.gcf().axes for text in ax.texts]
    plt.close()
    assert len(labels) == 20
    assert labels[-2:] == ["1.02 tie  (1.00 s, 1.02 s)", "0.50 loss  (1.00 s, 0.500 s)"]


def test_a_race_with_rows_missing_says_so(folder):
    skipped = {"model": "smollm2-360m", "workload": "top5", "skipped": "no room"}
    save(folder, "race_minillm_smollm2-360m", [*timed("smollm2-360m", ["text"], 1.0), skipped])
    (folder / "race_vllm_smollm2-360m.json").unlink()
    assert "over 19 of the race's 20 rows" in unwrapped(race.headline())
    assert race.times().endswith("| `text` | 1.00 | - | 2.00 | 2.00 | win | 2, -, 2 |")


def test_a_workload_that_is_recorded_twice_is_refused(folder):
    save(folder, "race_minillm_smollm2-360m", timed("smollm2-360m", ["text", "text"], 1.0))
    with pytest.raises(ValueError, match="2 rows for text"):
        race.times()


def test_lesson_10_gets_the_same_workloads_for_two_shapes_on_one_card(folder):
    heats = results.heats()
    assert [heat.workload for heat in heats] == 2 * list(results.LESSON_WORKLOADS)
    assert {heat.vllm for heat in heats} == {3.0}


def test_batch_invariance_is_set_against_the_default_on_its_own_host(folder):
    def record(**options):
        start = {"workload": "start", "options": options}
        save(folder, "race_invariant_qwen3-0.6b", [start, *timed("qwen3-0.6b", ["small"], 1.5)])

    assert features.batch_invariance() == NOT_RECORDED
    record(batch_invariant=True)
    assert features.batch_invariance() == NOT_RECORDED
    save(folder, "race_default_qwen3-0.6b", timed("qwen3-0.6b", ["small"], 0.5))
    assert features.batch_invariance().endswith("| Qwen3-0.6B | `small` | 0.500 | 1.50 | 3.00 |")
    record()
    with pytest.raises(ValueError, match="not recorded with batch_invariant"):
        features.batch_invariance()


def test_speculation_has_a_row_for_what_either_machine_ran(folder):
    def row(k, **figures):
        variant = {"target": "SmolLM2-1.7B-Instruct", "task": "chat", "proposer": "draft", "k": k}
        return variant | {"acceptance": 0.7, "speed_up": 1.234} | figures

    save(folder, "speculation_cpu", [row(2), row(3)])
    save(folder, "speculation_gpu", [row(3, speed_ups=[1.23, 1.24]), row(4, speed_ups=[1.1, 1.4])])
    assert features.speculation().splitlines()[2:] == [
        "| 1.7B | chat | draft | 2 | 70% | 1.2 | - | - |",
        "| 1.7B | chat | draft | 3 | 70% | 1.2 | 70% | 1.23 |",
        "| 1.7B | chat | draft | 4 | - | - | 70% | 1.2 |",
    ]


def test_the_load_test_has_a_table_once_it_is_recorded(folder):
    assert serving.under_load() == NOT_RECORDED
    row = {"model": "qwen3-0.6b", "requests_per_second": 40.0, "requests": 1200}
    row |= {"tokens_per_second": 10_234.0, "ttft_median_ms": 12.34, "ttft_p99_ms": 156.7}
    row |= {"tpot_median_ms": 1.234, "tpot_p99_ms": 5.678}
    save(folder, "serving_load", [row])
    line = "| Qwen3-0.6B shape | 40 | 1,200 | 10,000 | 12 | 160 | 1.2 | 5.7 |"
    assert line in serving.under_load()


def test_new_data_makes_the_pages_stale(folder):
    # The page on quantisation shows nothing of the race, so its own data must change too.
    rows = json.loads((folder / "quantized_perplexity.json").read_text(encoding="utf-8"))["rows"]
    doubled = [row | {"perplexity": 2 * row["perplexity"]} for row in rows]
    save(folder, "quantized_perplexity", doubled)
    for name, blocks in PAGES.items():
        assert filled(read_page(name), blocks) != read_page(name)
