import pytest
from scipy import stats

from rainbow_padding.eval.core.intervals import paired_means, paired_scores, standard_error
from rainbow_padding.eval.core.questions import Question, Questions
from rainbow_padding.eval.core.results import Cell, Results, compare
from rainbow_padding.method.sampler.loop import Generation


def answer(text, length, *, ended=True, pads=0, passes=1, tokens=1, canvas=64):
    return Generation(text, [5] * length, ended, pads, passes, tokens, [5] * canvas, [], [])


def cell(answers, grades=None, run="a"):
    questions = Questions("q", [Question(place, f"q{place}", "", [1]) for place in range(len(answers))])
    grades = [{"correct": grade} for grade in grades or [None] * len(answers)]
    return Cell({"run": run, "decoding": "", "gen_length": 64}, questions, answers, grades)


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
