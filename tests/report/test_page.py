"""The HTML report, in real Chromium at desktop and phone size."""

import json
import shutil

import pytest

from support import eventful
from support.browser import (
    address_of,
    follow,
    follow_keys,
    has_all,
    load,
    middle,
    on_a_phone,
    on_both,
    open_case,
    swipe,
    texts,
    written,
)
from support.eventful import DRIFT, FASTER, HOSTILE, NIGHTS, SLOWER, date_of, store_comparison, store_eventful
from support.histories import case, days_ago, store_nights, store_run
from support.in_process import InProcess

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def report(tmp_path_factory, simulator):
    """Beside it lies early.html, from before most of the events."""
    project = InProcess(tmp_path_factory.mktemp("report"), simulator)
    store_eventful(project.results, range(30))
    project.invoke("report", "--out", "early.html").expect(0)
    store_eventful(project.results, range(30, NIGHTS))
    store_comparison(project.results)
    return written(project)


@on_both
def test_one_screen_tells_how_the_night_went(page, report):
    load(page, report)
    assert has_all(page.inner_text(".lead"), date_of(NIGHTS - 1), "4 incidents, 1 environment missing")
    nightly, pinned, silent = texts(page, ".environments li")
    assert has_all(nightly, "nightly", date_of(NIGHTS - 1), "1 failed", "1 shared")
    assert has_all(pinned, "did not build: no wheel")
    assert has_all(silent, "missing", f"its newest run is of {date_of(NIGHTS - 2)}")
    _, failed, drift, six = texts(page, "#incidents li")
    assert has_all(failed, f"Failed: s/{HOSTILE}", f"Since {date_of(NIGHTS - 2)}", "log")
    assert has_all(drift, "+21.", f"Gradually since {date_of(DRIFT + 1)}", f"torch 2.{DRIFT} → 2.{DRIFT + 1}")
    assert has_all(six, "Slower: 6 cases, up to +18.", "10 ms → 11.8", date_of(SLOWER), "triton 3.8 → 3.9")
    box = page.locator("#incidents").bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]


@on_both
def test_every_view_fits_the_width_keeps_text_as_text_and_has_an_address(page, report):
    for name in ("Failed: s/", "Slower: 6 cases", "s/twin (size=16)", "nightly at", "6 cases over n", "s/faster"):
        title = follow(load(page, report), name).inner_text("h1")
        assert {"nightly at": "Slower: s/a", "6 cases over n": "matmul"}.get(name, name) in title
        assert page.reload() and page.inner_text("h1") == title
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert page.locator("img").count() == 0
    assert follow(page, "nightbench").evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_another_branch_is_named_and_kept_apart(page, report):
    load(page, report)
    assert has_all(page.inner_text("#branches"), "s/disturbed, +40.", "on feature")
    assert page.inner_text("#tally") == "Series of the default branch: 7 regressed, 2 failed, 11 same"
    open_case(page, report, "s/disturbed")
    assert page.locator("#history .branch").count() == 1
    assert "feature" in page.inner_text(".legend")


def test_flags_verdicts_packages_and_parameters_can_be_searched(page, report):
    load(page, report)
    for query, titles in {
        "THROTTLED": ["s/faster"],
        "failed": ["s/faster", f"s/{HOSTILE}"],
        "triton": [f"s/slow{number}" for number in range(6)],
        "twin size=64": ["s/twin (size=64)"],
    }.items():
        page.fill("#filter", query)
        assert texts(page, "#cases tbody th a") == titles


def test_the_address_holds_the_filter_and_the_zoom_and_back_undoes_them(page, report):
    load(page, report).type("#filter", "faster")
    page.locator("#cases th a").click()
    whole = texts(page, "#history .y")
    x, y = middle(page, "#history")
    page.mouse.move(x + 100, y)
    page.mouse.down()
    page.mouse.move(x + 300, y)
    page.mouse.up()
    page.locator("#history .shift").wait_for(state="detached")
    points = len(texts(page, "#history .mark"))
    assert 30 < points < 90
    assert page.reload() and len(texts(page, "#history .mark")) == points
    page.go_back()
    assert texts(page, "#history .shift") and texts(page, "#history .y") == whole
    page.go_back()
    assert (page.input_value("#filter"), texts(page, "#cases tbody th a")) == ("faster", ["s/faster"])
    page.go_back()
    assert (page.input_value("#filter"), len(texts(page, "#cases tbody th"))) == ("", 18)


