"""The registry of schedulers: which exist for which kind of scenario, their options, and how each is created.

To add a built-in scheduler, write a function that creates it, and add a `SchedulerFactory` to `SLOT_SCHEDULERS` or
`WINDOW_SCHEDULERS`. Each such function imports its scheduler's module, so that a command imports only what it runs.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_nr._jit.mlp import CompiledMlp, has_compiled_mlp
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import is_refined_model, read_metadata
from sb3_nr._utils.pretrained import pretrained
from sb3_nr._utils.removed import check_env_not_removed
from sb3_nr.mac.scheduler import EngineHandle, EnvScheduler, SlotScheduler
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.user_code import (
    SchedulerSpec,
    check_signature,
    find_model_or_callable,
    get_display_name,
    instantiate_for_run,
)
from sb3_nr.schedulers.zoo_runs import load_zoo_run_scheduler

if TYPE_CHECKING:
    from sb3_nr.mac.gnb_state import GnbState
    from sb3_nr.slicing.grid import Grid

DEFAULT_SCHEDULER = "learned"
DEFAULT_TIME_LIMIT_S = 10.0


class SchedulerContext(NamedTuple):
    """What a slot scheduler is created from. A window planner ignores it, since each `Grid` holds its input."""

    gnb: GnbState
    seed: int
    slice_names: Sequence[str]

    @classmethod
    def from_engine(cls, engine: EngineHandle, seed: int = 0) -> SchedulerContext:
        """Create the context of a run.

        :param engine: The engine of the run.
        :param seed: The seed for a scheduler that samples.
        """
        return cls(gnb=engine.gnb, seed=seed, slice_names=engine.scenario.slice_names)


@dataclass(frozen=True)
class SchedulerFactory:
    """How one scheduler is created."""

    create: Callable[..., Any]  # takes a SchedulerContext or None, and the options by keyword
    option_names: tuple[str, ...] = ()
    proves_bound: bool = False  # it solves a window and bounds the optimum, which takes seconds and needs no seed
    is_for_layouts: bool = False  # in a single cell it equals another scheduler
    warmup_scheduler: str = "random"  # the built-in window planner that loads the same compiled code


@dataclass(frozen=True)
class SchedulerKind:
    """The schedulers for scenarios that are scheduled slot by slot, or for those that are planned by window."""

    builtin: Mapping[str, SchedulerFactory]  # the default comes first
    create_model_factory: Callable[[Path], SchedulerFactory]
    create_callable_factory: Callable[[Callable[..., Any]], SchedulerFactory]

    def is_builtin(self, spec: SchedulerSpec) -> bool:
        """Return whether `spec` is the name of a built-in scheduler of this kind.

        :param spec: A name, a path or a callable.
        """
        return isinstance(spec, str) and spec in self.builtin


@dataclass(frozen=True)
class ResolvedScheduler:
    """A scheduler that was found, with its validated options."""

    name: str
    spec: SchedulerSpec  # resolves to the same scheduler in another process: for a model, its Path or its zoo run
    factory: SchedulerFactory
    is_builtin: bool
    options: Mapping[str, Any]

    def create(self, context: SchedulerContext | None = None) -> Any:
        """Create a new instance of the scheduler.

        :param context: The context of the run. A window planner needs none.
        """
        return self.factory.create(context, **self.options)


def get_scheduler_kind(scenario: Scenario) -> SchedulerKind:
    """Return the schedulers that can run a scenario.

    :param scenario: The scenario.
    """
    return WINDOW_SCHEDULERS if scenario.window_ms else SLOT_SCHEDULERS


def resolve_scheduler(
    kind: SchedulerKind, spec: SchedulerSpec | None = None, tries: int | None = None, time_limit_s: float | None = None
) -> ResolvedScheduler:
    """Find a scheduler and validate its options.

    :param kind: The schedulers for the scenario.
    :param spec: A built-in name, the path of a saved model, `module:callable`, a callable, or None for the default.
    :param tries: The search effort of a window planner, in multiples of one pass.
    :param time_limit_s: The time limit of `optimal` for each window.
    """
    if spec is None:
        spec = DEFAULT_SCHEDULER
    is_builtin = kind.is_builtin(spec)
    if is_builtin:
        factory = kind.builtin[str(spec)]
        resolved_spec = spec
    else:
        factory, resolved_spec = _resolve_user_scheduler(kind, spec)
    name = get_display_name(spec)
    options = _validate_options(name, factory, tries, time_limit_s)
    return ResolvedScheduler(name=name, spec=resolved_spec, factory=factory, is_builtin=is_builtin, options=options)


def _resolve_user_scheduler(kind: SchedulerKind, spec: SchedulerSpec) -> tuple[SchedulerFactory, SchedulerSpec]:
    """Return the factory and the `ResolvedScheduler.spec` of a saved model or a callable."""
    scheduler = find_model_or_callable(spec, kind.builtin)
    if isinstance(scheduler, Path):
        model_path = scheduler
        zoo_scheduler = load_zoo_run_scheduler(model_path)
        if zoo_scheduler is not None:
            return kind.create_callable_factory(zoo_scheduler), zoo_scheduler
        if has_compiled_mlp(model_path):
            check_env_not_removed(read_metadata(model_path).env_id, model_path)
        return kind.create_model_factory(model_path), model_path
    factory = kind.create_callable_factory(scheduler)
    if isinstance(spec, str) and not isinstance(scheduler, EnvScheduler):
        return factory, spec  # another process imports it again
    return factory, scheduler


def _validate_options(
    name: str, factory: SchedulerFactory, tries: int | None, time_limit_s: float | None
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if tries is not None:
        if not ("tries" in factory.option_names and isinstance(tries, Integral) and tries >= 1):
            raise InputError(
                "tries: must be an integer of at least 1, and applies only to the window planners greedy and learned "
                f"and to models of NRSliceCandidates-v0; got {tries!r} for {name}"
            )
        options["tries"] = int(tries)
    if time_limit_s is not None:
        is_valid = isinstance(time_limit_s, Real) and 0 < time_limit_s < math.inf
        if not ("time_limit_s" in factory.option_names and is_valid):
            raise InputError(
                "time_limit_s: must be positive and finite, and applies only to optimal; "
                f"got {time_limit_s!r} for {name}"
            )
        options["time_limit_s"] = float(time_limit_s)
    return options


# Slot schedulers


def _create_classical_scheduler(name: str, context: SchedulerContext) -> SlotScheduler:
    from sb3_nr.schedulers.cell.classical import ClassicalScheduler

    return ClassicalScheduler(name, context.gnb, context.seed)


def _create_tuned_scheduler(context: SchedulerContext) -> SlotScheduler:
    from sb3_nr.schedulers.cell.tuned import TunedScheduler

    return TunedScheduler(context.gnb)


def _create_coordinated_scheduler(context: SchedulerContext) -> SlotScheduler:
    from sb3_nr.schedulers.cell.coordinated import create_coordinated_scheduler

    return create_coordinated_scheduler(context.gnb)


@cache
def _load_pretrained_slot_model() -> Callable[[GnbState], SlotScheduler]:
    return _load_slot_model(pretrained("NRQoS-v0"))


def _load_slot_model(model_path: Path) -> Callable[[GnbState], SlotScheduler]:
    """Return the function that creates a model's scheduler. Only `refine` trains a model to weight a joint plan."""
    from sb3_nr.schedulers.cell.decision_process.features import ROW_FEATURES
    from sb3_nr.schedulers.cell.joint_learned import create_joint_learned_scheduler
    from sb3_nr.schedulers.cell.learned import LearnedScheduler

    mlp = CompiledMlp.load(model_path, ROW_FEATURES)
    return partial(create_joint_learned_scheduler if is_refined_model(model_path) else LearnedScheduler, mlp=mlp)


