"""`run_study`: check everything, do the work that is missing, and write the report."""

import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from vitpe_interp import distributed, storage
from vitpe_interp.analysis.measure import MIN_IMAGES_TO_FIT, measure
from vitpe_interp.analysis.result import Result
from vitpe_interp.data.images import Images, require_held_out
from vitpe_interp.model.call import resolve
from vitpe_interp.studies.claims import judge
from vitpe_interp.studies.jobs import Job, MeasureTask
from vitpe_interp.studies.reading import load_study
from vitpe_interp.studies.report import check_sections, render_report
from vitpe_interp.studies.result import StudyResult, study_table
from vitpe_interp.studies.settings import within
from vitpe_interp.studies.study import Study
from vitpe_interp.training.untrained import new_model

_Jobs = Mapping[tuple[str, int], Job]  # by run and seed
_Measurements = Mapping[str, MeasureTask]


def run_study(
    study: Study | storage.StrPath,
    out: storage.StrPath = "studies",
    *,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> StudyResult:
    """Train and measure every run with every seed, and write `out/<study's name>/report.html`.

    Work that `out` already holds is kept, whichever study did it, and a training that was stopped
    resumes. Under `torchrun` the processes share the runs, and each returns the whole result.

    Example:
        ```python
        result = vi.run_study(vi.load_study("quick", seeds=1), "studies")
        result.claims
        ```

    Args:
        study: What `load_study` gave, a preset's name, or a TOML file.
        out: The folder for the models and the reports of any number of studies.
        device: The CPU by default.
        progress: Say what is being done.

    Returns:
        The table of every number, the verdicts, and the way to each model.
    """
    study = study if isinstance(study, Study) else load_study(study)
    out, on = Path(out).expanduser().resolve(), distributed.local_device(device)
    rank, n_ranks = distributed.world()
    train_images, test_images = study.data.train(), study.data.test()
    require_held_out(test_images, train_images)
    measurements = {
        name: MeasureTask(block, test_images) for name, block in study.measurements.items()
    }
    # Seed by seed, so that a study which is cut short has whole seeds.
    jobs = {
        (name, seed): Job(run, seed, train_images, out)
        for seed in study.seeds
        for name, run in study.runs.items()
    }
    _require_same_work(jobs, measurements)

    def is_done(key: tuple[str, int]) -> bool:
        own = _of_run(measurements, key[0]).values()
        return jobs[key].is_trained and all(map(jobs[key].is_measured, own))

    with StudyResult.reserve(out / study.name):
        pending = distributed.gather([key for key in jobs if not is_done(key)])[0]
        # Runs that differ only in name have one folder, and so go to one process.
        folders = list(dict.fromkeys(jobs[key].folder for key in pending))
        mine = [key for key in pending if jobs[key].folder in folders[rank::n_ranks]]
        with distributed.solo():
            if pending:
                _rehearse(study, jobs, measurements, on)
            for number, (name, seed) in enumerate(mine, 1):
                label = f"[{number}/{len(mine)}] {name}, seed {seed}" if progress else None
                _complete(jobs[name, seed], _of_run(measurements, name), on, label, rank == 0)
        # A collective would time out while another process still trains.
        while not all(map(is_done, pending)):
            time.sleep(1)
        result = _collect(study, jobs, measurements, test_images, out / study.name)
        if rank == 0:
            result.write(render_report(study, result))
    distributed.gather(None)  # no process returns before the report is there
    return result


def _require_same_work(jobs: _Jobs, measurements: _Measurements) -> None:
    """Processes that expect different folders would wait for one another for ever."""
    mine = [job.folder.name for job in jobs.values()], [task.key for task in measurements.values()]
    if any(theirs != mine for theirs in distributed.gather(mine)):
        raise ValueError(
            "The processes were given different studies. The globals that your own scheme, "
            "metric or intervention reads must be the same in each: seed what is drawn at random."
        )


def _of_run(measurements: _Measurements, run: str) -> _Measurements:
    return {name: task for name, task in measurements.items() if run in task.measurement.runs}


def _complete(
    job: Job, measurements: _Measurements, device: torch.device, label: str | None, bars: bool
) -> None:
    def say(doing: str) -> None:
        if label is not None:
            print(f"{label}: {doing}", file=sys.stderr)

    bars = bars and label is not None
    with storage.claim(job.folder):
        if not job.is_trained:
            say(f"{'training' if job.run.recipe else 'building'} {job.folder.name}")
            job.train(device, bars)
        for name, task in measurements.items():
            if not job.is_measured(task):
                say(f"measuring {name}")
                job.measure(task, device, bars)


def _rehearse(study: Study, jobs: _Jobs, measurements: _Measurements, device: torch.device) -> None:
    """Go through the study with untrained models and a few images, so that mistakes show now."""
    rows: list[list[Any]] = []
    for name, run in study.runs.items():
        job = jobs[name, study.seeds[0]]
        with within(f"[runs.{name}]"):
            model = new_model(job.cfg, job.seed).to(device).eval()
            resolve(model, run.interventions)
        for title, task in _of_run(measurements, name).items():
            with within(f"[measure.{title}] of the run {name!r}"):
                block, few = task.measurement, _few(task.images)
                result = measure(model, few, list(block.metrics), block.conditions, progress=False)
            rows += _rows(name, job.seed, title, result)
    table = study.with_depths(study_table(rows))
    judge(study.claims, table, study.runs, study.beside, other_data={})
    check_sections(study, table)


def _few(images: Images) -> Images:
    """As few images as a probe accepts, from distinct groups."""
    groups = pd.Series(range(len(images)) if images.groups is None else images.groups)
    return images[groups.drop_duplicates().index[:MIN_IMAGES_TO_FIT].tolist()]


def _rows(run: str, seed: int, measurement: str, result: Result) -> Iterator[list[Any]]:
    for row in result.table.astype(object).to_numpy().tolist():
        yield [run, seed, measurement, *row]


def _collect(
    study: Study, jobs: _Jobs, measurements: _Measurements, test_images: Images, folder: Path
) -> StudyResult:
    rows: list[list[Any]] = []
    models, measured_on = [], set()
    for name in study.runs:
        model = new_model(jobs[name, study.seeds[0]].cfg)
        sizes = {
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "position_parameters": sum(weight.numel() for weight in model.position.parameters()),
        }
        for seed in study.seeds:
            job, measured = jobs[name, seed], {}
            for title, task in _of_run(measurements, name).items():
                result = Result.load(place := job.measurement_folder(task))
                measured[title] = place.relative_to(job.out).as_posix()
                measured_on.add(result.about["hardware"])
                rows += _rows(name, seed, title, result)
            record = {key: job.record()[key] for key in ("recipe", "hardware", "seconds")}
            places = {"folder": job.folder.relative_to(job.out).as_posix(), "measured": measured}
            models.append({"run": name, "seed": seed, **record, **sizes, **places})
    about = {
        "title": study.title,
        "seeds": list(study.seeds),
        "train_images": f"{len(job.images):,} images from {job.images.description}",
        "test_images": f"{len(test_images):,} images from {test_images.description}",
        "measured_on": sorted(measured_on),
        "n_images": {name: len(task.images) for name, task in measurements.items()},
        "models": models,
    }
    table = study_table(rows)
    named = {claim.data for claim in study.claims if claim.data}
    other_data = {name: study.data.difference_from(name) for name in named}
    claims = judge(study.claims, study.with_depths(table), study.runs, study.beside, other_data)
    return StudyResult(table, claims, about, folder)