def test_zooming_fits_the_vertical_range_to_what_is_in_sight(page, report):
    open_case(page, report, "s/drifts")
    assert min(map(float, texts(page, "#history .y"))) <= 10
    follow_keys(page, "#zoom", "Enter", "Enter")
    assert min(map(float, texts(page, "#history .y"))) > 11
    follow_keys(page, "#zoom-out", *["Enter"] * 4)
    assert "from=" not in address_of(page)


def test_a_link_lasts_into_a_later_report_and_marks_what_it_names(page, report):
    load(page, report.with_name("early.html")).locator("#cases tr", has_text="s/faster").locator("td a").nth(2).click()
    follow_keys(page, "#history", "Home")
    load(page, report, address_of(page))
    assert page.inner_text("h1") == "s/faster"
    assert "silent-0-0" in page.inner_text("#run")
    assert "silent" in page.inner_text("#verdicts [aria-current]")
    address = address_of(follow(load(page, report), "Slower: 6 cases"))
    load(page, report.with_name("early.html"), address)
    assert (page.inner_text("h1"), "no longer open" in page.inner_text(".notice")) == ("s/slow0", True)
    assert "not in this report" in load(page, report, "#case=%zz").inner_text(".notice")


def test_one_chart_has_every_environment_labelled_shifts_and_failures_off_the_scale(page, report):
    open_case(page, report, "s/faster")
    assert page.locator("#history .line").count() == 3
    assert texts(page, "#history .shift") == [f"-11.9% on {date_of(FASTER)}"]
    assert "torch 2.37 → 2.38" in page.inner_text("#shifts")
    highest = min(line.bounding_box()["y"] for line in page.locator("#history .grid, #history .stroke").all())
    assert middle(page, "#history .failed >> nth=0")[1] < highest
    for mark, told in (("failed", "CUDA ran out of memory"), ("flagged", "it ran at 900 MHz")):
        page.mouse.move(*middle(page, f"#history .{mark} >> nth=0"))
        assert told in page.inner_text("#run")


def test_the_keyboard_reads_every_run(page, report):
    load(page, report)
    for wanted in ("s/faster", "history"):
        for _ in range(60):
            page.keyboard.press("Tab")
            if wanted in page.evaluate("[document.activeElement.textContent, document.activeElement.id]"):
                break
        page.keyboard.press("Enter")
        page.locator("#history .line").first.wait_for(state="attached")
    for key in ("ArrowUp", "Home", *["PageDown"] * 2):
        page.keyboard.press(key)
    assert has_all(page.inner_text("#run"), "it ran at 900 MHz", f"2.{eventful.THROTTLED}", date_of(eventful.THROTTLED))
    for _ in range(eventful.FAILED_ONCE - eventful.THROTTLED):
        page.keyboard.press("ArrowRight")
    assert "CUDA ran out of memory" in page.inner_text("#run")


@on_a_phone
def test_a_finger_scrolls_over_a_chart_reads_a_run_and_chooses_a_range(page, report):
    open_case(page, report, "s/faster")
    page.touchscreen.tap(*middle(page, "#history .flagged"))
    assert "it ran at 900 MHz" in page.inner_text("#run")
    x, y = middle(page, "#history")
    swipe(page, (x + 50, y), (x + 150, y))
    page.locator("#history .shift").wait_for(state="detached")
    zoomed = address_of(page)
    assert "from=" in zoomed
    swipe(page, (x, y + 100), (x, y - 100))
    page.wait_for_function("() => scrollY > 100")
    assert address_of(page) == zoomed


