"""The report on histories with gaps, branches, reruns and several troubles at once, in real Chromium."""

import re

import pytest

from support.browser import follow, follow_keys, has_all, load, middle, on_a_phone, on_both, open_case, texts, written
from support.eventful import date_of, when
from support.histories import case, days_ago, store_nights, store_run
from support.in_process import InProcess

pytestmark = [pytest.mark.slow, pytest.mark.in_process, pytest.mark.xdist_group("browser")]
NIGHTS = range(40, 80)
ROSE, RECOVERED, FAILING, THROTTLED, UPGRADE = 50, 65, range(55, 60), 70, 76
ENVIRONMENTS = ("a", "b", "c", "pinned", "zeta")


def sha_of(night):
    return f"c0ffee{night}".ljust(40, "0")


def with_memory(entry, megabytes):
    entry["metrics"]["peak memory"] = {"unit": "MB", "better": "lower", "samples": [megabytes]}
    return entry


def on_a_card(name, value, is_throttled):
    clocks = {"gpus": [{"seconds": [0, 1], "sm_mhz": [900 if is_throttled else 1410] * 2}]}
    return case(name, value, telemetry=clocks, flags={"throttled": "it ran at 900 MHz"} if is_throttled else {})


def cases_of(env, night):
    wobble, is_late = 1 + night % 3 / 2000, env == "zeta" and night >= UPGRADE
    if env != "zeta":
        is_broken = (env, night) in (("a", NIGHTS[-1]), ("pinned", ROSE))
        return [case("equal", 5), case("flaky", 1, status="failed" if is_broken else "ok"), case("fat", 10)]
    steps = 10 * (1.18 if night >= ROSE else 1) * (0.92 if night >= RECOVERED else 1)
    fat = on_a_card("fat", 15 if night == NIGHTS[-1] else 11.2 if is_late else 10 * wobble, night == NIGHTS[-1])
    return [
        case("equal", 5),
        case("steps", steps * wobble),
        case("gap", (2 if night > FAILING[0] else 4) * wobble, status="failed" if night in FAILING else "ok"),
        with_memory(fat, 150 if is_late else 100),
        case("breaks", 1, status="failed" if is_late else "ok"),
        on_a_card("hot", 3 * wobble, night == THROTTLED),
    ]


@pytest.fixture(scope="module")
def report(tmp_path_factory, simulator):
    project = InProcess(tmp_path_factory.mktemp("untidy"), simulator)
    for night in NIGHTS:
        version = f"2.15.0.dev202612{20 + (night >= UPGRADE)}+cu130"
        packages = dict.fromkeys(["torch", "triton", *(f"lib{number}" for number in range(9))], version)
        for env in ENVIRONMENTS:
            keys = {"environment": {"name": env, "packages": packages}, "source": {"sha": sha_of(night)}}
            store_run(project.results, when(night), cases_of(env, night), id=f"{env}-{night}", **keys)
    return written(project)


def found_by(page, query):
    page.fill("#filter", query)
    return sorted(page.locator("#cases tbody th a").all_text_contents())


@on_both
def test_a_card_tells_of_each_kind_of_trouble_and_of_every_package_in_full(page, report):
    card = load(page, report).locator("#incidents li", has_text="s/breaks")
    assert card.locator("h3").inner_text().startswith("Failed: s/breaks; more memory: s/fat, +50.0%; slower: s/fat, +1")
    assert has_all(card.inner_text(), "s/breaks: failed: it broke", "peak memory 100 MB → 150 MB", "time 10")
    changed = card.locator("div.quiet")
    assert "triton 2.15.0.dev20261220+cu130 → 2.15.0.dev20261221+cu130" in changed.inner_text()
    assert changed.evaluate("node => node.scrollHeight <= node.clientHeight && node.scrollWidth <= node.clientWidth")
    assert "lib8" not in changed.inner_text()
    card.get_by_text("and 8 more").click()
    assert "lib8" in changed.inner_text()


def test_each_step_has_its_own_size_and_the_verdict_what_is_left(page, report):
    open_case(page, report, "s/steps")
    assert texts(page, "#history .shift") == [f"-8.0% on {date_of(RECOVERED)}", f"+18.0% on {date_of(ROSE)}"]
    assert re.findall(r"([\d.]+) ms → ([\d.]+) ms", page.inner_text("#shifts")) == [
        ("11.81", "10.86"),
        ("10.01", "11.81"),
    ]
    assert has_all(page.inner_text("#verdicts"), "regressed", "+8.6%")
    assert texts(page, "#history .unit") == ["ms"]


