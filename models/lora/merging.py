"""Fold an adapter into its base's weights, in the base's published layout or in that of transformers."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.errors import require
from rainbow_padding.files import read_json, write_json
from rainbow_padding.models import four_bit
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import Weights, check_loadable, load_base, skeleton, write_shards
from rainbow_padding.models.lora.adapters import Drift, load_adapter
from rainbow_padding.models.lora.files import KEY_PREFIX, base_tensors, read_adapter, require_plain
from rainbow_padding.models.lora.parent import Parent
from rainbow_padding.models.record import STARTING_ADAPTER, run_folder
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec


class Merger:
    """Merge in float32 and round to `dtype`, or to that of the base's files. `drift` counts what that costs."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype | None) -> None:
        """Read the adapter on its own, so that a misfit shows before gigabytes are fetched."""
        assert spec.adapter
        require_plain(spec.adapter, "exported")
        check_loadable(spec, ModelSettings(device="cpu"))
        self.spec = spec
        self.dtype = dtype
        self.drift = Drift()
        # The drift is that of the run's own update, which a large parent would hide.
        start = run_folder(spec.adapter) / STARTING_ADAPTER
        has_parent = spec.run.get("start") == "parent" and start.is_dir()
        self._parent = Merger(replace(spec, adapter=start, run={}), None) if has_parent else None
        model = skeleton(spec)
        self._packed = four_bit.packable(model) if spec.is_4bit else {}
        weights = read_adapter(model, spec.adapter)[1]
        load_adapter(model, spec.adapter)
        changes = Parent.read(model)
        layers: dict[str, Any] = dict(model.network.named_modules())
        self._scale = {path: layers[path].scaling["default"] for path in changes.low_rank}
        self._row_ids = {path: torch.tensor([*rows]) for path, rows in changes.rows.items()}
        self._full_rank = {*changes.full_rank}
        stored = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in weights.items()}
        self._saved = stored | base_tensors(weights)

    def merge(self, name: str, base: Tensor) -> Tensor:
        self.dtype = self.dtype or base.dtype
        if name in self._packed:
            base = four_bit.rounded(base)
        exact = self._exact(name, base)
        stored = exact.to(self.dtype)
        if exact is not base:
            self.drift.add(self._parent._exact(name, base) if self._parent else base, exact, stored)
        require(stored.isfinite().all(), f"{name} is not finite once merged. The weights may be damaged.")
        return stored

    def _exact(self, name: str, base: Tensor) -> Tensor:
        path, _, kind = name.rpartition(".")
        # Tuned at full rank, or a copy that the adapter carries.
        weight = self._saved[name].float() if name in self._saved else base
        if f"{path}.lora_embedding_A" in self._saved:
            A, B = (self._saved[f"{path}.lora_embedding_{side}"].float() for side in "AB")
            weight = torch.addmm(weight.float(), A.T, B.T, alpha=self._scale[path])
        elif kind == "weight" and path in self._scale:
            A, B = (self._saved[f"{path}.lora_{side}.weight"].float() for side in "AB")
            weight = torch.addmm(weight.float(), B, A, alpha=self._scale[path])
        if kind == "weight" and path in self._row_ids:
            rows = self._saved[f"{path}.token_adapter.trainable_tokens_delta"].float()
            weight = weight.float().index_copy(0, self._row_ids[path], rows)
        return weight

    def write(self, folder: Path, *, as_stock: bool) -> None:
        """Write the weights, and adapt the config.json in `folder`. `as_stock` asks for transformers' own layout."""
        sizes = self.spec.architecture
        if sizes is None:
            self._write_masked_lm(folder)
            return
        model = skeleton(self.spec)
        target = replace(sizes, family=sizes.family.in_stock_layout()) if as_stock else sizes
        # The backbone builds its parts in one order, whatever their names are.
        renamed = skeleton(replace(self.spec, architecture=target)).network.state_dict()
        names = dict(zip(model.network.state_dict(), renamed, strict=True))
        embedding = f"{model.embedding_path}.weight"
        head = f"{model.head_path}.weight"
        unties = self._unties(model)

        def merged(name: str, base: Tensor) -> Weights:
            weights = {names[name]: self.merge(name, base)}
            if unties and name == embedding:
                weights[names[head]] = self.merge(head, base).clone()
            return weights

        self.spec.check_base()
        self._share_copies(model)
        write_shards(model, folder, "Merging", merged)
        config = read_json(folder / "config.json")
        config = sizes.stock_config(config) if as_stock else config
        write_json(folder / "config.json", config | ({"tie_word_embeddings": False} if unties else {}))

    def _unties(self, model: Denoiser) -> bool:
        """Say whether the adapter changes just one of a tied embedding and head."""
        apart = {*self._scale, *self._full_rank} & {model.head_path, model.embedding_path}
        return model.is_tied and bool(apart)

    def _share_copies(self, model: Denoiser) -> None:
        """An adapter's copy of one of several tied weights replaces them all."""
        names = defaultdict(list)
        for name, weight in model.network.named_parameters(remove_duplicate=False):
            if name.rpartition(".")[0] not in self._full_rank:
                names[weight].append(name)
        for tied in names.values():
            for name in self._saved.keys() & tied:
                self._saved |= dict.fromkeys(tied, self._saved[name])

    def _write_masked_lm(self, folder: Path) -> None:
        """A masked LM is small, and transformers knows its layout."""
        model = load_base(self.spec, ModelSettings(dtype="float32", device="cpu"))
        network = model.network
        self._share_copies(model)
        merged = {name: self.merge(name, base) for name, base in network.state_dict().items()}
        if self._unties(model):
            network.config.tie_word_embeddings = False  # type: ignore[union-attr]
            merged = {name: tensor.clone() for name, tensor in merged.items()}
        elif model.is_tied:
            merged[f"{model.head_path}.weight"] = merged[f"{model.embedding_path}.weight"]
        network.save_pretrained(folder, state_dict=merged)  # type: ignore[operator]