def test_a_log_is_cut_between_lines_says_so_and_has_no_colour_codes(page, report):
    load(page, report).get_by_role("link", name="log", exact=True).click()
    assert page.locator("#log pre").evaluate("log => log.scrollTop + log.clientHeight > log.scrollHeight - 2")
    assert 0 <= page.locator("#log").bounding_box()["y"] < page.viewport_size["height"] - 400
    assert "Earlier lines are left out" in page.inner_text("#log h3")
    *steps, last = page.inner_text("#log pre").splitlines()
    assert steps == [f"step {number}: all is well" for number in range(400 - len(steps), 400)]
    assert last == f"Traceback {HOSTILE}"


def test_a_sweep_has_a_line_for_each_implementation(page, report):
    open_case(page, report, "matmul/impl=fused,n=64")
    follow(page, "the sweep of matmul")
    assert len(texts(page, "#sweep .line")) == 2
    assert texts(page, ".legend .key") == ["impl=eager", "impl=fused"]
    assert texts(page, "#values td:first-child") == ["64", "256", "1024"]
    follow_keys(page, "#sweep", "End", "ArrowDown")
    assert page.inner_text(".readout").startswith("matmul/impl=fused,n=1024: 10.2")


@pytest.mark.in_process
def test_a_sweep_of_loads_shows_latency_against_throughput(page, project):
    loads = {"inf": (90, 50, 900), 0.25: (20, 10, 100), 0.5: (40, 12, 120)}
    keys, known = (
        ("output_throughput", "median_tpot_ms", "p99_ttft_ms"),
        {"model_id": "m", "num_prompts": 9, "completed": 9},
    )
    results = [known | {"request_rate": rate} | dict(zip(keys, values, strict=True)) for rate, values in loads.items()]
    project.invoke("ingest", "--path", project.write("vllm.json", json.dumps(results))).expect(0)
    open_case(page, written(project), "vllm-serve/m,request_rate=inf")
    follow(page, "the sweep of vllm-serve")
    assert len(texts(page, "#latency .mark")) == 3
    assert texts(page, "#values td:first-child") == ["0.25", "0.5", "inf"]
    follow_keys(page, "#latency", "Home", "ArrowRight")
    assert texts(page, ".readout")[0] == "vllm-serve/m,request_rate=0.5: 12 ms at 40 tok/s"
    page.get_by_role("button", name="p99_ttft_ms").click()
    page.get_by_role("heading", name="p99_ttft_ms (ms) against output_throughput (tok/s)").wait_for()
    follow_keys(page, "#latency", "End")
    assert texts(page, ".readout")[0].endswith("inf: 900 ms at 90 tok/s")


@pytest.mark.in_process
def test_a_store_of_comparisons_alone_shows_their_pairs_intervals_and_causes(page, project):
    store_comparison(project.results)
    follow(load(page, written(project)), "Slower: s/a, +20.0%")
    assert "the driver is 512 instead of 510" in page.inner_text("#causes")
    page.click("#pairs-0 summary")
    assert has_all(page.inner_text("#compared"), "+20.0%", "+15.0% to +25.0%", "4 pairs", "10.3 ms\t12.3 ms\t+19.4%")
    assert page.locator(".interval .dot").count() == 4


@pytest.mark.in_process
def test_show_more_and_a_new_theme_keep_what_is_open_and_the_focus(page, project):
    for night in range(6):
        store_run(
            project.results, night, [case(f"c{n}", 1, status="ok" if n >= night else "failed") for n in range(60)]
        )
    load(page, written(project)).click("#incidents-rest > summary")
    follow_keys(page, "#cases-more", "Enter")
    assert page.evaluate("document.activeElement.textContent") == "s/c50"
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    assert page.locator("#incidents-rest li").is_visible()
    assert page.reload() and len(texts(page, "#cases tbody tr")) == 60
    assert page.locator("#incidents-rest li").is_visible()


