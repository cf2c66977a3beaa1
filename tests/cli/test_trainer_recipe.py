"""The recipe of docs/python.md, run as it is printed, under the transformers Trainer."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForMaskedLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import rainbow_padding as rp
from helpers import ROOT, families, load, write_jsonl
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings

(RECIPE,) = re.findall(
    r"```python\n([^`]*DiffusionTrainer[^`]*)```", (ROOT / "docs/python.md").read_text("utf-8")
)


def test_the_recipe_trains_an_adapter_that_the_commands_load(rainbow, tmp_path):
    exec(RECIPE, {})
    assert all(weight.any() for weight in load_file(tmp_path / "out/adapter_model.safetensors").values())
    rainbow(
        "generate",
        "--model_type=tiny_base",
        "--lora_path=out",
        "--pad_num=7",
        "--prompt=Hi",
        "--gen_length=2",
    )


@families
def test_its_gradient_is_that_of_sft(rainbow, tmp_path, folder, request):
    model = load(folder)
    names = {}
    gradients = []
    size = model.spec.family.group_size
    rows = [{"input_ids": [*range(20, 25 + n)], "prompt_length": 2, "index": n} for n in range(size)]

    def note(optimizer, *_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        gradients.append(sorted(float(weight.grad.norm()) for weight in weights))

    request.addfinalizer(register_optimizer_step_pre_hook(note).remove)
    flags = "--max_steps=1 --eval_steps=0 --lora_dropout=0 --train_pad_rows=off --max_grad_norm=0 --seed=3"
    rainbow(f"--model_path={folder}", f"--data={write_jsonl(tmp_path / 'rows.jsonl', rows)}", *flags.split())

    exec(RECIPE.partition("model = rp.load()")[0], names)
    tune(model, AdapterSettings(lora_dropout=0, train_pad_rows="off"), seed=3)
    collate = rp.PaddingCollator(rp.padding_for(model), group_size=size)
    options = {"max_steps": 1, "max_grad_norm": 0, "seed": 3, "save_strategy": "no", "use_cpu": True}
    names["DiffusionTrainer"](
        model,
        TrainingArguments("out", per_device_train_batch_size=size, remove_unused_columns=False, **options),
        train_dataset=rows,
        data_collator=lambda batch: collate(batch) | {"index": torch.tensor([row["index"] for row in batch])},
    ).train()
    assert gradients[1] == pytest.approx(gradients[0], rel=1e-3) and max(gradients[0]) > 0


def test_rows_of_one_step_draw_their_own_masks_in_any_batch():
    model = rp.load()
    collate = rp.PaddingCollator(rp.padding_for(model), max_length=60, canvas="fixed")
    rows = [rp.encode(model, f"Q{n}", "So so so") for n in range(3)]
    together = rp.noise(model, collate(rows), 0, 0)[1]
    assert torch.equal(together, torch.cat([rp.noise(model, collate([row]), 0, 0)[1] for row in rows]))
    assert len({int(row.sum()) for row in together}) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_trainer_is_stopped_before_it_teaches_a_masked_lm_to_copy(masked_lm, tmp_path, workers):
    options = {"remove_unused_columns": False, "save_strategy": "no", "use_cpu": True}
    trainer = Trainer(
        AutoModelForMaskedLM.from_pretrained(masked_lm),
        TrainingArguments(tmp_path, max_steps=1, dataloader_num_workers=workers, **options),
        train_dataset=[{"input_ids": [20, 21, 22], "prompt_length": 1}],
        data_collator=rp.PaddingCollator(rp.Padding(2, (5, 6))),
    )
    with pytest.raises(rp.UserError, match="masks nothing"):
        trainer.train()

    collate = trainer.data_collator  # a collator that goes on to mask is left alone
    trainer.data_collator = lambda rows: collate(rows) | {"input_ids": torch.full((1, 6), 4)}
    assert trainer.train().global_step == 1


def test_a_stock_trainer_is_stopped_on_a_causal_model_whose_attention_is_open(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    trainer = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=32, is_causal=False, **sizes)),
        TrainingArguments(tmp_path, max_steps=1, remove_unused_columns=False, use_cpu=True),
        train_dataset=[{"input_ids": [20, 21, 22], "prompt_length": 1}],
        data_collator=rp.PaddingCollator(rp.Padding(2, (5, 6))),
    )
    with pytest.raises(rp.UserError, match="masks nothing"):
        trainer.train()
