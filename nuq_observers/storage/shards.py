"""A sink that writes each block's packed layers to a file, from which a later run can resume."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support import checks, memory, ranks
from nuq_observers._support.devices import host_bytes
from nuq_observers.calibrate.pipeline import Job, Sink
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.model import config, sites
from nuq_observers.model.workspace import blocks
from nuq_observers.nn.history import OUTPUT_AWARE
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.members import tensor_slots
from nuq_observers.nn.names import join
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers.base import settings_of
from nuq_observers.storage import checkpoint, files, loading

JOB = ".nuq-job.safetensors"  # It exists for as long as the folder is unfinished.
TEXT = ".nuq-text.safetensors"  # What the model sampled.
BATCHES, REQUIRED = "calibration batches", "rotate or column_scales"
MODULES, SETTINGS = "modules", "settings"  # Version 1 has neither.
# What a job of version 1 did without, if it read the model block by block.
BARRED_IN_VERSION_1 = {OUTPUT_AWARE: "release 0.2 began this run without it"}
_JOB_VERSION, _TEXT_VERSION = 2, 1
_PART_KEY = checkpoint.MANIFEST_KEY + "_part"
_ADMITTED = "number of batches within memory_budget"


def unfinished_job(folder: Path, streams: bool = True) -> dict[str, Any] | None:
    """What an earlier run recorded in `folder`. None if the folder is new or empty.

    Args:
        streams: whether that run read the model block by block, which version 1 does not tell.
    """
    if (path := folder / JOB).exists():
        with loading.open_shard(path) as file, loading.reading(path):
            job = json.loads(file.metadata()[_PART_KEY])
            checks.version(job["version"], _JOB_VERSION)
            inputs = dict(job["inputs"])
            if job["version"] == 1:
                inputs |= _recorded(_recipe_of_version_1(inputs, streams))
            own = {key: job[key] for key in ("version", "memory_budget")}
            return own | {"inputs": inputs, "run": job.get("run"), "device": job.get("device")}
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot write to {folder}: it is a file")
    if folder.exists() and any(not entry.name.startswith(".nuq-") for entry in folder.iterdir()):
        raise FileExistsError(
            f"cannot write to {folder}: it is not empty, and holds no unfinished run to resume"
        )
    return None


def kept_text(folder: Path, inputs: dict[str, str], sample: Callable[[], Any]) -> Any:
    """The batches that an earlier run with these `inputs` sampled. Otherwise new ones."""
    earlier, batches = unfinished_job(folder), collections.defaultdict[str, Any](dict)
    # All ranks look before the first one writes.
    if all(ranks.gather("the sampled text", (path := folder / TEXT).exists())):
        with loading.open_shard(path) as file, loading.reading(path):
            before = json.loads(file.metadata()[_PART_KEY])
            checks.version(before["version"], _TEXT_VERSION)
            for name in before["tensors"]:
                number, _, key = name.partition(".")
                batches[number][key] = file.get_tensor(name).clone()
        _require_same(folder, [key for key in inputs if inputs[key] != before.get(key)])
        return list(batches.values())
    if earlier and earlier["version"] > 1:  # It had other text, so sampling would be in vain.
        _require_same(folder, [BATCHES])
    sampled = ranks.gather("the sampled text", sample())[0]  # Devices may round differently.
    if ranks.place()[0] == 0 and not earlier:
        folder.mkdir(exist_ok=True)
        tensors = {f"{n}.{key}": t for n, batch in enumerate(sampled) for key, t in batch.items()}
        header = inputs | {"version": _TEXT_VERSION, "tensors": list(tensors)}
        files.write(path, tensors, {_PART_KEY: json.dumps(header)})
    return sampled


def _require_same(folder: Path, changed: list[str], hint: str = "") -> None:
    if changed:
        raise ValueError(
            f"cannot resume in {folder}: the unfinished run there differs in its "
            f"{' and its '.join(changed)}.{hint} Repeat that run, or delete {folder} to start over."
        )


def digest(items: Iterable[Any]) -> str:
    """Of tensors and plain values, in any nesting."""
    total = hashlib.sha256()
    for item in items:
        leaves, structure = pytree.tree_flatten(item)
        total.update(str(structure).encode())
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                total.update(repr((leaf.dtype, leaf.shape)).encode())
                total.update(host_bytes(leaf))
            else:
                total.update(repr(leaf).encode())
    return total.hexdigest()


class ShardSink(Sink):
    """Only the first rank writes. Layers outside the blocks, and tied ones, stay in memory.

    Args:
        inputs: by name, whatever must be the same for a run to resume.
        report: gets the share of the weights that is done.

    Attributes:
        stored: the file and the size of each tensor that has been written.
    """

    def __init__(self, folder: Path, inputs: dict[str, Any], job: Job, report: Any = None) -> None:
        super().__init__()
        self.folder, self.inputs, self.job, self.report = folder, inputs, job, report
        self.stored: dict[str, tuple[str, int]] = {}
        self._members: dict[str, list[str]] = {}
        self._file_of: dict[str, str] = {}
        self._in_memory: list[PackedWeight] = []
        self._last_read: dict[str, dict[str, PackedWeight]] = {}

    def begin(self, prepared: nn.Module, chosen: dict[str, Any], batches: int) -> None:
        self._model = prepared
        self._sizes = {name: weight_count(prepared.get_submodule(name)) for name in chosen}
        recipe, budget = self.job.recipe, self.job.memory_budget
        inputs = self.inputs | _recorded(recipe)
        inputs |= {
            "layers or their qconfig": digest((n, _settings(own)) for n, own in chosen.items()),
            _ADMITTED: ranks.gather("the number of batches", batches),
        }
        if products := self.job.rules.products():
            described = ((str(entry), own and _settings(own)) for entry, own in products.items())
            inputs["layers or their qconfig"] += digest(described)
        self._run = self._job_run = digest([json.dumps(inputs, sort_keys=True)])
        self._assign_files(sites.weights_by_layer(sites.of_layers(prepared, chosen)))
        if (earlier := unfinished_job(self.folder, OUTPUT_AWARE not in recipe.steps)) is not None:
            self._resume(earlier, inputs)
        if len({tuple(done) for done in ranks.gather("finished layers", list(self.layers))}) > 1:
            raise ValueError(f"the ranks see different files in {self.folder}: share one folder")
        if earlier is None and ranks.place()[0] == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            job = {"version": _JOB_VERSION, "inputs": inputs, "memory_budget": budget}
            job |= {"device": self.job.device and str(self.job.device), "run": self._run}
            files.write(self.folder / JOB, {}, {_PART_KEY: json.dumps(job)})

    def put(self, name: str, weights: dict[str, PackedWeight]) -> None:
        while self._in_memory:
            self._in_memory.pop().to("meta")
        self.layers[name] = weights
        members = self._members.get(file := self._file_of.get(name, ""), [])
        if members and all(member in self.layers for member in members):
            own = {member: self.layers[member] for member in members}
            entries = {name: checkpoint.describe_layer(w, False) for name, w in own.items()}
            manifest = {"version": checkpoint.FORMAT_VERSION, "layers": entries}
            manifest |= {"activations": {}, "aliases": {}, "run": self._run}
            self.write(file, _tensors(own), {_PART_KEY: json.dumps(manifest)})
            self._in_memory = [weight for layer in own.values() for weight in layer.values()]
        if self.report is not None:
            self.report(sum(map(self._sizes.__getitem__, self.layers)) / sum(self._sizes.values()))

    def read(self, name: str) -> dict[str, PackedWeight]:
        if not any(weight.codes.is_meta for weight in self.layers[name].values()):
            return self.layers[name]
        if name not in self._last_read:
            self._last_read = self._read(self._file_of[name])
        return self._last_read.pop(name)

    def write(self, file: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        if ranks.place()[0] == 0:
            self._require_own_folder()
            try:
                files.write(self.folder / file, {k: t.cpu() for k, t in tensors.items()}, metadata)
            except OSError as error:
                raise OSError(
                    f"{error}. Finished blocks are kept: mend this, and repeat the run."
                ) from error
        self.stored |= {name: (file, tensor.nbytes) for name, tensor in tensors.items()}

    def verify(self) -> None:
        """Requires that the folder, and every block in it, is still this run's."""
        self._require_own_folder()
        for file in self._members.keys() & {file for file, _ in self.stored.values()}:
            with self._block(file):
                pass

    def _require_own_folder(self) -> None:
        job = unfinished_job(self.folder) if (self.folder / JOB).exists() else None
        if job is None or job["run"] != self._job_run:
            raise ValueError(f"{self.folder} was deleted during the work, or taken by another run")

    def _assign_files(self, paths: Iterable[str]) -> None:
        users = collections.Counter(id(p) for _, _, _, p in tensor_slots(self._model))
        alone = {
            layer
            for layer in map(self._model.get_submodule, paths)
            if all(users[id(getattr(layer, key))] == 1 for key in weight_names(layer))
        }
        for number, (prefix, block) in enumerate(blocks(self._model).items(), 1):
            if names := [name for name, m in block.named_modules(prefix=prefix) if m in alone]:
                self._members[file := f"packed-{number:05}.safetensors"] = names
                self._file_of |= dict.fromkeys(names, file)

    def _resume(self, earlier: dict[str, Any], inputs: dict[str, Any]) -> None:
        before = {key: inputs[key] for key in (MODULES, SETTINGS)} | earlier["inputs"]
        old, new = before[SETTINGS], inputs[SETTINGS]
        changed = [f"setting {key}" for key in old | new if old.get(key) != new.get(key)]
        changed += [key for key in inputs if key != SETTINGS and inputs[key] != before.get(key)]
        budget = changed == [_ADMITTED] and earlier["memory_budget"]
        _require_same(self.folder, changed, f" It had {memory.gib(budget)}." if budget else "")
        self._job_run = earlier["run"]  # None in version 1, whose blocks name no run either.
        for file in self._members:
            if (self.folder / file).exists():
                own = self._read(file)
                self.stored |= {name: (file, t.nbytes) for name, t in _tensors(own).items()}
                for name, weights in own.items():
                    self.layers[name] = {key: w.to("meta") for key, w in weights.items()}
        for weight in (weight for own in self.layers.values() for weight in own.values()):
            if not weight.history.left_out:  # Release 0.2 stored no reasons.
                weight.history = weight.history._replace(left_out=self.job.recipe.left_out)

    def _read(self, file: str) -> dict[str, dict[str, PackedWeight]]:
        with self._block(file) as reader:
            return {name: own.weights for name, own in reader.plan(self._model).layers.items()}

    @contextlib.contextmanager
    def _block(self, file: str) -> Iterator[loading.Reader]:
        try:
            with loading.open_shard(path := self.folder / file) as opened, loading.reading(path):
                reader = loading.Reader([opened], _PART_KEY)
                if reader.manifest.get("run") not in (self._run, self._job_run):
                    raise ValueError("it comes from another run")
                if list(reader.manifest["layers"]) != self._members[file]:
                    raise ValueError("it holds another block")
                yield reader
        except ValueError as error:
            raise ValueError(f"{error}. Delete it, and its block is quantized again.") from error


