"""The report, as a real browser shows it."""

import json
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from spmd_rl import report
from spmd_rl.batch import Picture, Sequence
from spmd_rl.data.picture_files import read_picture
from spmd_rl.errors import UsageError
from spmd_rl.monitor import live_report
from spmd_rl.monitor.html import history, write_report
from spmd_rl.monitor.html.charts import line_charts
from spmd_rl.monitor.html.hints import hints
from spmd_rl.monitor.thumbnails import write_thumbnails

from support import runs, tiny
from support.ranks import on_ranks

ATTACK = '</script><script>document.title="run"</script><img src=x onerror="document.title=\'run\'"> \x1b[2J\u202e'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


def open_page(browser, file):
    page = browser.new_page()
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))
    page.goto(file.as_uri())
    assert not problems
    return page


def write_run(folder, metrics, samples=(), options=None):
    folder.mkdir()
    tiny.write_rows(folder / "metrics.jsonl", [{"step": step, **line} for step, line in enumerate(metrics, 1)])
    tiny.write_rows(folder / "samples.jsonl", samples)
    (folder / "config.yaml").write_text(json.dumps(options or {}))
    return folder


def test_a_run_ends_with_a_report_of_its_curves_and_groups(browser, checkpoint, tmp_path):
    on_ranks(1, runs.train, runs.flags(checkpoint("llama"), tmp_path, "--data.val", tmp_path / "train.jsonl"))
    page = open_page(browser, tmp_path / "run" / "report.html")
    lines, samples, held_out = (
        tiny.read_lines(tmp_path / "run" / f"{x}.jsonl") for x in ("metrics", "samples", "val_samples")
    )
    names = "reward/mean val/reward completion/length entropy mismatch/mult_prob_error reward/no_signal memory/host_gib"
    for name in names.split():
        chart = page.locator(f'[data-metric="{name}"]')
        assert chart.locator("circle").count() == sum(name in line for line in lines)
        assert float(chart.locator("b").inner_text()) == pytest.approx(lines[-1][name], rel=1e-3)
    assert {"generate", "train"} <= set(page.locator("#phases").inner_text().split())
    page.select_option("#kind", "val")
    assert page.locator("article b").all_inner_texts() == [f"Step 3, validation row {x}" for x in range(1, 7)]
    page.select_option("#kind", "all")
    assert page.locator("article").count() == 2 + 6
    assert page.locator(".completion").all_text_contents() == [
        x["completion"] for x in samples + held_out if x["step"] == 3
    ]


def test_thumbnails_stand_beside_their_groups_and_their_samples(browser, tmp_path):
    sizes = [(600, 300), (40, 50)]
    asked, returned = (Picture("", 1, read_picture(Image.new("RGBA", size))) for size in sizes)
    keys = [[asked.source.key], [asked.source.key, returned.source.key, f"../{ATTACK}"]]
    samples = [{"step": 1, "row": 0, "group": 0, "prompt": "a", "completion": "b", "pictures": each} for each in keys]
    run = write_run(tmp_path / "run", [{}], samples)
    write_thumbnails(run, [Sequence.of([1], [2], (asked, returned))])
    page = open_page(browser, write_report([run]))
    measure = "images => images.map(image => [image.naturalWidth, image.naturalHeight])"
    assert page.locator("article > .pictures img").evaluate_all(measure) == [[192, 96]]
    assert [each.locator("img").evaluate_all(measure) for each in page.locator(".sample").all()] == [[], [[40, 50]]]
    assert "is not in this page" in page.locator(".sample").last.inner_text()