def test_a_count_leads_to_its_cases_and_a_search_stays_in_one_environment(page, report):
    load(page, report).locator(".environments li", has_text="zeta").get_by_role("link", name="1 failed").click()
    assert found_by(page, "") == ["s/breaks"]
    follow(page, "Show all")
    assert found_by(page, "pinned failed") == ["s/flaky"]
    assert found_by(page, "pinned broke slower") == []
    assert found_by(page, "faster") == ["s/gap", "s/steps"]
    assert found_by(page, date_of(RECOVERED)) == found_by(page, sha_of(RECOVERED)[:8]) == ["s/steps"]
    assert len(found_by(page, date_of(NIGHTS[2]))) == 7  # nothing changed then, so all that ran


@on_both
def test_a_cell_flags_its_value_has_all_bad_news_and_the_worst_is_in_sight(page, report):
    row = load(page, report).locator("#cases tr", has_text="s/fat")
    worst = row.locator("td", has_text="more memory")
    assert has_all(worst.inner_text(), "15 ms throttled", "more memory +50.0% peak memory 100 MB → 150 MB", "→ 11.2 ms")
    box, others = worst.bounding_box(), [cell.bounding_box() for cell in row.locator("td").all()]
    assert (box["x"], box["y"]) == min((other["x"], other["y"]) for other in others)
    assert box["x"] + box["width"] <= page.viewport_size["width"]


def test_clocks_are_those_of_the_run_that_is_read(page, report):
    open_case(page, report, "s/hot")
    for keys, clock in ((["End"], "1,410 MHz"), (["ArrowLeft"] * (NIGHTS[-1] - THROTTLED), "900 MHz")):
        follow_keys(page, "#history", *keys)
        follow_keys(page, "#sm_mhz-0", "End")
        assert clock in page.inner_text("#sm_mhz-0 + .readout")
    follow_keys(page, "#history", "ArrowLeft")
    assert page.locator("#sm_mhz-0").count() == 0
    assert "holds no samples or log of this run" in page.inner_text("main")


def test_no_line_bridges_failed_nights_and_none_hides_another(page, report):
    open_case(page, report, "s/gap")
    assert page.get_attribute("#history .stroke", "d").count("M") == 2
    open_case(page, report, "s/equal")
    dashes = [stroke.get_attribute("stroke-dasharray") for stroke in page.locator("#history .stroke").all()]
    assert dashes == [None, "40 10", "30 20", "20 30", "10 40"]


def test_back_restores_the_focus_and_a_chosen_button_adds_no_step(page, report):
    load(page, report).locator("#cases th").get_by_role("link", name="s/fat").press("Enter")
    page.get_by_role("button", pressed=True).first.wait_for()
    for button in page.get_by_role("button", pressed=True).all():
        button.click()
    page.go_back()
    page.wait_for_function("() => document.activeElement.textContent === 's/fat' && document.activeElement.href")


def test_one_run_says_that_nothing_can_be_judged(page, project):
    store_run(project.results, when(NIGHTS[-1]), [case("a", 1)])
    assert load(page, written(project)).inner_text("h1") == "Nothing can be judged yet"
    assert "0 of the 5 earlier runs" in page.inner_text(".news")
    project.invoke("check").expect(0, "Nothing can be judged yet: 1 inconclusive")


def test_a_size_has_one_unit_in_the_terminal_on_the_chart_and_in_an_older_runs_samples(page, project):
    store_run(project.results, when(60), [case("a", 600, unit="kB", flags={"busy": "others ran"})], id="in-kB")
    for night in range(61, 70):
        store_run(project.results, when(night), [case("a", 0.0009 if night == 69 else 0.0006, unit="GB")])
    project.invoke("check").expect(9, "0.6 MB  ->  0.9 MB")
    open_case(page, written(project), "s/a")
    assert "0.6 MB → 0.9 MB" in page.inner_text("#verdicts") and "GB" not in page.inner_text("main")
    assert "0.7" in texts(page, "#history .y") and page.inner_text("#run .value") == "0.9 MB"
    follow_keys(page, "#history", "Home")
    follow_keys(page, "#samples", "End")
    assert "Sample 1: 0.6 MB" in page.inner_text("#samples + .readout")


def test_the_heading_says_that_last_nights_run_is_damaged(page, project):
    *_, newest = store_nights(project.results, [10] * 9, days_ago(8.1))
    (project.results / newest / "run.json").write_text("{")
    assert load(page, written(project)).inner_text("h1") == "Last night was not judged"
    assert newest in page.inner_text(".lead .notice") and "No series" not in page.inner_text(".news")


