"""Engines that take turns at the same work."""

from dataclasses import dataclass

from bench.job import Job, run
from bench.report import Result


@dataclass(frozen=True)
class Entrant:
    engine: str
    job: Job
    start_up: Job | None = None


def contest(entrants: list[Entrant], rows: int, repeat: int) -> list[Result]:
    jobs = [job for entrant in entrants for job in (entrant.job, entrant.start_up) if job]
    usages = iter(run(jobs, repeat))
    return [Result(each.engine, rows, next(usages), next(usages) if each.start_up else None) for each in entrants]