def test_runs_stand_side_by_side_groups_are_filtered_and_text_stays_text(browser, tmp_path):
    rows = [(1, 0, 1, "stop", ATTACK), (1, 0, 0, "stop", "b"), (1, 1, 0, "length", "needle"), (1, 1, 0, "stop", "d")]
    names = "step", "row", "reward", "finish_reason", "completion"
    samples = [dict(zip(names, row, strict=True), prompt=ATTACK, extra={ATTACK: ATTACK}) for row in rows]
    first = write_run(tmp_path / "<img src=x>", [{"reward/mean": 0.25}], samples, {"model": {"name": ATTACK}})
    second = write_run(
        tmp_path / "b",
        [{"reward/mean": 0.5}, {"reward/mean": None}],
        [samples[1] | {"step": 2}],
        {"model": {"name": "b"}},
    )
    report.main([str(first), str(second)])
    page = open_page(browser, first / "report.html")

    assert page.locator('[data-metric="reward/mean"] b').all_inner_texts() == ["0.25", "0.5"]
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == (
        "<img src=x>, b · spmd_rl",
        0,
        2,
    )
    spelled = ATTACK.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert spelled in page.locator("#options").inner_text()
    assert b"\x1b" not in (first / "report.html").read_bytes()

    def shown():
        return page.locator(".completion").all_text_contents()

    for kind, texts in {"signal": [spelled, "b"], "equal": ["needle", "d"], "cut": ["needle", "d"]}.items():
        page.select_option("#kind", kind)
        assert shown() == texts
    page.select_option("#kind", "all")
    page.fill("#text", "NEEDLE")
    assert shown() == ["needle", "d"]
    page.fill("#text", "")
    page.select_option("#run", "1")
    assert shown() == ["b"]


def test_all_that_varies_has_a_curve_and_answers_failures_and_evaluations_are_shown(browser, tmp_path):
    lines = [{"lr": x, "reward/own": x, "val/hard/reward": x, "clip_fraction": x, "steady": 1} for x in (0.1, 0.2)]
    turn = {"conversation": 2, "role": "tool", "content": "<i>", "sampled": False}
    run = write_run(
        tmp_path / "run",
        lines,
        [{"step": 2, "row": 4, "answer": "<b>7", "completion": "8", "messages": [turn]}],
        {"steps": 9},
    )
    (run / "failure.json").write_text(json.dumps({"time": "noon", "message": ATTACK}))
    for name, value in {"before": 0.25, "after": 0.5}.items():
        results = {"rows": 80, "accuracy": {"value": value, "low": value - 0.1, "high": value + 0.1}}
        (write_run(tmp_path / name, []) / "eval.json").write_text(json.dumps(results))
    page = open_page(browser, write_report([run, tmp_path / "before", tmp_path / "after"]))
    assert {x.get_attribute("data-metric") for x in page.locator("figure").all()} == lines[0].keys() - {"steady"}
    assert page.locator("article b, .answer, .turn").all_inner_texts() == [
        "Step 2, row 5",
        "Expected: <b>7",
        "2 · tool: <i>",
    ]
    assert page.locator(".failure").inner_text().startswith("Failed after step 2, at noon\n</script>")
    assert "accuracy\t\t0.250 (0.150 to 0.350)\t0.500 (0.400 to 0.600)" in page.locator("#evaluations").inner_text()


HEALTHY = {"reward/no_signal": 0.3, "completion/truncated": 0.1, "mismatch/mult_prob_error": 1.02, "val/reward": 0.5}


@pytest.mark.parametrize(
    ("later", "hint"),
    [
        ({}, None),
        ({"reward/no_signal": 1.0}, "All rewards are equal"),
        ({"env/failed": 0.5}, "50% of the recent episodes have failed"),
        ({"val/reward/missing": 2}, "20 samples of the validations got no reward"),
        ({"completion/truncated": 0.8}, "Most samples are cut off: 80%"),
        ({"mismatch/mult_prob_error": 1.045}, "is rising, from 1.02 to 1.045"),
        ({"val/reward": 0.2}, "was 0.5 at step 1, and is 0.2 now"),
    ],
)
def test_each_trouble_gets_its_hint_and_a_healthy_run_none(tmp_path, later, hint):
    found = list(hints(history.History.read(write_run(tmp_path / "run", [HEALTHY] * 20 + [HEALTHY | later] * 10))))
    assert [hint in text for text in found] == [True] * (hint is not None)


@pytest.mark.parametrize(
    ("options", "is_high"),
    [
        ({}, True),
        ({"--quant.format": "nvfp4-w4a16"}, True),
        ({"--quant.format": "nvfp4-w4a4"}, False),
        ({"--train.products": "fp8"}, False),
    ],
)
def test_rounded_inputs_explain_a_mismatch_that_rounded_weights_do_not(options, is_high):
    run = history.History(None, "grpo", options, [{"step": 1, "mismatch/mult_prob_error": 1.1}])
    assert any("is high" in text for text in hints(run)) == is_high