def weight_count(layer: nn.Module) -> int:
    return sum(getattr(layer, key).numel() for key in weight_names(layer))


def _tensors(layers: dict[str, dict[str, PackedWeight]]) -> dict[str, Tensor]:
    return {
        part: tensor
        for name, weights in layers.items()
        for key, weight in weights.items()
        for part, tensor in weight.named_buffers(join(name, key + PACKED_SUFFIX))
    }


def _settings(qconfig: Any) -> list[str]:
    built = (None if half is None else half() for half in qconfig)
    return [repr(settings_of(o) if (o := config.observer_of(each)) else each) for each in built]


def _recorded(recipe: Recipe) -> dict[str, Any]:
    return {"recipe": recipe.steps, REQUIRED: list(recipe.required)}


def _recipe_of_version_1(inputs: dict[str, Any], streams: bool) -> Recipe:
    """It stored the keywords, and not what came of them."""
    error_feedback, rotate = inputs["error_feedback or rotate"]
    column_scales, name = inputs["column_scales or recipe"]
    steps = {"error_feedback": error_feedback, "rotate": rotate, "column_scales": column_scales}
    has_data = inputs[BATCHES] != digest(())
    barred = BARRED_IN_VERSION_1 if streams else {}
    return Recipe.resolve(name, has_data=has_data, barred=barred, **steps)
