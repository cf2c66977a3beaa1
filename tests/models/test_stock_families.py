"""The Llama- and Qwen-style families, against transformers' own classes with `is_causal=False`."""

import json
import shutil

import pytest
import torch
from adapter_tools import KINDS, TOKENS, all_logits
from peft import PeftModel
from safetensors.torch import load_file, save_file
from stock_models import (
    END_OF_TURN,
    EOS,
    LLAMA_3_ROPE,
    MASK,
    STOCK,
    bidirectional_logits,
    stock_model,
    write_family,
)
from trials import small_runs
from trials.forks import two_ranks

from helpers import LLADA, edit_json, load, read_jsonl
from rainbow_padding import UserError, generate
from rainbow_padding.cli import main
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.eval.harness.run import is_chat_tuned
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.PeftWarning")
ADAPTERS = KINDS | {"head": {"lora_rank": 2, "lora_targets": ("lm_head", "o_proj"), "train_pad_rows": "off"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp(family), family) for family in STOCK}


@pytest.fixture(params=STOCK)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def qwen3(folders, tmp_path):
    """It has all three options."""
    return shutil.copytree(folders["a2d-qwen3"], tmp_path / "qwen3")


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def spec_of(folder, **flags):
    return read_spec(ModelSettings(model_path=str(folder), **flags))


def moved(folder, target, parent=None, **flags):
    model = load(folder)
    tuning = tune(model, AdapterSettings(**flags), seed=0, pad_ids=model.spec.tokens.free[:2], parent=parent)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    target.mkdir()
    tuning.save(target)
    return all_logits(model)


def test_a_ragged_batch_has_the_logits_of_each_row_alone(folder, capsys):
    visible = torch.arange(10) < torch.tensor([[10], [4], [7]])
    actual = load(folder)(TOKENS.expand(3, -1), visible, visible=visible)
    assert "Warning" not in capsys.readouterr().err
    network = stock_model(folder)
    close(actual, torch.cat([bidirectional_logits(network, TOKENS[:, :n]) for n in (10, 4, 7)]))


@pytest.mark.parametrize(
    "options", [{"tie_word_embeddings": False}, {"rope_parameters": LLAMA_3_ROPE}], ids=str
)
def test_an_untied_head_and_llama_3s_rotary_scaling(options, tmp_path):
    folder = write_family(tmp_path, "illada", **json.loads(json.dumps(options)))
    close(all_logits(load(folder)), bidirectional_logits(stock_model(folder), TOKENS))


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("a2d-qwen3", kind) for kind in ADAPTERS), ("a2d-qwen2", "rows"), ("illada", "rows")],
)
def test_an_adapter_and_its_export_load_in_the_stock_class(folders, family, kind, tmp_path, rainbow):
    folder = folders[family]
    adapter = tmp_path / "adapter"
    trained = moved(folder, adapter, **ADAPTERS[kind])
    assert not torch.allclose(trained, all_logits(load(folder)), atol=1e-2)
    close(trained, bidirectional_logits(PeftModel.from_pretrained(stock_model(folder), adapter), TOKENS))
    rainbow("export", "--model_path", folder, "--lora_path", adapter, "--output_dir=out")
    close(bidirectional_logits(stock_model(tmp_path / "out"), TOKENS), trained)
    close(all_logits(load(folder, adapter, merge=True)), trained)
    exported = load(tmp_path / "out")
    close(all_logits(exported), trained)
    assert exported.is_tied == (kind not in ("full", "head"))


@pytest.mark.parametrize("kind", ["rows", "full"])
def test_a_run_on_top_of_a_run_stands_alone_under_a_tied_head(qwen3, kind, tmp_path):
    moved(qwen3, tmp_path / "parent", **ADAPTERS[kind])
    trained = moved(qwen3, tmp_path / "child", parent=tmp_path / "parent", **ADAPTERS["rows"])
    close(
        bidirectional_logits(PeftModel.from_pretrained(stock_model(qwen3), tmp_path / "child"), TOKENS),
        trained,
    )


@pytest.mark.parametrize(("parent", "child"), [("rows", "head"), ("head", "rows"), (None, "both")])
def test_a_tied_head_is_refused_lora_together_with_trained_rows(qwen3, parent, child, tmp_path):
    kinds = ADAPTERS | {"both": ADAPTERS["head"] | {"train_pad_rows": "on"}}
    if parent:
        moved(qwen3, tmp_path / "parent", **kinds[parent])
    with pytest.raises(UserError, match="lm_head is tied to the embedding"):
        moved(qwen3, tmp_path / "child", parent=parent and tmp_path / "parent", **kinds[child])


def test_a_tied_weight_may_be_stored_under_either_name_or_both_if_they_agree(tmp_path):
    folder = write_family(tmp_path, "a2d-qwen2", shard_size="1GB")
    path = folder / "model.safetensors"
    expected = all_logits(load(folder))
    rest = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weight = rest.pop("model.embed_tokens.weight")
    for names in (["lm_head"], ["lm_head", "model.embed_tokens"]):
        save_file(rest | {f"{name}.weight": weight.clone() for name in names}, path)
        assert torch.equal(all_logits(load(folder)), expected)
    save_file(rest | {"lm_head.weight": weight + 1, "model.embed_tokens.weight": weight}, path)
    with pytest.raises(UserError, match="Set tie_word_embeddings to false"):
        load(folder)
    save_file(rest | {"lm_head.weight": weight, "model.norm.bias": weight[0].clone()}, path)
    with pytest.raises(UserError, match=r"holds model\.norm\.bias"):
        load(folder)


