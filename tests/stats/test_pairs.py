"""Seeded simulations of pairs that take turns, and of the rule for a large slowdown."""

import math
import random
import statistics

import pytest

from nightbench.judge.judging import Judge
from nightbench.judge.pairs import Pairs, Process
from nightbench.stats import comparison
from nightbench.stats.comparison import ERROR_RATE
from support.histories import as_case, as_run, case

LUCK = {
    "normal": lambda chance: chance.gauss(0, 0.03),
    "one process in four is slow": lambda chance: chance.choice([0, 0, 0, 0.3]) + chance.gauss(0, 0.002),
}


def pair_of_processes(chance, luck, change, rounds=12):
    """The machine's speed jumps from round to round, and each process keeps its own luck throughout."""
    machine = [chance.choice([0, 0, 0.7]) for _ in range(rounds)]
    levels = luck(chance), luck(chance) + change
    entry = {"pair": 0, "details": {"turns": [1] * rounds}}
    sides = [
        [Process(as_case(**entry), [math.exp(level + now + chance.gauss(0, 0.05)) for now in machine])]
        for level in levels
    ]
    return Pairs.of(sides, "lower", ERROR_RATE, 0.02).differences[0]


def verdict_of(chance, luck, change, most):
    differences = []
    for _ in range(most):
        differences.append(pair_of_processes(chance, luck, change))
        if (verdict := comparison.judge_pairs(differences, ERROR_RATE, 0.02).verdict) != "inconclusive":
            break
    return verdict


@pytest.mark.slow
@pytest.mark.parametrize("luck", LUCK)
def test_the_luck_of_a_process_is_not_taken_for_a_change(luck):
    chance = random.Random(luck)
    verdicts = [verdict_of(chance, LUCK[luck], 0, most=15) for _ in range(100)]
    assert verdicts.count("regressed") + verdicts.count("improved") <= 2


def test_five_percent_is_found_although_the_machine_jumps_by_a_factor_of_two():
    chance = random.Random(0)
    verdicts = [verdict_of(chance, lambda chance: chance.gauss(0, 0.01), math.log(1.05), most=20) for _ in range(20)]
    assert verdicts.count("regressed") >= 19


@pytest.mark.parametrize(
    "luck",
    [*(lambda chance, size=size: chance.gauss(0, size) for size in (0.2, 0.5, 3)), LUCK["one process in four is slow"]],
)
def test_the_rule_for_a_large_slowdown_errs_at_most_once_in_200(luck):
    chance, alarms = random.Random(1), 0
    for _ in range(3000):
        differences = [luck(chance) - luck(chance) for _ in range(12)]
        alarms += any(comparison.large_slowdown(differences[:count], ERROR_RATE) for count in range(1, 13))
    assert alarms <= 15


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([2.2, 2.2], "inconclusive"),
        ([2.2, 2.15, 2.25], "regressed"),
        ([1.9, 2.6, 2.1, 2.5, 2.2, 1.8, 2.3], "regressed"),
        ([1.6, 9, 3], "inconclusive"),
        ([1.3] * 4, "inconclusive"),
        ([1.3] * 5, "regressed"),
        ([2.2] * 6 + [0.9], "inconclusive"),
        ([1.1] * 7, "inconclusive"),
    ],
)
def test_few_pairs_are_enough_only_if_all_show_a_large_slowdown_and_agree(ratios, verdict):
    assert comparison.judge_pairs(list(map(math.log, ratios)), ERROR_RATE / 2, 0.02).verdict == verdict


def test_a_large_slowdown_below_the_smallest_change_that_matters_is_not_called():
    assert comparison.judge_pairs([math.log(1.6)] * 4, ERROR_RATE, min_change=0.9).verdict == "inconclusive"


def test_the_values_beside_a_ratio_count_each_turn_once_as_it_does():
    def side(counts, samples):
        return [Process(as_case(pair=0, details={"turns": counts}), samples)]

    pairs = Pairs.of([side([1, 1, 1], [4, 4, 1]), side([1, 1, 5], [6, 6, *[1.5] * 5])], "lower", ERROR_RATE, 0.02)
    assert (pairs.levels, pairs.differences) == ([4, 6], [pytest.approx(math.log(1.5))])


def test_a_neighbour_that_halves_the_speed_in_bursts_leaves_identical_sides_the_same():
    chance = random.Random(0)

    def difference():
        samples, is_busy = ([], []), False
        for _ in range(35):
            for side in chance.sample(samples, 2):
                for cold in (1.06, 1):
                    is_busy ^= chance.random() < 0.3
                    side.append(cold * (1 + is_busy) * chance.lognormvariate(0, 0.04))
        entry = {"pair": 0, "details": {"turns": [2] * 35}}
        return Pairs.of([[Process(as_case(**entry), side)] for side in samples], "lower", ERROR_RATE, 0.05).differences[
            0
        ]

    verdicts = [comparison.judge_pairs([difference() for _ in range(14)], ERROR_RATE, 0.05).verdict for _ in range(20)]
    assert verdicts == ["same"] * 20


