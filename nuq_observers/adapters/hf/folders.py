"""Quantizes from one transformers folder into another, one block at a time."""

import contextlib
import dataclasses
import datetime
import functools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from nuq_observers._support import memory, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.adapters.hf import options as configs
from nuq_observers.adapters.hf import sources
from nuq_observers.adapters.hf.quantizer import contents
from nuq_observers.adapters.hf.sampling import Request, sample_batches
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.model.batches import each_batch
from nuq_observers.model.plan import Plan
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import streams
from nuq_observers.nn import offload
from nuq_observers.nn.replicas import copy_sharing
from nuq_observers.storage import files, loading, shards

_SHARD_BYTES = 2**28
_OFFLOAD = ".nuq-offload-"
_REQUEST_OF_0_2 = Request(8192, 256, repeats_0_2=True)
_PATIENCE = datetime.timedelta(minutes=5)
_ORIGINS = "_name_or_path", "transformers_version"


def quantize_to_folder(
    model: Any,
    folder: files.AnyPath,
    config: Any = None,
    calibration: Iterable[Any] | None = None,
    *,
    skip: Iterable[str] = (),
    error_feedback: bool = True,
    rotate: bool = False,
    memory_budget: int | None = None,
    progress: bool = True,
    device: torch.device | str | None = None,
    column_scales: bool = False,
    output_aware: bool = False,
    recipe: str | None = None,
) -> None:
    """Writes a quantized folder for `from_pretrained`, holding one block in memory at a time.

    After an interruption, the same call resumes with the text that it sampled, and gives the same
    files. The batches are divided among the ranks inside `nuq.merge_across`, or under torchrun if
    there is no process group yet. Every rank then makes the same call. Arguments that are not
    listed here are those of `nuq.quantize_model`.

    Args:
        model: a name on the hub, a folder of safetensors files, or a model, which may be offloaded.
        folder: a new or empty folder.
        config: a `NuqConfig`, a QConfig or a QConfigMapping. None is ``NuqConfig()``.
        calibration: batches, or "sampled". Sampling reads all weights for each token, so it is slow
            on a model that stays on the disk.
        recipe: as for `NuqConfig`.
    """
    folder, config = Path(folder), configs.NuqConfig() if config is None else config
    if isinstance(config, configs.NuqConfig) and config.calibration is not None:
        if calibration is not None:
            raise ValueError("both config and calibration have batches: pass only one of them")
        calibration = config.calibration
    name = recipe or getattr(config, "recipe", None)
    steps: dict[str, Any]
    steps = {"error_feedback": error_feedback, "rotate": rotate, "column_scales": column_scales}
    steps["output_aware"] = output_aware
    # A wrong option, or a folder that cannot be used, fails before anything is loaded.
    at_best = Recipe.resolve(name, has_data=True, **steps)
    job = Job(Rules(), at_best, memory_budget, progress, device)
    earlier = shards.unfinished_job(folder)
    with _process_group(job.device), _claimed(folder), _opened(model, folder) as model:
        require_float_model(model)
        if earlier and earlier["version"] == 1:  # It ends as it began.
            config = configs.as_in_job_version_1(config, model)
            steps["barred"] = shards.BARRED_IN_VERSION_1 if streams(model, device) else {}
        steps["prefers_columns"] = getattr(config, "column_scales", False)
        job.rules = Rules.of(configs.rules_of(config, model), skip)
        job.progress = progress and ranks.place()[0] == 0
        if configs.needs_sampling(model, calibration, name):
            sample: Any = functools.partial(
                sample_batches, progress=job.progress, device=job.device
            )
            if earlier and earlier["version"] == 1:  # It kept no text.
                sample = functools.partial(_REQUEST_OF_0_2.sample, seed=0, report=float)
            calibration = own_text(model, folder, sample)
        job.recipe, data = configs.resolve(model, calibration, name, device, job.progress, **steps)
        fill_folder(model, folder, job, data)


def own_text(model: Any, folder: Path, sample: Callable[[Any], Any], *request: Any) -> Any:
    """The batches of `sample(model)`, which `folder` keeps for a run with the same `request`."""
    # A glance at the weights, whatever their dtype. The job compares all of them for its blocks.
    values = _values(model, offload.Weights(model))
    glance = (value.flatten()[:64].bfloat16() for value in values)
    inputs = {"float model": shards.digest(glance), shards.BATCHES: shards.digest(request)}
    return shards.kept_text(folder, inputs, lambda: sample(model))