def _create_learned_scheduler(model_path: Path | None, context: SchedulerContext) -> SlotScheduler:
    create_scheduler = _load_slot_model(model_path) if model_path else _load_pretrained_slot_model()
    return create_scheduler(context.gnb)


def _create_python_scheduler(function: Callable[..., Any], context: SchedulerContext) -> SlotScheduler:
    from sb3_nr.schedulers.cell.python_scheduler import PythonScheduler

    cell_count = context.gnb.config["cell_count"][0]
    if getattr(function, "joint", False):
        functions = [instantiate_for_run(function)] * cell_count
    else:
        functions = [instantiate_for_run(function) for _ in range(cell_count)]
    return PythonScheduler(functions, get_display_name(function), context.gnb, context.slice_names)


def _create_slot_model_factory(model_path: Path) -> SchedulerFactory:
    if not has_compiled_mlp(model_path):
        raise InputError(
            f"{model_path}: has no CandidatePolicy, so it needs its env: give its path within the directory of its zoo "
            "run, or use `sb3_nr.as_scheduler(model, make_env)`"
        )
    return SchedulerFactory(partial(_create_learned_scheduler, model_path))


def _create_slot_callable_factory(function: Callable[..., Any]) -> SchedulerFactory:
    if isinstance(function, EnvScheduler):
        return SchedulerFactory(lambda context: function)
    check_signature(function, "must take one Offer, and return an index into its `ues`")
    return SchedulerFactory(partial(_create_python_scheduler, function))