def test_a_run_whose_episodes_fail_is_not_told_to_take_harder_rows(tmp_path):
    folder = write_run(tmp_path / "run", [HEALTHY | {"reward/no_signal": 1.0, "env/failed": 0.5}] * 10)
    text = " ".join(hints(history.History.read(folder)))
    assert "All rewards are equal" in text
    assert "harder rows" not in text


@pytest.mark.parametrize(
    ("share", "done", "steps", "hinted"),
    [(0.7, 9, 50, False), (0.95, 5, 50, True), (0.7, 10, 50, True), (0.7, 5, 5, True)],
    ids=["early", "nearly all", "tenth step", "short run's end"],
)
def test_a_run_gets_ten_steps_to_learn_to_end_its_samples_in_time(tmp_path, share, done, steps, hinted):
    folder = write_run(tmp_path / "run", [HEALTHY | {"completion/truncated": share}] * done, options={"steps": steps})
    assert ["cut off" in text for text in hints(history.History.read(folder))] == [True] * hinted


def test_a_torn_line_is_counted_many_samples_are_thinned_and_another_folder_is_refused(tmp_path):
    samples = [{"step": 1 + i // 2, "completion": "x" * 190_000} for i in range(200)]  # 4.5 times the page's 8 MiB
    folder = write_run(tmp_path / "run", [HEALTHY], samples)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "rew')
    assert [x["step"] for x in history.History.read(folder).samples][::2] == list(range(5, 101, 5))
    page = write_report([folder]).read_text()
    assert "40 of the 200 that were logged" in page
    assert "1 lines of this run&#39;s files could not be read" in page
    with pytest.raises(UsageError, match="is not a run's folder"):
        write_report([tmp_path])


@given(st.lists(st.floats(-1e200, 1e200), min_size=1, max_size=20))
def test_any_curve_stays_within_its_picture(values):
    run = history.History(None, "", {}, [{"step": i, "loss": x} for i, x in enumerate(values)])
    (chart,) = line_charts([run])
    assert all(52 <= x <= 308 and 8 <= y <= 128 for x, y, _ in chart.lines[0].points)


def chart_of(name, values):
    run = history.History(None, "", {}, [{"step": step, name: value} for step, value in enumerate(values, 1)])
    (chart,) = line_charts([run])
    return chart


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mismatch/kl", [2e-4 + 1e-5 * (step % 5) for step in range(24)]),
        ("mismatch/mult_prob_error", [1.011 + 2e-4 * (step % 5) for step in range(24)]),
        ("completion/truncated", [0.01 + 0.004 * (step % 5) for step in range(24)]),
        ("time/step", [13.6] + [2.4 + 0.1 * (step % 5) for step in range(23)]),
        ("grad_norm", [0.2 + 0.01 * (step % 5) for step in range(99)] + [40]),
    ],
)
def test_no_axis_flattens_its_curve(name, values):
    (line,) = chart_of(name, values).lines
    heights = [point.y for point in line.points[1:-1]]
    assert max(heights) - min(heights) >= 60  # of 120
    assert [mark.label for mark in line.outliers] == ["▲"] * (name in ("time/step", "grad_norm"))
    assert line.points[-1].label == f"step {len(values)}: {values[-1]:.5g}"


def test_a_lone_spike_in_a_flat_curve_is_on_the_axis():
    chart = chart_of("skipped_updates", [0] * 30 + [1] + [0] * 9)
    assert chart.y_ticks[-1].label == "1"
    assert not chart.lines[0].outliers


def test_smoothing_takes_out_the_noise_does_not_lag_and_can_be_turned_off(browser, tmp_path):
    values = [step + 3 * (-1) ** step for step in range(40)]
    (trend,) = chart_of("reward/mean", values).lines
    for index in range(2, 38):  # five points in a row leave a fifth of the zigzag
        assert trend.smoothed[index][1] == pytest.approx(sum(y for _, y, _ in trend.points[index - 2 : index + 3]) / 5)

    page = open_page(browser, write_report([write_run(tmp_path / "run", [{"reward/mean": x} for x in values])]))
    assert page.locator(".smoothed").is_visible()
    page.uncheck("#smoothing")
    assert not page.locator(".smoothed").is_visible()