def test_the_mask_is_the_configs_or_else_the_tokenizers_and_answers_stop_at_the_pad(folder, tmp_path):
    tokens = spec_of(folder).tokens
    assert (tokens.mask, {*tokens.stops}, tokens.free[0]) == (MASK, {EOS, END_OF_TURN}, 480)
    edit_json(shutil.copytree(folder, tmp_path / "own") / "config.json", mask_token_id=480)
    tokens = spec_of(tmp_path / "own").tokens
    assert (tokens.mask, tokens.free[0]) == (480, 481)


def test_qwen3_is_prompted_not_to_think(qwen3):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} at once{% endif %}"
    assert (
        ChatEncoder(spec_of(qwen3, chat_template=template)).render([{"role": "user", "content": "Go"}])
        == "Go at once"
    )


def test_a_system_turn_that_illada_refuses_opens_the_users(folders, capsys):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    plain = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + plain
    assert ChatEncoder(spec_of(folders["illada"], chat_template=plain)).render(chat) == "[Be brief.][Hi]"
    assert "Warning" not in capsys.readouterr().err
    assert ChatEncoder(spec_of(folders["illada"], chat_template=strict)).render(chat) == "[Be brief.\n\nHi]"
    assert "has no system turn" in capsys.readouterr().err


def test_a_cache_that_is_exact_keeps_the_text(folder):
    model = load(folder)
    prompts = [[5, 6, 7, 8, 9], [10, 11]]
    plain, live = (generate(model, prompts, gen_length=8, cache=cache) for cache in ("none", "live"))
    assert [answer.canvas for answer in live] == [answer.canvas for answer in plain]
    together = generate(model, prompts, gen_length=8, block_length=4, any_order=True)
    assert (
        together[1].canvas
        == generate(model, prompts[1:], gen_length=8, block_length=4, any_order=True)[0].canvas
    )


def run_all(lines):
    for line in lines:
        main(line)


@pytest.mark.slow
def test_every_kind_of_training_runs_and_fsdp_changes_nothing(qwen3, rainbow, tmp_path):
    def lines(output):
        flags = {"model_path": qwen3, "max_steps": 2, "train_pad_rows": "on"}
        return [small_runs.arguments(name, tmp_path, f"{output}/{name}", **flags) for name in ("sft", "rl")]

    ranks = two_ranks(tmp_path, run_all, lines("two"), ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    for line in [
        *lines("one"),
        small_runs.arguments("any-order-sft", tmp_path, "any", model_path=qwen3, max_steps=1),
    ]:
        rainbow(*line)
    for rank in ranks:
        rank.finish()
    assert json.loads((tmp_path / "two/sft/run.json").read_text())["hardware"]["shards"] == 2
    for name in ("sft", "rl"):
        small_runs.assert_same_run(tmp_path / "one" / name, tmp_path / "two" / name, 1e-4)
    assert read_jsonl(tmp_path / "any/metrics.jsonl")[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llada", "num_experts": 64, "hidden_size": 2048}, "LLaDA-MoE"),
        ({"model_type": "sdar"}, "SDAR or TraDo: a block-diffusion model"),
        ({"model_type": "llada2_moe", "num_experts": 256}, "LLaDA2: a block-diffusion model"),
        ({"model_type": "Fast_dLLM_Qwen"}, "Fast-dLLM v2: a block-diffusion model"),
        ({"model_type": "a2d-qwen3", "_name_or_path": "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"}, "bd3lm"),
        ({"model_type": "qwen3"}, "rainbow convert --model_path"),
        ({"model_type": "llama", "is_causal": False}, "shifted_logits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_run_here_is_told_what_it_is(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        spec_of(tmp_path)


def test_a_bd3lm_model_is_known_in_the_hubs_cache_and_as_a_checkpoint(qwen3, tmp_path):
    for path in ("models--dllm-hub--Qwen3-bd3lm/snapshots/1f2e", "Qwen3-bd3lm/checkpoint-final"):
        with pytest.raises(UserError, match="block-diffusion"):
            spec_of(shutil.copytree(qwen3, tmp_path / path))
    assert is_chat_tuned(spec_of(shutil.copytree(qwen3, tmp_path / "against-bd3lm/mdlm")))


def test_a_tuned_relative_takes_the_defaults_of_the_instruct_model(tmp_path):
    for path in ("GSAI-ML/LLaDA-1.5", "downloads/DiffuCoder-7B-cpGRPO"):
        assert SFTSettings.defaults({"model_path": path}).training.epochs == 1
    assert SFTSettings.defaults({"model_path": "apple/DiffuCoder-7B-Base"}).training.epochs == 3
    for name, is_tuned in {"LLaDA-1.5": True, "other": False}.items():
        folder = shutil.copytree(LLADA, tmp_path / name)
        shutil.copytree(LLADA / "base-tokenizer", folder, dirs_exist_ok=True)
        assert is_chat_tuned(spec_of(folder)) == is_tuned
