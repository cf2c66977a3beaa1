import base64
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from helpers import LLADA
from rainbow_padding.errors import UserError
from rainbow_padding.eval.report import plots
from rainbow_padding.eval.report.page import Section, prepare_folder, without_folders, write_report
from rainbow_padding.eval.report.scores import plot_scores
from rainbow_padding.eval.report.tables import Table

MARKUP = '</td><script>x = "1"</script><img src=x> &amp; {{ 7 * 7 }} $\\frac{$ 日本'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_everywhere_on_the_page(tmp_path):
    table = Table([MARKUP], [[MARKUP], ["half a pair \ud800 and a bell \x07"]])
    folded = [(MARKUP, replace(table, name="folded"))]
    write_report(tmp_path, "Title", [MARKUP], [Section(MARKUP, [MARKUP], None, [table], folded)])
    page = Page(tmp_path / "report.html")
    assert page.text.count(MARKUP) == 8 and "half a pair \\ud800 and a bell \\x07" in page.text
    assert not page.tags & {"script", "img"}


@pytest.mark.parametrize("name", ["report.html", "sweep.json", "sweep.png", "sweep.pdf"])
def test_a_users_file_is_not_replaced_by_a_report(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} is not from this command"):
        prepare_folder(tmp_path, "sweep.json")


def test_a_command_goes_on_in_its_own_folder(tmp_path):
    (tmp_path / "mine.png").touch()
    prepare_folder(tmp_path, "sweep.json")
    (tmp_path / "sweep.json").write_text('{"format_version": 1}')
    (tmp_path / "sweep.png").touch()
    prepare_folder(tmp_path, "sweep.json")  # it was killed before its page
    write_report(tmp_path, "Title", [], [])
    prepare_folder(tmp_path, "sweep.json")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not from this command"):
        prepare_folder(tmp_path, "sweep.json")


def test_a_report_names_no_folder_outside_the_working_one():
    paths = ["/x/R7", "~/x/R7", "~me/R7", "../x/R7", "./../x/R7", "owner/R7"]
    assert without_folders(paths) == "R7 R7 R7 R7 R7 owner/R7"


@pytest.mark.pdf
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sweep_writes_one_self_contained_page(rainbow, tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{MARKUP}\n", encoding="utf-8")
    flags = ("--model_path", LLADA, "--input=prompts.txt", "--output_dir=out", "--gen_lengths", 4, 8)
    (tmp_path / "order.py").write_text("def first(slots):\n    return -slots.place.float()\n")
    runs = "--runs", LLADA, LLADA / "adapter", "--labels", MARKUP, "_b"
    printed = rainbow("sweep", *flags, *runs, f"--algs={tmp_path}/order.py:first")
    assert "Accuracy" not in printed and "Empty %" in printed
    page = Page(tmp_path / "out" / "report.html")
    picture = base64.b64encode((tmp_path / "out" / "sweep.png").read_bytes()).decode()
    assert page.sources == [f"data:image/png;base64,{picture}"]
    assert MARKUP in page.text and "script" not in page.tags
    pdf = (tmp_path / "out" / "sweep.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf
    for suffix in ("csv", "tex"):
        names = {path.stem.removeprefix("report_") for path in (tmp_path / "out").glob(f"*.{suffix}")}
        assert names == {"scores", "runs", "changes", "answers", "models", "sampler"}
    for path in (tmp_path / "out").glob("report*"):
        text = path.read_text(encoding="utf-8").replace("\\", "")
        assert str(LLADA.parent) not in text and str(tmp_path) not in text
    assert "order.py:first" in page.text
    assert "holds sweep.json" in rainbow("diagnose", *flags, status=2)


@pytest.mark.parametrize(
    ("runs", "decodings", "lengths", "lines"),
    [
        ("ab", [""], [8, 16], [["a8", "a16"], ["b8", "b16"]]),
        ("a", "xy", [8, 16], [["ax8", "ax16"], ["ay8", "ay16"]]),
        ("ab", "xy", [8], [["ax8", "ay8"], ["bx8", "by8"]]),
        ("ab", "xy", [8, 16], [["ax8", "ax16"], ["bx8", "bx16"], ["ay8", "ay16"], ["by8", "by16"]]),
    ],
)
def test_every_cell_is_drawn_once_on_the_right_line(tmp_path, monkeypatch, runs, decodings, lengths, lines):
    def estimates(length):
        means = {"accuracy": 0.5, "length": length}
        return {name: {"mean": mean, "low": None, "high": None} for name, mean in means.items()}

    places = [(run, decoding, length) for run in runs for decoding in decodings for length in lengths]
    scores = {"empty_share": 0}
    cells = [
        scores | {"run": run, "decoding": decoding, "gen_length": length, "intervals": estimates(index)}
        for index, (run, decoding, length) in enumerate(places)
    ]
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch()))
    plot_scores(tmp_path / "sweep.png", cells)
    series = [bars for axes in figures[0].axes[1::2] for bars in axes.containers]
    drawn = [bars[0].get_ydata() if len(lengths) > 1 else bars[0].get_xdata() for bars in series]
    assert [["".join(map(str, places[int(index)])) for index in line] for line in drawn] == lines


def test_the_titles_of_four_measures_under_two_decodings_stay_apart(tmp_path, monkeypatch):
    drawn, measures = [], ["overlap", "perplexity", "length", "forward_passes"]
    monkeypatch.setattr(plots, "_save_pdf", lambda canvas, _: drawn.append(canvas))
    scores = {measure: {"mean": 0.5, "low": 0.4, "high": 0.6} for measure in measures}
    places = product(["<eos>", "Rainbow"], ["confidence", "entropy"], [16, 64])
    rows = [{"arm": arm, "decoding": way, "gen_length": length} | scores for arm, way, length in places]
    plots.error_bar_chart(tmp_path / "chart.png", rows, measures)

    (canvas,) = drawn
    canvas.draw_without_rendering()
    titles = [text.get_window_extent() for text in canvas.findobj(Text) if text.get_fontsize() == 11]
    titles = [box for box in titles if box.width > 1]
    assert len(titles) == 8 and all(box.count_overlaps(titles) == 1 for box in titles)
    assert [axes.get_ylabel() for axes in canvas.axes[::4]] == ["confidence", "entropy"]


@pytest.mark.parametrize("measure", ["accuracy", "overlap", "score"])
def test_the_axis_of_a_share_ends_at_100_percent(tmp_path, monkeypatch, measure):
    drawn = []
    monkeypatch.setattr(plots, "_save_pdf", lambda canvas, _: drawn.append(canvas))
    score = {measure: {"mean": 0.5, "low": 0.0, "high": 1.0}}
    rows = [{"arm": "a", "decoding": "", "gen_length": length} | score for length in (8, 16)]
    plots.error_bar_chart(tmp_path / "chart.png", rows, [measure])
    assert drawn[0].axes[0].get_ylim() == pytest.approx((-3, 103))