def held_out(step, rewards, template="{}"):
    """`rewards` has a list for each row, with one for each of its samples."""
    return [
        {"step": step, "row": row, "prompt": template.format(row), "answer": f"a{row}", "reward": reward}
        | {"completion": f"{step} {row} {reward} {ATTACK}"}
        for row, of_row in enumerate(rewards)
        for reward in of_row
    ]


def write_evaluation(folder, samples, data="test.jsonl"):
    write_run(folder, [], [sample | {"correct": sample["reward"] == 1} for sample in samples])
    (folder / "eval.json").write_text(json.dumps({"rows": 1, "options": {"data": {"val": [data]}}}))
    return str(folder)


def test_validations_have_error_bars_and_the_last_is_paired_with_the_first(browser, tmp_path):
    first = [[0, 0]] * 20 + [[1, 1]] * 20
    last = [[0, 1]] * 8 + [[0, 0]] * 12 + [[1, 1]] * 19 + [[None, None]]
    folder = write_run(tmp_path / "run", [{"val/reward": x} for x in (0.5, 1, 0.575)])
    validations = held_out(1, first) + held_out(2, [[1, 1]] * 40) + held_out(3, last)
    tiny.write_rows(folder / "val_samples.jsonl", validations)
    page = open_page(browser, write_report([folder]))

    # Forty rows at 0.5 from their mean: 1.96 * sqrt(10 / 39 / 40). The samples of a row add nothing.
    chart = page.locator('[data-metric="val/reward"]')
    assert chart.locator("circle title").first.text_content() == "step 1: 0.5 ± 0.16"
    assert chart.locator(".error").count() == 3
    # Eight rows gain 0.5 and one loses 1: the mean is 0.075, and the margin 1.96 * sqrt(2.775 / 39 / 40) = 0.0827.
    assert page.locator(".paired h2").inner_text().startswith("run: step 3 against step 1")
    assert page.locator(".paired li").all_inner_texts() == [
        "reward +0.075 (95% interval -0.00766 to +0.158), which may be chance",
        "of 40 rows, 8 got a higher reward and 1 a lower one",
    ]
    assert page.locator(".better-rows b").all_text_contents() == [f"Row {row}" for row in range(1, 9)]
    assert page.locator(".worse-rows b").all_text_contents() == ["Row 40"]
    assert page.locator(".better-rows .better pre").first.text_content().startswith("3 0 1 </script>")
    assert page.locator("img").count() == 0


def test_pairing_finds_a_gain_that_the_two_intervals_hide_also_across_chat_templates(tmp_path, capfd):
    before = write_evaluation(tmp_path / "before", held_out(0, [[0]] * 50 + [[1]] * 50))
    after = write_evaluation(tmp_path / "after", held_out(0, [[0]] * 42 + [[1]] * 59, "<user>{}"))
    report.main([before, after])
    # Eight of 100 rows gain 1: the margin is 1.96 * sqrt(7.36 / 99 / 100) = 0.0534. Each accuracy's is about 0.098.
    assert [line[10:] for line in capfd.readouterr().out.splitlines()[:4]] == [
        "after against before",
        "accuracy +0.08 (95% interval +0.0266 to +0.133)",
        "reward +0.08 (95% interval +0.0266 to +0.133)",
        "of 100 rows, 8 got a higher reward and 0 a lower one; 1 more are in only one of the two",
    ]


@pytest.mark.parametrize(
    ("changed", "data", "rows", "said"),
    [
        ({"answer": "other"}, "test.jsonl", 30, "not the same rows"),
        ({"prompt": "other"}, "other.jsonl", 30, "not the same rows"),
        ({}, "copy.jsonl", 5, "reward +1 (an interval needs 20 rows)"),
    ],
)
def test_other_rows_are_not_paired_and_a_few_get_no_interval(tmp_path, capfd, changed, data, rows, said):
    before = write_evaluation(tmp_path / "before", held_out(0, [[0]] * rows))
    after = write_evaluation(tmp_path / "after", [x | changed for x in held_out(0, [[1]] * rows)], data)
    report.main([before, after])
    assert said in capfd.readouterr().out


