import shlex
import shutil
from pathlib import Path

from markdown_it import MarkdownIt
from trials import small_runs
from trials.small_runs import arguments, assert_same_run

from helpers import LLADA, ROOT
from rainbow_padding.files import read_json, write_jsonl
from rainbow_padding.models.card import write_unless_edited

NAME = "it's ``` <b>$(x) *a*\n# b.jsonl"


def parsed(run):
    return MarkdownIt().parse(Path(run, "README.md").read_text(encoding="utf-8"))


def assert_the_command_trains_it_again(rainbow, run):
    command = next(token.content for token in parsed(run) if token.type == "fence")
    rainbow(*shlex.split(command)[1:])
    assert_same_run(Path(run), Path("NEW_RUN"))
    first, again = (read_json(Path(folder, "run.json"))["settings"] for folder in (run, "NEW_RUN"))
    assert {name for name in first if first[name] != again[name]} <= {"output_dir", "device", "lora_path"}
    shutil.rmtree("NEW_RUN")


def test_a_card_trains_its_run_again_and_keeps_text_as_text(rainbow):
    write_jsonl(Path(NAME), [{"prompt": "1 + 2", "response": "3"}] * 4)
    # The miniature's recipe has no dropout, so this one has to be given although it is the usual default.
    flags = "--data", NAME, "--max_steps=1", "--eval_steps=0", "--lora_dropout=0.05", "--lora_rank=2"
    rainbow("sft", *flags, "--pad_num=3", "--output_dir=first")
    assert_the_command_trains_it_again(rainbow, "first")
    inline = [child for token in parsed("first") for child in token.children or ()]
    assert not {"html_inline", "em_open"} & {token.type for token in inline}
    spans = [token.content for token in inline if token.type == "code_inline"]
    assert {"tiny_base", NAME.replace("\n", " ")} <= {*spans}
    assert any("[344, 345, 346]" in span for span in spans)

    rainbow("sft", *flags, "--lora_path=first", "--output_dir=second")
    shutil.rmtree("first")
    assert_the_command_trains_it_again(rainbow, "second")


def test_a_card_of_rl_trains_its_run_again(rainbow, tmp_path):
    shutil.copytree(LLADA, "models/base")
    shutil.copy(small_runs.__file__, "task.py")
    rainbow(*arguments("rl", tmp_path, "run", max_steps=3, model_path="models/base", task="task.py:Vowels"))
    assert_the_command_trains_it_again(rainbow, "run")


def test_resuming_writes_a_card_but_spares_an_edited_one(rainbow, tmp_path):
    rainbow(*arguments("sft", tmp_path, "run", max_steps=1))
    card = Path("run/README.md")
    text = card.read_text()
    card.unlink()
    rainbow("sft", "--resume_dir=run")
    assert card.read_text() == text and "changed on resuming" not in text
    rainbow("sft", "--resume_dir=run", "--max_steps=2")
    assert "--max_steps=2" in card.read_text() and "changed on resuming, at step 1" in card.read_text()
    for edited in (f"Mine. {text}", f"{text} Mine.", "Mine."):
        card.write_text(edited)
        write_unless_edited(card.parent, "A new card.")
        assert card.read_text() == edited


def test_a_card_names_no_local_folder(rainbow, tmp_path):
    rainbow(*arguments("rl", tmp_path, "run", max_steps=1, lora_path=LLADA / "adapter"))
    card = Path("run/README.md").read_text()
    assert str(tmp_path) not in card and str(ROOT) not in card
    assert all(
        word in card for word in ("--model_path=llada-tiny", "--task=small_runs.py:Vowels", "=run/start")
    )


def test_a_card_hides_the_folders_of_a_scheme_and_a_template(rainbow, tmp_path, monkeypatch):
    Path("own.py").write_text(
        "import rainbow_padding as rp\npairs = rp.SchemeRule('pairs', lambda ids: ids * 2)\n"
    )
    Path("own.jinja").write_text("{% for m in messages %}{{ m.content }}:{% endfor %}")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    files = {"scheme": f"{tmp_path}/own.py:pairs", "chat_template": tmp_path / "own.jinja"}
    rainbow(*arguments("sft", tmp_path, "run", max_steps=1, **files))
    card = (tmp_path / "run/README.md").read_text()
    assert str(tmp_path) not in card and "--scheme=own.py:pairs" in card


def test_a_card_takes_no_instruction_for_a_path(rainbow, tmp_path):
    rainbow(*arguments("rl", tmp_path, "run", max_steps=1, instruction="/no_think {question}"))
    assert "--instruction=/no_think {question}" in Path("run/README.md").read_text()
