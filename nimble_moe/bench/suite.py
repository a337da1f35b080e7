"""What the ranks of `nimble-moe bench` do: race each case, print its table, and save the JSON."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from nimble_moe.bench.case import Case, Size
from nimble_moe.bench.cases import make_cases, make_sweep_cases
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.deepep import describe_deepep, time_deepep
from nimble_moe.bench.entrants import default_entrants, tuned_route_entrants
from nimble_moe.bench.formatting import format_ratio, new_console
from nimble_moe.bench.job import Job
from nimble_moe.bench.measure_costs import measure_costs
from nimble_moe.bench.predicted import predict_entrants, print_predictions
from nimble_moe.bench.race import DEFAULT_CPU_STEPS, DEFAULT_GPU_STEPS, race_at_all_sizes, run_race
from nimble_moe.bench.race_results import RaceResults, print_race
from nimble_moe.bench.results import Figures, Links, make_document
from nimble_moe.bench.small_calls import race_small_calls
from nimble_moe.bench.sources import Given, make_case, open_source
from nimble_moe.workloads.models import MODELS


@dataclass(frozen=True)
class SuiteOptions:
    """What one `nimble-moe bench` command asks for.

    Attributes:
        case_names: Names of cases and paths of files. With none, the default cases run.
        size: The size of generated cases.
        given: The fields of `size` that the user set, which also resize files and models.
        num_steps: The timed steps of each race, or None for the default.
        json_path: Where rank 0 saves the figures, if anywhere.
        sweep: Whether to add the cases of `make_sweep_cases`, which replace the default cases.
        all_sizes: Whether to race each case against direct alone, at several sizes.
        small_calls: Whether to time tiny calls instead of any case.
        measure_costs: Whether to measure the simulator's costs first. A model's case then also
            times every route and DeepEP, and is compared with the simulator's predictions.
    """

    case_names: list[str]
    size: Size
    given: Given
    num_steps: int | None
    json_path: Path | None
    sweep: bool
    all_sizes: bool
    small_calls: bool
    measure_costs: bool


def run_suite(job: Job, options: SuiteOptions) -> None:
    """Run the races of one command. This call is collective, and only rank 0 prints and saves.

    Args:
        job: The ranks.
        options: What to run. They must be the same on every rank.

    Raises:
        NimbleError: A case is unknown, or does not fit the job's topology.
        AssertionError: An entrant's results differ from the stock path's.
    """
    _Suite(job, options).run()


class _Suite:
    """One rank's state while the races run: its console, and the document so far."""

    def __init__(self, job: Job, options: SuiteOptions) -> None:
        self.job = job
        self.options = options
        default_steps = DEFAULT_GPU_STEPS if job.links is Links.GPU else DEFAULT_CPU_STEPS
        self.num_steps = options.num_steps or default_steps
        self.console = new_console()
        self.console.quiet = job.rank > 0
        self.document = make_document(job.topology, job.links.value, [])

    def run(self) -> None:
        """Race all cases, in order."""
        job, options = self.job, self.options
        cases = self._make_cases()
        self._print_header()
        if options.small_calls:
            self._race_small_calls()
            return
        costs = None
        if options.measure_costs and job.links is not Links.SIMULATED:
            costs = measure_costs(job)
            self.document["costs"] = costs.to_dict()
        for name, case in cases.items():
            if options.all_sizes:
                for results in race_at_all_sizes(
                    job, name, options.size, options.num_steps, self._show_progress
                ):
                    self._add(results)
            elif costs and name in MODELS:
                self._race_model(name, case, costs)
            else:
                self._add(run_race(job, name, case, self.num_steps, self._show_progress))
        if costs:
            self.console.print(
                f"\nThe measured costs are in {options.json_path}. Give that file to "
                "`nimble-moe simulate --costs`."
            )

    def _make_cases(self) -> dict[str, Case]:
        options, topology = self.options, self.job.topology
        size, given = options.size, options.given
        cases = {
            name: make_case(open_source(name, given), topology, size, given).case
            for name in options.case_names
        }
        if options.sweep:
            return cases | make_sweep_cases(topology, size)
        return cases or make_cases([], topology, size)

    def _print_header(self) -> None:
        steps = "" if self.options.all_sizes else f", over {self.num_steps} steps"
        self.console.print(f"{self.job.topology}\nTimes are {self.job.links.value}{steps}.")
        if not (self.options.all_sizes or self.options.small_calls):
            self.console.print(
                "The rail baselines are routing policies on nimble-moe's own executor."
            )

    def _race_small_calls(self) -> None:
        figures = race_small_calls(self.job, self.num_steps)
        self.document["cases"].append(figures)
        self._save()
        gain = format_ratio(figures["over_direct"])
        self.console.print(f"\n{figures['title']}: {gain} over the stock call")

    def _race_model(self, name: str, case: Case, costs: MeasuredCosts) -> None:
        """Time every route and DeepEP, and compare the routes with the simulator."""
        job = self.job
        entrants = default_entrants(case, job.source, fp8=False) | tuned_route_entrants(job.source)
        results = run_race(job, name, case, self.num_steps, self._show_progress, entrants)
        figures = self._add(results)
        figures["deepep"] = time_deepep(job, case, self.num_steps)
        if job.rank == 0:
            figures["predicted"] = predict_entrants(job.topology, case, entrants, costs)
            print_predictions(self.console, figures)
            self.console.print(f" {describe_deepep(figures)}")
        self._save()

    def _add(self, results: RaceResults) -> Figures:
        """Save and print a finished race. Return its figures, which only rank 0 works out."""
        if self.job.rank > 0:
            return {}
        self._show_progress("")
        figures = results.to_dict()
        self.document["cases"].append(figures)
        self._save()
        print_race(self.console, figures)
        return figures

    def _save(self) -> None:
        """Write the document after every race, so that an interrupted run keeps its figures."""
        if self.options.json_path and self.job.rank == 0:
            self.options.json_path.write_text(json.dumps(self.document, indent=2) + "\n")

    def _show_progress(self, status: str) -> None:
        """Replace the terminal's status line."""
        if self.job.rank == 0 and sys.stderr.isatty():
            print(f"\033[K{status}\r", end="", file=sys.stderr, flush=True)