def test_a_turns_cold_first_sample_is_compared_with_the_other_sides_first():
    def side(turn):
        return [Process(as_case(pair=0, details={"turns": [len(turn)] * 9}), turn * 9)]

    pairs = Pairs.of([side([8.4, 7, 7]), side([9.24, 7.7])], "lower", ERROR_RATE, 0.02)
    assert pairs.differences == [pytest.approx(math.log(1.1))]


def pairs_until_settled(chance, differences, change, scatter, most):
    for more in range(1, most + 1):
        differences = [*differences, chance.gauss(change, scatter)]
        if comparison.judge_pairs(differences, 0.01, 0.02).verdict != "inconclusive":
            return more
    return math.inf


@pytest.mark.slow
def test_the_foreseen_pairs_settle_most_cases_and_are_not_far_too_many():
    chance, shares = random.Random(0), []
    while len(shares) < 60:
        change, scatter = chance.uniform(0.02, 0.15), chance.choice([0.005, 0.02, 0.05])
        differences = [chance.gauss(change, scatter) for _ in range(chance.randint(1, 6))]
        if more := comparison.pairs_to_settle(differences, 0.01, 0.02, 0.7 * scatter, confidence=0.85):
            shares.append(pairs_until_settled(chance, differences, change, scatter, more) / more)
    assert sum(share <= 1 for share in shares) >= 48
    assert statistics.median(shares) >= 0.5


def test_same_takes_no_more_pairs_among_many_cases_and_is_rarely_said_of_a_real_change():
    chance = random.Random(0)
    assert comparison.judge_pairs([chance.gauss(0, 0.002) for _ in range(8)], ERROR_RATE / 1000, 0.02).verdict == "same"
    at_the_margin = [[chance.gauss(math.log(1.02), 0.01) for _ in range(20)] for _ in range(200)]
    assert sum(comparison.judge_pairs(each, ERROR_RATE / 1000, 0.02).verdict == "same" for each in at_the_margin) <= 2


def test_brief_pairs_do_not_count_once_a_longer_one_has_found_stalls():
    def side(*pairs):
        return [Process(as_case(pair=n, details=details), [value]) for n, (details, value) in enumerate(pairs)]

    brief, long, stalling = {"brief": True}, {}, {"stalls": {}}
    base, head = [(brief, 1), (brief, 1), (long, 1)], [(brief, 1), (stalling, 2), (stalling, 2)]
    assert Pairs.of([side(*base), side(*head)], "lower", ERROR_RATE, 0.02).differences == [math.log(2)]
    cleared = Pairs.of([side(*base, (long, 1)), side(*head, (long, 1))], "lower", ERROR_RATE, 0.02)
    assert len(cleared.differences) == 4


def verdict_on_servers(chance, luck, change, sweeps):
    """Each start has luck of its own, and the sweeps on it add little noise."""
    sides = [[], []]
    for start in range(0, 12 * sweeps, sweeps):
        for side, level in zip(sides, (luck(chance), luck(chance) + change), strict=True):
            entries = (as_case(pair=start + sweep, server_start=start) for sweep in range(sweeps))
            side += [Process(entry, [math.exp(level + chance.gauss(0, 0.002))]) for entry in entries]
        pairs = Pairs.of(sides, "lower", ERROR_RATE, 0.02)
        if (verdict := pairs.finding().verdict) != "inconclusive":
            break
    return verdict, len(pairs.differences)


@pytest.mark.slow
@pytest.mark.parametrize("luck", [LUCK["normal"], lambda chance: chance.choice([0, 0.1])], ids=["normal", "either-or"])
def test_the_luck_of_a_server_is_not_taken_for_a_change(luck):
    chance = random.Random(29)
    verdicts = [verdict_on_servers(chance, luck, 0, sweeps=3)[0] for _ in range(100)]
    assert sum(verdict.is_news for verdict in verdicts) <= 3


def test_a_slower_server_is_found_in_few_starts():
    chance = random.Random(29)
    found = [verdict_on_servers(chance, LUCK["normal"], math.log(1.2), sweeps=1) for _ in range(20)]
    assert {verdict for verdict, _ in found} == {"regressed"}
    assert 4 == min(starts for _, starts in found) <= statistics.median(starts for _, starts in found) <= 6


@pytest.mark.parametrize(("main", "expected"), [(1.2, ["regressed"] * 2), (1.0, ["same", "inconclusive"])])
def test_a_server_s_other_metrics_are_judged_less_strictly_once_one_has_regressed(main, expected):
    def run(ratios):
        def metrics(values):
            return {
                name: {"unit": "ms", "better": "lower", "samples": [x]} for name, x in zip("ab", values, strict=True)
            }

        return as_run(cases=[case("x", 0, metrics=metrics(x), pair=n, server_start=n) for n, x in enumerate(ratios)])

    base, head = run([(1, 1)] * 6), run([(main, other) for other in (1.12, 1.15, 1.19, 1.19, 1.25, 1.28)])
    assert [verdict.verdict for verdict in Judge(base, head, 0.02).verdicts()] == expected
