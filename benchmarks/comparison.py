"""Runs the engines in turn over the same requests, round after round."""

import asyncio
import random
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.burst import output_tokens_per_s, random_jobs, send_together
from benchmarks.engines.engine import Engine, Prepared, Setting
from benchmarks.peer_process import CannotRun
from benchmarks.repeats import Repeats
from benchmarks.results import EngineRecord, Results, Sample
from benchmarks.rows import Figure, Row
from benchmarks.servers import ServerPool
from llmserve.bench.completion import CompletionRequest, Timing, complete
from llmserve_planner.errors import LlmserveError

SENTENCE = "The capital of France is"
PEER_TRIES = 6  # ik_llama.cpp crashes at the start of many of its batches
Limits = tuple[float, float]
"""Bytes read a second, and int8 multiply-adds a second."""


@dataclass
class Comparison:
    setting: Setting
    engines: dict[str, Engine]
    pool: ServerPool
    results: Results
    results_file: Path
    measure_limits: Callable[[], Limits]
    four_bit_everywhere: bool = False
    _prepared: dict[str, Prepared] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tokenizer = Tokenizer.from_file(str(self.setting.model.folder / "tokenizer.json"))
        self._sentence: list[int] = tokenizer.encode(SENTENCE).ids
        special = tokenizer.get_added_tokens_decoder()
        self._ordinary_ids = [i for i in range(tokenizer.get_vocab_size()) if i not in special]

    def prepare(self) -> None:
        for name, engine in self.engines.items():
            record = self.results.engines[name] = EngineRecord(engine.four_bit, engine.peer)
            try:
                prepared = self._prepared[name] = engine.prepare()
            except LlmserveError as error:
                record.not_run = {row.name: str(error) for row in self._rows_of(engine)}
                _progress(f"{name} cannot run: {error}")
            else:
                record.version = prepared.version
                record.weight_bytes_per_token = prepared.weight_bytes_per_token
            self.results.write(self.results_file)

    def run(self, repeats: Repeats, budget_s: float) -> None:
        """The first round always runs whole; later, a row runs if its last times still fit."""
        deadline_s = time.monotonic() + budget_s
        for round_number in range(1, repeats.most + 1):
            for row in self.setting.rows:
                entered = [
                    name for name, each in self.engines.items() if row in self._rows_of(each)
                ]
                due = repeats.due(self.results, row, entered)
                if round_number > 1:
                    needed_s = sum(self.results.of(name, row)[-1].took_s for name in due)
                    if time.monotonic() + needed_s > deadline_s:
                        continue
                # Turning the order round cancels a steady drift in the machine's speed.
                self._run_row(row, due if round_number % 2 else due[::-1], round_number)

    def _rows_of(self, engine: Engine) -> list[Row]:
        everywhere = self.four_bit_everywhere or not engine.four_bit
        return [r for r in self.setting.rows if (everywhere or r.four_bit) and engine.takes(r)]

    def _run_row(self, row: Row, engines: list[str], round_number: int) -> None:
        if not engines:
            return
        rng = random.Random(f"{row.name} {round_number}")
        lengths = [(row.prompt_tokens, row.output_tokens)] * row.clients
        jobs = random_jobs(lengths, self._ordinary_ids, rng)
        for name in engines:
            record = self.results.engines[name]
            for _ in range(PEER_TRIES if record.peer else 1):
                self._sample(name, row, jobs, round_number)
                if row.name not in record.not_run or not record.answer:
                    break

    def _sample(
        self, name: str, row: Row, jobs: list[CompletionRequest], round_number: int
    ) -> None:
        not_run = self.results.engines[name].not_run
        limits = self.measure_limits()  # for each sample: they drift within a minute
        began_s = time.monotonic()
        try:
            figures = self._measure(name, row, jobs)
        except LlmserveError as error:
            not_run[row.name] = str(error)
            outcome = f"failed: {error}"
        else:
            not_run.pop(row.name, None)
            took_s = time.monotonic() - began_s
            sample = Sample(name, row.name, round_number, took_s, figures, *limits)
            self.results.samples.append(sample)
            outcome = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
            outcome += f" (took {took_s:.0f} s)"
        self.results.write(self.results_file)
        _progress(f"round {round_number}, {row.name}, {name}: {outcome}")

    def _measure(self, name: str, row: Row, jobs: list[CompletionRequest]) -> dict[Figure, float]:
        record = self.results.engines[name]
        if not record.answer and (reason := self._failed_start(name)):
            raise CannotRun(reason)
        launch = self.engines[name].launch(row)
        variables = [f"{key}={value}" for key, value in launch.env.items()]
        record.commands[row.name] = shlex.join([*variables, *map(str, launch.command)])
        if "start" in row.figures:
            self.pool.stop(name)
        with self.pool.running(name, launch, self._prepared[name].memory_bytes) as server:
            # This also brings back any pages that the server lost while it was paused.
            warm_up = asyncio.run(complete(server.endpoint, CompletionRequest(self._sentence, 3)))
            record.answer = record.answer or warm_up.text or "(no text)"
            if "start" in row.figures:
                return {"start": warm_up.first_token_s - server.launched_s}
            timings = asyncio.run(send_together(server.endpoint, jobs))
        return {figure: tokens_per_s(timings, row, figure) for figure in row.figures}

    def _failed_start(self, name: str) -> str | None:
        """A server that has never answered gets one try: another could take as long to fail."""
        return next(iter(self.results.engines[name].not_run.values()), None)


def tokens_per_s(timings: list[Timing], row: Row, figure: Figure) -> float:
    if figure == "throughput":
        return output_tokens_per_s(timings)
    (timing,) = timings
    if figure == "prefill":
        return (row.prompt_tokens - timing.cached_tokens) / timing.ttft_s
    if timing.tpot_s is None:
        raise CannotRun("all the tokens arrived at once, so decode cannot be timed")
    return 1 / timing.tpot_s


def _progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