def fill_folder(
    model: Any,
    folder: Path,
    job: Job,
    calibration: Any,
    stays_resumable: bool = False,
    report: Callable[[float], object] | None = None,
) -> None:
    """With `stays_resumable`, the same call again finds all blocks done.

    Args:
        report: gets the share of the weights that is done.
    """
    earlier, (rank, count) = shards.unfinished_job(folder) or {}, ranks.place()
    budget = job.memory_budget or earlier.get("memory_budget") or memory.default_budget(job.device)
    job = dataclasses.replace(job, memory_budget=budget, scratch=folder)
    with statistics_mode():
        model = copy_sharing(model, [*model.parameters(), *model.buffers()])
        offload.retie(model)
        source = offload.Weights(model, torch.device("cpu"))
        batches = None if calibration is None else [batch for _, batch in each_batch(calibration)]
        if batches is not None and len(batches) < count:
            raise ValueError(f"{count} ranks need as many calibration batches, got {len(batches)}")
        inputs = {
            "float model": shards.digest(_values(model, source)),
            shards.BATCHES: shards.digest(batches or ()),
            "number of ranks": count,
            shards.MODULES: shards.digest(map(_constants, model.modules())),
            shards.SETTINGS: _settings(model.config.to_json_string(use_diff=False)),
        }
        own = inputs, job.recipe
        if any(other != own for other in ranks.gather("the job", own)):
            raise ValueError("every rank must pass the same model and the same batches")
        sink = shards.ShardSink(folder, inputs, job, report)
        plan = job.plan(model, batches and batches[rank::count], sink)
        if rank == 0:
            _finish(model, plan, source, sink)
            if not stays_resumable:
                (folder / shards.JOB).unlink()
                (folder / shards.TEXT).unlink(missing_ok=True)
        ranks.gather("the end", None)


def _values(model: Any, source: offload.Weights) -> Iterator[torch.Tensor]:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (value := source.fetch(tensor)).is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values")
        yield value


def _constants(module: torch.nn.Module) -> tuple[str, list[tuple[str, float]]]:
    """Such as a norm's epsilon, which a caller may have changed without the configuration."""
    floats = ((key, value) for key, value in vars(module).items() if isinstance(value, float))
    return type(module).__name__, sorted(floats)


def _settings(config: str) -> dict[str, Any]:
    def without_origins(own: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in own.items() if key not in _ORIGINS}

    return dict(json.loads(config, object_hook=without_origins))


def _finish(model: Any, plan: Plan, source: offload.Weights, sink: shards.ShardSink) -> None:
    """Writes all that is not in the blocks' files. Until the end, the folder cannot be loaded."""
    plan.apply(model)
    tensors, metadata = contents(model, keep_vars=True)
    for target, shared in model.all_tied_weights_keys.items():
        if target in tensors and tensors[target] is tensors.get(shared):
            del tensors[target]
    groups: list[list[str]] = []
    room = 0
    for name in (name for name in tensors if name not in sink.stored):
        if (room := room - tensors[name].nbytes) < 0:
            groups.append([])
            room = max(_SHARD_BYTES - tensors[name].nbytes, 0)
        groups[-1].append(name)
    for number, names in enumerate(groups, 1):
        own = {name: source.fetch(tensors[name]) for name in names}
        sink.write(f"float-{number:05}.safetensors", own, metadata if number == 1 else {})
        del own
    index = {
        "metadata": {"total_size": sum(size for _, size in sink.stored.values())},
        "weight_map": {name: file for name, (file, _) in sink.stored.items()},
    }
    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.dtype
    sink.verify()
    with files.replacing_files(sink.folder, [loading.INDEX]) as partial:
        if model.is_remote_code():
            transformers.dynamic_module_utils.custom_object_save(model, partial, model.config)
        model.config.save_pretrained(partial)
        if model.can_generate():
            model.generation_config.save_pretrained(partial)
        (partial / loading.INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


@contextlib.contextmanager
def _process_group(device: torch.device | None) -> Iterator[None]:
    """Under torchrun. A caller who has a process group says by `merge_across` who takes part."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized() or ranks.is_chosen():
        yield
        return
    try:  # `init_process_group` would wait for half an hour, and not say what for.
        store, rank, count = next(dist.rendezvous("env://", timeout=_PATIENCE))
        # The store outlives a call, and each needs keys of its own.
        store = dist.PrefixStore(f"nuq/{store.add(f'nuq/calls/{rank}', 1)}", store)
        store.set(str(rank), "")
        store.wait([str(other) for other in range(count)], _PATIENCE)
    except dist.DistStoreError as error:
        raise RuntimeError(
            "the other ranks have not called quantize_to_folder. Call it on every rank, or on this "
            "one inside nuq.merge_across(None)."
        ) from error
    backend = "cpu:gloo,cuda:nccl" if device is not None and device.type == "cuda" else "gloo"
    store.set_timeout(dist.constants.default_pg_timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    try:
        with ranks.merge_across(ranks.everyone()):
            yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """The first rank locks the folder. One that it made, and that stays empty, goes again."""
    is_new = not folder.exists()
    try:
        with contextlib.ExitStack() as stack:
            if ranks.place()[0] == 0:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(files.sole_writer(folder, folder / ".nuq-lock"))
                for leftover in folder.glob(_OFFLOAD + "*"):
                    shutil.rmtree(leftover, ignore_errors=True)
            ranks.gather("the lock", None)
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def _opened(model: Any, folder: Path) -> Iterator[Any]:
    if isinstance(model, transformers.PreTrainedModel):
        yield model
        return
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a name, a folder or a model of transformers, got {type(model).__name__}"
        )
    config = sources.float_config(model)
    cls = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if cls is None:
        raise ValueError(
            f"transformers has no {config.architectures[0]}: load it and pass the model"
        )
    with sources.on_disk(cls, model, folder / f"{_OFFLOAD}{ranks.place()[0]}") as loaded:
        yield loaded
