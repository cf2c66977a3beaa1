import pytest
from scipy import stats

from rainbow_padding.eval.core.intervals import paired_means, paired_scores, standard_error
from rainbow_padding.eval.core.questions import Question, Questions
from rainbow_padding.eval.core.results import Cell, Results, compare, measure
from rainbow_padding.method.sampler.loop import Generation


def answer(text, length, *, ended=True, pads=0, passes=1, tokens=1, canvas=64):
    return Generation(text, [5] * length, ended, pads, passes, tokens, [5] * canvas, [], [])


def cell(answers, grades=None, run="a"):
    questions = Questions("q", [Question(place, f"q{place}", "", [1]) for place in range(len(answers))])
    grades = [
        grade if isinstance(grade, dict) else {"correct": grade} for grade in grades or [None] * len(answers)
    ]
    description = {"run": run, "decoding": "", "gen_length": 64, "settings": {"gen_length": 64}}
    return Cell(description, questions, answers, grades)


def test_a_summary_counts_what_it_names():
    answers = [
        answer("", 0, passes=2, tokens=10, canvas=8),
        answer(" \n", 1, passes=4, tokens=20, canvas=8),
        answer("x", 14, ended=False, passes=9, tokens=60, canvas=14),
    ]
    summary = cell(answers, [False, False, True]).summary()
    expected = {"accuracy": 1 / 3, "mean_length": 5, "empty_share": 2 / 3, "out_of_canvas_share": 1 / 3}
    expected |= {"forward_passes": 5, "tokens_processed": 30, "canvas_used": 10}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_pads_with_no_eos_before_them_add_no_length():
    whole = cell([answer("x", 20)] * 3)
    padded = cell([answer("x", 64, pads=58)] * 3)
    assert padded.summary()["mean_length"] == 6
    assert compare(whole, padded)["length"]["mean"] == -14


def test_partial_credit_is_compared_by_its_size():
    answers = [answer("x", 1)] * 4
    change = compare(cell(answers, [0.5, 0.5, 1, 0]), cell(answers, [0.75, 1, 0.75, 0]))
    assert (change["accuracy"]["mean"], change["gained"], change["lost"]) == (0.125, 2, 1)


def test_two_seeds_that_differ_give_an_overlap_from_0_to_100_percent():
    def seeds(*overlaps):
        return [cell([answer("x", 1)] * 2, [{"overlap": overlap}] * 2) for overlap in overlaps]

    measured = measure(seeds(0.2, 0.74), seeds(0.7, 0.1))["overlap"]
    assert (measured["mean"], measured["low"], measured["high"]) == (pytest.approx(0.47), 0, 1)
    assert (measured["change"]["low"], measured["change"]["high"]) == (-1, 1)


def test_every_number_of_a_grader_has_an_interval_and_a_paired_change(capsys):
    def graded(margins):
        grades = [
            {"correct": 1, "extracted": 3, "note": "a", "margin": margin, "length": margin + 50, "neat": True}
            | {"partly": margin if margin > 0 else None}
            for margin in margins
        ]
        return cell([answer("x", 1)] * len(margins), grades)

    before, after = [-3, 4, 1, 9], [-8, 5, 0, 2]
    measured = measure([graded(after)], [graded(before)])
    assert not measured.keys() & {"extracted", "note", "partly"} and "partly" in capsys.readouterr().err
    level, change = measured["margin"], measured["margin"]["change"]
    assert (level["low"], level["high"]) == pytest.approx(stats.ttest_1samp(after, 0).confidence_interval())
    assert (change["low"], change["high"]) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert measured["neat"]["low"] == pytest.approx(stats.binomtest(4, 4).proportion_ci(method="wilson").low)
    assert (measured["length"]["mean"], measured["grade_length"]["mean"]) == (1, 49.75)


def test_a_lone_cell_is_paired_with_every_seed():
    untrained = [cell([answer("x", 10)] * 5)]
    seeds = [cell([answer("x", length)] * 5) for length in (20, 22, 27)]
    change = measure(seeds, untrained)["length"]["change"]
    expected = stats.ttest_1samp([10, 12, 17], 0).confidence_interval()
    assert (change["low"], change["high"]) == pytest.approx(expected)
    assert measure(untrained, seeds)["length"]["change"]["low"] == pytest.approx(-expected.high)


def test_the_table_has_a_row_for_each_answer():
    answers = [answer("x", 1), answer("y z", 2)]
    results = Results([cell(answers, [True, False]), cell(answers, [True, True], run="b")])
    table = results.to_pandas()
    assert table[["run", "gen_length", "prompt", "text", "length"]].iloc[3].tolist() == [
        "b",
        64,
        "q1",
        "y z",
        2,
    ]
    assert (
        table.groupby("run")["correct"].mean().tolist() == results.summary()["accuracy"].tolist() == [0.5, 1]
    )


def test_the_interval_of_lengths_is_students():
    before, after = [12, 15, 9, 20, 17], [3, 15, 1, 8, 18]
    estimate = paired_means(before, after)
    assert (estimate["low"], estimate["high"]) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert standard_error(before) == pytest.approx(stats.sem(before))
    assert paired_means([3], [5]) == {"mean": 2, "low": None, "high": None}


@pytest.mark.parametrize(("gain", "loss"), [(0.3, 0.05), (0.1, 0.1), (0.04, 0.01)])
def test_the_interval_of_accuracies_covers_the_truth(gain, loss):
    n, covered = 50, []
    for gained in range(n + 1):
        for lost in range(n + 1 - gained):
            estimate = paired_scores([1] * gained + [-1] * lost + [0] * (n - gained - lost))
            if estimate["low"] <= gain - loss <= estimate["high"]:
                covered.append([gained, lost, n - gained - lost])
    assert 0.93 < stats.multinomial.pmf(covered, n, [gain, loss, 1 - gain - loss]).sum() < 0.995