def test_a_date_in_the_future_is_named_and_takes_over_no_chart_or_sweep(page, project):
    for days in range(9, 0, -1):
        store_run(project.results, days_ago(days - 0.5), sweep(2))
    misdated = store_run(project.results, days_ago(-400), sweep(0.5))
    report = written(project)
    assert has_all(load(page, report).inner_text(".lead .notice"), misdated, "`exclude`")
    open_case(page, report, "k/impl=mine,n=1")
    assert middle(page, "#history .mark >> nth=8")[0] - middle(page, "#history .mark >> nth=0")[0] > 400
    assert column(load(page, report, "#sweep=k"))[0] == "2 ms (0.50x)"


@on_a_phone
def test_on_a_phone_no_table_cuts_off_a_version_or_a_value(page, project):
    name = "a_very_long_name_of_a_case_that_has_no_place_to_break"
    for night in range(60, 70):
        store_run(project.results, when(night), [case(name, 15 if night > 66 else 10)])
    report, fits = written(project), "table => table.parentNode.scrollWidth <= table.parentNode.clientWidth"
    open_case(page, report, f"s/{name}")
    assert page.locator("#shifts").evaluate(fits)
    assert follow(load(page, report), "Slower: ").locator("#series").evaluate(fits)


def kernel(impl, n, time, **keys):
    entry = case(f"impl={impl},n={n}", time, suite="k", params={"impl": impl, "n": n}, **keys)
    if impl == "mine" and entry["metrics"]:
        entry["metrics"]["speedup"] = {"unit": "x", "better": "higher", "samples": [n / time]}
    return entry | {"details": {"baseline": {"impl": "eager"}}}


def sweep(slowdown, sizes=(1, 2, 4)):
    return [kernel(impl, n, n * factor) for impl, factor in (("eager", 1), ("mine", slowdown)) for n in sizes]


def column(page, number=3):
    return texts(page, f"#values td:nth-child({number})")


def test_a_sweep_keeps_other_sizes_and_joins_only_one_build(page, project):
    store_run(project.results, when(70), sweep(2), torch="2.0")
    store_run(project.results, when(71), [kernel("mine", 2, 5)], torch="2.0", request={"only": ["n=2"]})
    load(page, written(project), "#sweep=k")
    assert column(page) == [f"2 ms (0.50x, {date_of(70)})", "5 ms (0.40x)", f"8 ms (0.50x, {date_of(70)})"]
    assert len(texts(page, "#sweep .line")) == 2
    store_run(
        project.results,
        when(71.1),
        [kernel("mine", 4, 1)],
        torch="2.0",
        source={"sha": "b" * 40},
        request={"only": ["n=4"]},
    )
    load(page, written(project), "#sweep=k")
    assert ["older" in text for text in column(page)] == [True, True, False]
    assert (page.locator("#sweep .faint").count(), page.locator("#sweep .line:not(.faint) .mark").count()) == (2, 1)
    assert page.inner_text("#speedup") == "The speedup is 4.000x"


def test_a_sweep_follows_a_branch_and_an_environment_and_shows_a_loss_as_a_loss(page, project):
    skipped = kernel("mine", 8, 0, status="skipped")
    store_run(project.results, when(70), [*sweep(2), skipped])
    store_run(project.results, when(70.1), sweep(4), branch="wip")
    store_run(project.results, when(70.2), sweep(1), environment={"name": "other"})
    follow(load(page, written(project)).locator("#cases tr", has_text="impl=mine,n=1"), "2 ms")
    follow(page, "the sweep of k")
    assert has_all(page.inner_text(".eyebrow"), "nightly", "wip") and column(page)[0] == "4 ms (0.25x)"
    page.click("#build-1")
    assert column(page) == ["2 ms (0.50x)", "4 ms (0.50x)", "8 ms (0.50x)", "skipped"]
    colour = page.get_attribute("#sweep .line >> nth=-1 >> .stroke", "color")
    page.get_by_role("button", name="speedup").click()
    assert has_all(page.inner_text("main"), "speedup over impl=eager, higher is better", "impl=eager (baseline)")
    assert (
        page.inner_text("#speedup")
        == "The geometric mean of 3 speedups is 0.500x: slower than impl=eager in 3 of 3 cases"
    )
    assert page.get_attribute("#sweep .line .stroke", "color") == colour
    assert middle(page, "#sweep .level")[1] < middle(page, "#sweep .dot >> nth=0")[1]
    load(page, written(project, "--where", "branch=wip"), "#sweep=k")
    assert column(page)[0] == "4 ms (0.25x)"