@pytest.mark.in_process
def test_what_triage_found_is_at_the_top(page, project):
    store_nights(project.results, [10] * 8 + [13] * 2)
    found = project.invoke("check", "--json", "--fail-on=none").expect(0).json
    good, bad = ({"side": f"git:{digit * 40}", "commit": digit * 40, "packages": {}} for digit in "ab")
    bisection = {"last_good": good, "first_bad": bad, "untested": [], "packages": {}, "culprit": {"packages": []}}
    bisection |= {"workaround": {}, "commits": None, "explanation": None, "subject": "Use float64"}

    def note(reason, **content):
        verdict = found["verdicts"][0] | {"reason": reason, "base": 20, "head": 31, "ratio": 1.4}
        content["measured"] = {verdict["series"]: verdict}
        written_note = {"format": 1, "subject": found["incidents"][0]["id"], "number": 1, "content": content}
        project.write("benchmark-results/triage/note.json", json.dumps(written_note))
        return load(page, written(project))

    note("confirmed: worse in 5 pairs", traced=found["verdicts"][0]["series"], bisection=bisection)
    assert has_all(page.inner_text("#incidents"), "explained", "Came with the commit bbbbbbbbbb: Use float64")
    assert has_all(page.inner_text("#incidents"), "Slower: s/a, +40.0%", "20 ms → 28 ms")
    project.invoke("check").expect(9, "slower: s/a, +40.0%", "20 ms  ->  28 ms  +40.0%", "The stored runs show +")
    assert "worse in 5 pairs" in follow(page, "Slower").inner_text("pre")
    older, newest = (run["id"] for run in project.runs()[-2:])
    note("not confirmed: within 2%", heads={found["verdicts"][0]["series"]: older})
    assert has_all(page.inner_text(".night"), "1 incident", "unconfirmed")  # the newest build is not yet cleared
    note("not confirmed: within 2%", heads={found["verdicts"][0]["series"]: newest})
    assert has_all(page.inner_text(".night"), "No incident", "branch: 1 inconclusive", "1 dismissed by triage")


@pytest.mark.in_process
def test_an_incident_whose_runs_are_gone_is_still_shown(page, project):
    runs = store_nights(project.results, [10] * 8 + [13])
    store_run(project.results, 0, [case("b", 1)], gpu="T4")
    project.invoke("check").expect(9)
    for run in runs:
        shutil.rmtree(project.results / run)
    assert has_all(load(page, written(project)).inner_text("#incidents"), "Slower: s/a", "Since")
    assert "s/a: time" in follow(page, "Slower").inner_text("main")


@pytest.mark.in_process
def test_blind_series_are_named_and_a_pools_other_models_are_not_missing(page, project):
    for night in range(21):
        cases = [case("noisy", 10 + night * 7 % 5), case("quiet", 10)]
        store_run(
            project.results, days_ago(21) + night, cases, None, machine={"cpu": "ABC"[night % 3], "host": "runner"}
        )
    load(page, written(project))
    assert texts(page, "h1") == ["No incident"]
    page.get_by_text("1 blind series").click()
    assert has_all(texts(page, "#blind-series")[0], "s/noisy: time", "sees a slowdown from")
    open_case(page, project.root / "report.html", "s/quiet")
    assert "sees a slowdown from 2.0%" in texts(page, "#verdicts")[0]


def test_a_csv_without_dates_is_drawn_in_the_order_of_its_runs(page, project):
    rows = "".join(f"__proto__,{run},{10 + 3 * (run > 11) + run % 2 / 100},lower\n" for run in range(1, 13))
    report = written(project, "--csv", project.write("h.csv", f"series,run,value,better\n{rows}"))
    assert "Since run 12" in load(page, report).inner_text("#incidents")
    open_case(page, report, "__proto__")
    follow_keys(page, "#history", "End", "ArrowLeft")
    assert "run 11" in page.inner_text("#run")


def test_telemetry_from_the_simulator_reaches_the_page(page, project, gpus):
    gpus.set(0, temperature=61)
    project.bench(*project.script_suite("nap", "import time; time.sleep(0.3)"), "--clock", "1275").expect(0)
    follow(load(page, written(project)), "nap")
    for chart, reading in (("#sm_mhz-0", "1,275 MHz"), ("#temperature_c-0", "61 °C")):
        texts(page, f"{chart} .line")
        follow_keys(page, chart, "End")
        assert reading in page.inner_text(f"{chart} + .readout")