_CLASSICAL_SCHEDULER_NAMES = (
    "srsran-qos",
    "lena-qos",
    "edf",
    "exp-pf",
    "m-lwdf",
    "max-weight",
    "pf",
    "max-cqi",
    "round-robin",
    "random",
)
SLOT_SCHEDULERS = SchedulerKind(
    builtin={
        "learned": SchedulerFactory(partial(_create_learned_scheduler, None)),
        "tuned": SchedulerFactory(_create_tuned_scheduler),
        "coordinated": SchedulerFactory(_create_coordinated_scheduler, is_for_layouts=True),
        **{name: SchedulerFactory(partial(_create_classical_scheduler, name)) for name in _CLASSICAL_SCHEDULER_NAMES},
    },
    create_model_factory=_create_slot_model_factory,
    create_callable_factory=_create_slot_callable_factory,
)


# Window planners

_GRID_USAGE = "must take one Grid, and call its `place` for each transport block"


@cache
def _load_pretrained_window_scorer() -> CompiledMlp:
    return _load_window_scorer(pretrained("NRSliceCandidates-v0"))


def _load_window_scorer(model_path: Path) -> CompiledMlp:
    from sb3_nr.slicing.search.candidates import FEATURES

    return CompiledMlp.load(model_path, FEATURES)


def _create_learned_planner(model_path: Path | None, context: SchedulerContext | None, tries: int | None = None) -> Any:
    from sb3_nr.slicing.search.realtime import LEARNED_WORK_PER_MS, SearchScheduler

    scorer = _load_window_scorer(model_path) if model_path else _load_pretrained_window_scorer()
    return SearchScheduler(scorer, LEARNED_WORK_PER_MS, tries)


def _create_greedy_planner(context: SchedulerContext | None, tries: int | None = None) -> Any:
    from sb3_nr.slicing.search.realtime import GREEDY_WORK_PER_MS, SearchScheduler, get_greedy_scorer

    return SearchScheduler(get_greedy_scorer(), GREEDY_WORK_PER_MS, tries)


def _create_optimal_planner(context: SchedulerContext | None, time_limit_s: float = DEFAULT_TIME_LIMIT_S) -> Any:
    from sb3_nr.slicing.optimum.optimal import OptimalScheduler

    return OptimalScheduler(_load_pretrained_window_scorer(), time_limit_s)


def _create_classical_planner(name: str, context: SchedulerContext | None) -> Any:
    from sb3_nr.schedulers.windows import classical

    return getattr(classical, name.replace("-", "_"))


def _create_paper_agent(model_path: Path, context: SchedulerContext | None) -> Any:
    from sb3_nr.schedulers.windows.paper_agent import PaperAgent

    return PaperAgent(model_path)


def _create_packet_agent(model_path: Path, context: SchedulerContext | None) -> Any:
    from sb3_nr.schedulers.windows.packet_agent import PacketAgent
    from sb3_nr.slicing.grid.packet_features import FEATURES

    return PacketAgent(CompiledMlp.load(model_path, FEATURES))


def _create_python_planner(function: Callable[..., Any], context: SchedulerContext | None) -> Callable[[Grid], None]:
    planner = instantiate_for_run(function)

    def fill_grid(grid: Grid) -> None:
        result = planner(grid)
        # If the function returns its allocations, the pass over unused PRBs would still give a plausible result.
        has_returned_items = isinstance(result, Iterable) and any(True for _ in result)
        if has_returned_items and not grid.state.flows["prb_count"].any():
            raise InputError(
                f"scheduler {get_display_name(function)} {_GRID_USAGE}; "
                f"it placed none, and returned a {type(result).__name__}"
            )

    vars(fill_grid)["may_keep_grid"] = True  # so the engine creates a new one for each window
    return fill_grid


def _create_window_model_factory(model_path: Path) -> SchedulerFactory:
    if not has_compiled_mlp(model_path):
        return SchedulerFactory(partial(_create_paper_agent, model_path))
    if read_metadata(model_path).env_id == "NRSlice-v0":
        return SchedulerFactory(partial(_create_packet_agent, model_path))
    return SchedulerFactory(
        partial(_create_learned_planner, model_path), option_names=("tries",), warmup_scheduler="greedy"
    )


def _create_window_callable_factory(function: Callable[..., Any]) -> SchedulerFactory:
    check_signature(function, _GRID_USAGE)
    return SchedulerFactory(partial(_create_python_planner, function))


WINDOW_SCHEDULERS = SchedulerKind(
    builtin={
        "learned": SchedulerFactory(
            partial(_create_learned_planner, None), option_names=("tries",), warmup_scheduler="greedy"
        ),
        "optimal": SchedulerFactory(
            _create_optimal_planner, option_names=("time_limit_s",), proves_bound=True, warmup_scheduler="optimal"
        ),
        "greedy": SchedulerFactory(_create_greedy_planner, option_names=("tries",), warmup_scheduler="greedy"),
        **{
            name: SchedulerFactory(partial(_create_classical_planner, name), warmup_scheduler=name)
            for name in ("edf", "round-robin", "random")
        },
    },
    create_model_factory=_create_window_model_factory,
    create_callable_factory=_create_window_callable_factory,
)