@pytest.mark.parametrize("functions", [["math"], ["math", "own.py:tidy"]])
def test_a_comparison_says_first_that_the_two_were_scored_differently(tmp_path, capfd, functions):
    run = write_run(tmp_path / "run", [{"val/reward": 0}], options={"reward": {"fn": ["math"], "weights": []}})
    tiny.write_rows(run / "val_samples.jsonl", held_out(1, [[0]] * 30))
    evaluation = write_run(tmp_path / "eval", [], held_out(0, [[1]] * 30))
    options = {"reward": {"fn": functions, "weights": []}, "threshold": 1}
    (evaluation / "eval.json").write_text(json.dumps({"options": options}))
    report.main([str(run), str(evaluation)])
    first_line = capfd.readouterr().out.splitlines()[1].strip()
    assert first_line.startswith("reward +1" if functions == ["math"] else "the two differ in --reward.fn, so")


def test_a_slow_page_is_written_less_often_and_a_failed_one_stops_no_run(tmp_path, monkeypatch):
    now = [0.0]
    written = []

    def write_slowly(*_, **__):
        written.append(now[0])
        now[0] += 1
        raise OSError("disk full")

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(live_report, "write_page", write_slowly)
    track = live_report.LiveReport(write_run(tmp_path / "run", [HEALTHY]), steps=100)
    for step in range(1, 51):
        now[0] = 10 * step
        track(step, {})
    assert written == [30, 230, 430]


def train_and_copy_each_page(flags, folder):
    live_report._LEAST_SECONDS = 0  # noqa: SLF001
    live_report._MOST_SHARE = 1  # noqa: SLF001
    write = live_report.write_page
    live_report.write_page = lambda *args, **kwargs: shutil.copy(write(*args, **kwargs), folder / "live.html")
    runs.train(flags)


def test_a_run_keeps_its_page_current_and_the_page_reloads_until_the_run_ends(browser, checkpoint, tmp_path):
    on_ranks(1, train_and_copy_each_page, runs.flags(checkpoint("llama"), tmp_path), tmp_path)
    page = browser.new_page()
    page.clock.install()
    page.goto((tmp_path / "live.html").as_uri())
    assert "2 of 3 steps · this page reloads itself" in page.locator("h1").inner_text()
    shutil.copy(tmp_path / "run" / "report.html", tmp_path / "live.html")

    page.locator("#groups").scroll_into_view_if_needed()
    page.clock.run_for(31_000)
    assert "2 of 3 steps" in page.locator("h1").inner_text()
    page.evaluate("scrollTo(0, 0)")
    with page.expect_navigation():
        page.clock.fast_forward(31_000)
    assert page.locator("h1").inner_text().endswith("· 3 steps")


def test_the_page_colours_tokens_by_the_chosen_value_and_their_text_stays_text(browser, tmp_path):
    samples = [{"step": 1, "group": 0, "row": 0, "completion": text} for text in ("first", "second")]
    folder = write_run(tmp_path / "run", [HEALTHY], samples)
    record = {"step": 1, "sample": 1, "texts": [ATTACK, "b"], "given": {"1": ATTACK}, "logprob": [-5.0, 0.0]}
    tiny.write_rows(folder / "tokens.jsonl", [record | {"mismatch": [ATTACK, 0.1]}])
    page = open_page(browser, write_report([folder]))
    assert page.locator(".completion").all_text_contents() == ["first", "second"]

    def colours(name):
        page.select_option("#colour", name)
        return page.locator(".completion .token").evaluate_all("all => all.map(each => each.style.background)")

    assert colours("logprob") == ["rgba(249, 115, 22, 0.75)", "rgba(249, 115, 22, 0)"]
    assert colours("mismatch") == ["", "rgba(59, 130, 246, 0.376)"]
    assert colours("advantage") == ["", ""]
    spelled = ATTACK.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert page.locator(".completion").all_text_contents() == ["first", f"{spelled}{spelled}b"]
    assert page.locator(".completion .token").last.get_attribute("title") == "logprob 0, mismatch 0.1"
    assert (page.locator("img").count(), page.title()) == (0, "run · spmd_rl")


def test_a_long_runs_page_has_the_values_of_evenly_spaced_steps(tmp_path):
    folder = write_run(tmp_path / "run", [HEALTHY], [{"step": step} for step in range(1, 42)])
    records = [{"step": step, "sample": 0, "texts": ["x" * 100_000]} for step in range(1, 41)]  # 3.8 times its 1 MiB
    tiny.write_rows(folder / "tokens.jsonl", records)
    assert [x["step"] for x in history.History.read(folder).samples if "by_token" in x] == list(range(4, 41, 4))
