"""`sb3-nr refine`."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable
from sb3_nr._utils.model_metadata import REFINED_ATTRIBUTE, read_metadata
from sb3_nr._utils.removed import check_env_not_removed
from sb3_nr._utils.signals import CheckpointTimer
from sb3_nr.cli.options import JsonOption, SeedOption, WorkersOption
from sb3_nr.cli.output import print_json, print_table, show_progress_bar

if TYPE_CHECKING:
    from sb3_nr.masked_dqn import MaskedDQN
    from sb3_nr.scenario import Scenario
    from sb3_nr.training.evolution import Weights

_WINDOW_ENV_ID = "NRSliceCandidates-v0"
_SLOT_ENV_ID = "NRQoS-v0"
_ENV_IDS = (_WINDOW_ENV_ID, _SLOT_ENV_ID)
# The attributes that describe the source model's training run. The refined model does not keep them.
_RUN_ATTRIBUTES = ("tensorboard_log", "_last_obs", "_last_original_obs", "_last_masks")
_JSON_FORMAT_VERSION = 1


class _Objective(NamedTuple):
    """What `refine` accepts for one env."""

    feature_sets: list[tuple[str, ...]]
    scenario_kind: str


def refine_model(
    model: Annotated[str, typer.Argument(help="`learned`, or a saved CandidatePolicy (loading it can run code).")],
    out: Annotated[Path, typer.Argument(dir_okay=False, help="The zip of the new model. It must not exist.")],
    env_id: Annotated[
        str | None,
        typer.Option(
            "--env",
            metavar=f"<{'|'.join(_ENV_IDS)}>",
            help="The model's env.",
            show_default="that of the model, or for `learned` that of the scenario",
        ),
    ] = None,
    scenario_names: Annotated[
        list[str] | None,
        typer.Option("--scenario", help="A scenario to train on. Repeatable.", show_default="random scenarios"),
    ] = None,
    uses_layouts: Annotated[
        bool, typer.Option("--layouts", help=f"For {_SLOT_ENV_ID}, make the random scenarios layouts.")
    ] = False,
    generations: Annotated[int, typer.Option(min=1, help="The number of generations.")] = 200,
    seed: SeedOption = 0,
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a learned scheduler with evolution strategies. It is saved every 30 s, and on Ctrl-C or SIGTERM."""
    _check_env_id(env_id)
    output_path = out if out.suffix else out.with_suffix(".zip")
    check_writable(output_path)
    if output_path.exists():
        raise InputError(f"{output_path}: exists already; name a new file")
    from joblib import cpu_count

    from sb3_nr import MaskedDQN, load_scenario
    from sb3_nr._jit.mlp import CompiledMlp

    scenario_names = scenario_names or []
    scenarios = [load_scenario(name) for name in scenario_names]
    model_path = _resolve_model_path(model, env_id or (_SLOT_ENV_ID if uses_layouts else None), scenarios)
    objectives = _load_objectives()
    CompiledMlp.load(model_path)  # raises for a model without a CandidatePolicy
    env_id = _read_model_env_id(model_path, env_id, objectives)
    objective = objectives[env_id]
    for name, scenario in zip(scenario_names, scenarios, strict=True):
        if scenario.kind != objective.scenario_kind:
            raise InputError(
                f"{name}: kind: must be {objective.scenario_kind} for a model of {env_id}, not {scenario.kind}"
            )

    if uses_layouts and (scenarios or env_id != _SLOT_ENV_ID):
        raise InputError(f"--layouts: applies only to a model of {_SLOT_ENV_ID}, and not with --scenario")

    cleared_attributes: Any = dict.fromkeys(_RUN_ATTRIBUTES)
    agent = MaskedDQN.load(model_path, device="cpu", **cleared_attributes)
    options = {"generations": generations, "seed": seed, "workers": workers or cpu_count()}
    if env_id == _SLOT_ENV_ID:
        evolution = _evolve_slot_model(agent, scenarios, uses_layouts, options)
    else:
        evolution = _evolve_window_model(agent, scenarios, options)
    fitness_history = _run_evolution(agent, evolution, generations, output_path)
    if as_json:
        print_json({"format_version": _JSON_FORMAT_VERSION, "model": str(output_path), "fitness": fitness_history})
        return
    tenth = max(1, generations // 10)
    rows = [
        ("first tenth", sum(fitness_history[:tenth]) / tenth),
        ("last tenth", sum(fitness_history[-tenth:]) / tenth),
    ]
    print_table(None, ["generations", "mean fitness"], rows)
    print(f"Saved {output_path}")


def _check_env_id(env_id: str | None) -> None:
    check_env_not_removed(env_id)
    if env_id is not None and env_id not in _ENV_IDS:
        raise InputError(f"--env: must be {' or '.join(_ENV_IDS)}, not {env_id!r}")


def _load_objectives() -> dict[str, _Objective]:
    from sb3_nr.training import qos, slicing

    return {
        _WINDOW_ENV_ID: _Objective([tuple(slicing.FEATURES)], slicing.KIND),
        _SLOT_ENV_ID: _Objective(list(qos.FEATURE_SETS), qos.KIND),
    }


def _resolve_model_path(model: str, env_id: str | None, scenarios: list[Scenario]) -> Path:
    """Return the zip of `model`. For `learned`, that is the pretrained model of `env_id` or of the first scenario."""
    from sb3_nr import pretrained

    if model != "learned":
        return Path(model if Path(model).suffix else f"{model}.zip")
    if env_id is None:
        env_id = _SLOT_ENV_ID if scenarios and not scenarios[0].window_ms else _WINDOW_ENV_ID
    return pretrained(env_id)


def _read_model_env_id(model_path: Path, expected_env_id: str | None, objectives: dict[str, _Objective]) -> str:
    """Return the model's env id, after checking that it reads exactly the features of that env."""
    metadata = read_metadata(model_path)
    check_env_not_removed(metadata.env_id, model_path)
    allowed_env_ids = [expected_env_id] if expected_env_id else list(objectives)
    if metadata.env_id is None or metadata.env_id not in allowed_env_ids:
        raise InputError(
            f"{model_path}: trained on another env ({metadata.env_id or 'of unknown id'}) "
            f"than {' or '.join(allowed_env_ids)}"
        )
    if metadata.feature_names not in objectives[metadata.env_id].feature_sets:
        raise InputError(
            f"{model_path}: reads other features than {metadata.env_id} has; train a new model on that env"
        )
    return metadata.env_id


def _evolve_window_model(
    agent: MaskedDQN, scenarios: list[Scenario], options: dict[str, Any]
) -> Iterator[tuple[Weights, float]]:
    """Optimise all weights of the network, and yield them with the fitness after each generation."""
    from sb3_nr.training import slicing
    from sb3_nr.training.evolution import evolve_weights

    network = agent.policy.get_scorer_arrays()  # type: ignore[operator]
    return evolve_weights(network, slicing.create_fitness(scenarios, options["seed"]), **options | slicing.EVOLUTION)


def _evolve_slot_model(
    agent: MaskedDQN, scenarios: list[Scenario], uses_layouts: bool, options: dict[str, Any]
) -> Iterator[tuple[Weights, float]]:
    """Optimise the score terms, and yield the network with each generation's fitness. `agent` may gain units."""
    from sb3_nr.training import qos, score_terms
    from sb3_nr.training.evolution import evolve_weights

    network = agent.policy.get_scorer_arrays()  # type: ignore[operator]
    if not getattr(agent, REFINED_ATTRIBUTE, False):
        network = score_terms.add_term_units(network)
        _resize_scorer(agent, network)
        setattr(agent, REFINED_ATTRIBUTE, True)
    has_neighbours = {scenario.cell_count > 1 for scenario in scenarios} or {uses_layouts}
    create_scheduler = partial(qos.create_refined_scheduler, network)
    fitness = qos.SchedulerFitness(create_scheduler, scenarios, options["seed"], uses_layouts)
    for offsets, score in evolve_weights(
        score_terms.create_offsets(has_neighbours), fitness, **options | qos.EVOLUTION
    ):
        yield score_terms.apply_offsets(network, offsets), score


def _resize_scorer(agent: MaskedDQN, network: Weights) -> None:
    """Give `agent` a new policy with the layer sizes of `network`, and with its present state values."""
    value_parameters = {name: value for name, value in agent.policy.state_dict().items() if ".value_net." in name}
    layer_sizes = [len(biases) for name, biases in network.items() if name.startswith("bias_")]
    agent.policy_kwargs = agent.policy_kwargs | {"net_arch": layer_sizes[:-1]}
    agent._setup_model()
    agent.policy.load_state_dict(value_parameters, strict=False)


def _run_evolution(
    agent: MaskedDQN, evolution: Iterable[tuple[Any, float]], generation_count: int, output_path: Path
) -> list[float]:
    """Load each generation's weights into `agent`, save it periodically and at the end, and return each fitness."""
    fitness_history: list[float] = []
    checkpoint_timer = CheckpointTimer()
    try:
        with show_progress_bar("Refining", generation_count) as advance_progress:
            for weights, fitness in evolution:
                agent.policy.load_scorer_arrays(weights)  # type: ignore[operator]
                fitness_history.append(fitness)
                advance_progress(1)
                if checkpoint_timer.is_due():
                    agent.save(output_path)
    finally:
        if fitness_history:
            agent.save(output_path)
        if len(fitness_history) < generation_count:
            outcome = f"the weights are saved in {output_path}" if fitness_history else "no model was saved"
            print(f"sb3-nr: stopped after {len(fitness_history)} generations; {outcome}.", file=sys.stderr)
    return fitness_history