def test_two_implementations_at_one_size_are_a_sweep_and_its_whole_tile_is_a_link(page, project):
    store_run(project.results, when(70), sweep(2, sizes=[4]))
    tile = load(page, written(project)).locator(".tile")
    tile.click(position={"x": tile.bounding_box()["width"] - 10, "y": 10})
    assert (column(page, 1), column(page, 2)) == (["eager", "mine"], ["4 ms", "8 ms (0.50x)"])


def test_nights_that_were_measured_in_pairs_stand_beside_a_blind_history(page, project):
    nights = [store_run(project.results, when(60 + n), [case("a", 10 + n * 7 % 5)]) for n in range(20)]
    for side, value, night in (("base", 10, nights[-2]), ("head", 10.01, nights[-1])):
        cases = [case("a", value + pair * value % 7 / 1000, pair=pair) for pair in range(12)]
        keys = {"id": side, "group": "base", "variant": side, "purpose": "compare", "request": {"repeats": night}}
        store_run(project.results, when(79.1), cases, **keys)
    assert load(page, written(project)).locator("#findings").count() == 0
    page.get_by_text("1 blind series").click()
    assert has_all(page.inner_text("#blind-series"), "sees a slowdown from", f"same on {date_of(79)}")
    follow(page, "s/a: time")
    assert has_all(page.inner_text("#paired"), f"{date_of(78)} → {date_of(79)}", "within 2% in 12 pairs")


def store_pairs(project, hour, head, ratios, pairs=12, **keys):
    """A comparison of `git:main` with `head`, in which each case takes so many times as long."""
    for side, label in (("base", "git:main"), ("head", head)):
        cases = [
            case(name, 10 * (ratio + pair % 3 / 1000 if side == "head" else 1), pair=pair)
            for name, ratio in ratios.items()
            for pair in range(pairs)
        ]
        about = {"id": f"{side}-{hour}", "group": f"base-{hour}", "variant": side, "purpose": "compare"}
        store_run(project.results, when(79) + hour / 24, cases, **about, request={"label": label}, **keys)


def test_a_finding_leads_until_the_same_sides_have_settled_its_series(page, project):
    def heading():
        return load(page, written(project)).inner_text("h1")

    store_pairs(project, 0, "git:one", {"a": 3})
    store_pairs(project, 1, "git:two", {"a": 1})
    store_pairs(project, 2, "git:one", {"a": 1}, pairs=1, status="interrupted")
    assert heading() == "Slower: s/a, +200.1%"
    store_pairs(project, 3, "git:one", {"a": 1, "b": 1})
    assert heading() == "No change: s/a, s/b"
    store_pairs(project, 4, "git:three", {"a": 0.4}, pairs=3)
    assert heading() == "Undecided, and looks much better: s/a, -59.9%"


def test_what_is_accepted_flagged_filtered_or_on_a_branch_is_said(page, project):
    def night(number, a, b, **keys):
        flags = {"throttled": "it ran at 900 MHz"} if b > 10 else {}
        store_run(project.results, when(number), [case("a", a), case("b", b, flags=flags)], **keys)

    for number in range(60, 79):
        night(number, 13 if number > 70 else 10, 10)
    project.invoke("check", "--accept").expect(0)
    night(79, 13, 20)
    assert load(page, written(project)).inner_text("h1") == "No incident"
    assert has_all(page.inner_text("#suspects"), "s/b", "+100.0%", "flagged (throttled)")
    assert found_by(page, "accepted") == ["s/a"]
    night(79.1, 26, 10, branch="wip")
    assert load(page, written(project, "--where=branch=wip")).inner_text("h1") == "1 incident on wip"
    assert "--where branch=wip" in page.inner_text(".lead") and "judged" not in page.inner_text(".night")


def test_a_tables_versions_are_in_order_and_a_rate_is_named_in_the_heading(page, project):
    rows = "".join(f"tp,1.{minor}.0,{70 if minor == 14 else 100},higher,tok/s\n" for minor in range(15))
    report = written(project, "--csv", project.write("h.csv", f"series,run,value,better,unit\n{rows}"))
    follow(load(page, report), "Slower: tp, value -30.0%")
    follow(page, "tp: value")
    follow_keys(page, "#history", "End", "ArrowLeft")
    assert "run 1.13.0" in page.inner_text("#run")
