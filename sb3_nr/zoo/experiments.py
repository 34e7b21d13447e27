"""Extensions of the zoo's `ExperimentManager` for sb3-nr's algorithms. Runs of other algorithms are unaffected.

Each extension wraps the method of the same name. It receives the bound original method, the manager, and the method's
arguments by keyword.
"""

import contextlib
import functools
import inspect
import shlex
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import name_path_on_full_disk
from sb3_nr._utils.log_messages import PACKAGE_LOGGER, show_log_messages
from sb3_nr.callbacks import ProgressBar
from sb3_nr.masked_dqn import MaskedDQN
from sb3_nr.masked_dqn.candidates import CANDIDATES_KEY
from sb3_nr.masked_dqn.masks import MASK_KEY, has_mask_entry
from sb3_nr.zoo.algorithms import ALGORITHMS, expose_mask
from sb3_nr.zoo.vec_env import has_compiled_vector_env, make_vec_env

# The zoo seeds the evaluation envs like the training envs. This offset separates their episodes.
EVALUATION_SEED_OFFSET = 1_000_003
SEED_MODULUS = 2**31
ZOO_DEFAULT_EVAL_FREQ = 25_000  # timesteps: the default of `--eval-freq`
SB3_DEFAULT_LOG_INTERVAL = 4  # episodes: the default of `DQN.learn`
MIN_LOG_ENTRIES = 10  # of a run with `max_episodes` and many envs
MASK_WRAPPER = f"{expose_mask.__module__}.{expose_mask.__name__}"
INTEGER_HYPERPARAMETERS = ("buffer_size", "learning_starts", "batch_size", "target_update_interval", "max_episodes")

Hyperparameters = dict[str, Any]


def get_config_directory() -> Path:
    """Return the directory of the zoo configs: inside the installed package, or beside the package in a checkout."""
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "zoo_configs"
    return installed_directory if installed_directory.is_dir() else package_directory.parent / "zoo_configs"


def install_extensions(manager_class: Any, zoo_algorithms: dict[str, Any]) -> None:
    """Wrap each method that `EXTENSIONS` names. Idempotent.

    :param manager_class: The zoo's `ExperimentManager` class.
    :param zoo_algorithms: The zoo's `ALGOS`. If a user has bound one of the names in `ALGORITHMS` to an unrelated
        class there, its runs are not extended.
    """
    if "_sb3_nr_extensions_installed" in vars(manager_class):
        return
    manager_class._sb3_nr_extensions_installed = True

    def is_sb3_nr_algorithm(name: str) -> bool:
        return name in ALGORITHMS and issubclass(zoo_algorithms.get(name, object), ALGORITHMS[name])

    def wrap_method(original_method: Callable[..., Any], extension: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original_method)
        def wrapper(manager: Any, *args: Any, **kwargs: Any) -> Any:
            # The zoo passes many arguments by position.
            arguments = inspect.signature(original_method).bind(manager, *args, **kwargs).arguments
            del arguments["self"]
            if not is_sb3_nr_algorithm(arguments.get("algo") or manager.algo):
                return original_method(manager, *args, **kwargs)
            return extension(functools.partial(original_method, manager), manager, **arguments)

        return wrapper

    for method_name, extension in EXTENSIONS.items():
        setattr(manager_class, method_name, wrap_method(getattr(manager_class, method_name), extension))


def _init_manager(original_method: Callable[..., None], manager: Any, **arguments: Any) -> None:
    """Default to the algorithm's config, and to a TensorBoard log in the run's directory."""
    if not PACKAGE_LOGGER.hasHandlers():  # a first run would compile for minutes without any output
        show_log_messages()
    arguments["config"] = arguments.get("config") or str(get_config_directory() / f"{arguments['algo']}.yml")
    original_method(**arguments)
    if manager.tensorboard_log is None and not manager.optimize_hyperparameters:
        manager.tensorboard_log = str(Path(manager.save_path, "tensorboard"))


def _read_hyperparameters(original_method: Callable[..., Any], manager: Any) -> tuple[Hyperparameters, Hyperparameters]:
    """Return the hyperparameters for training, and those that the zoo saves for `enjoy`."""
    # The zoo would replace all of the config's `env_kwargs` with `--env-kwargs`. They are merged below instead.
    cli_env_kwargs = manager.env_kwargs
    manager.env_kwargs = {}
    if manager.trial_id is not None:
        # The zoo tests `trial_id` for truth, and so would ignore trial 0.
        manager.custom_hyperparams = _load_trial(manager) | (manager.custom_hyperparams or {})
        manager.trial_id = None
    hyperparams, saved_hyperparams = original_method()

    def set_hyperparameter(name: str, value: Any) -> None:
        hyperparams[name] = value
        saved_hyperparams[name] = value

    # The zoo has one entry for each env id, but an env's `observation`, `period_ms` and `windows` need other settings.
    requested_env_kwargs = (hyperparams.get("env_kwargs") or {}) | (cli_env_kwargs or {})
    overrides = hyperparams.pop("by_observation", {}).get((cli_env_kwargs or {}).get("observation"), {})
    period_ms = requested_env_kwargs.get("period_ms")
    for limit_ms, period_overrides in overrides.pop("below_period_ms", {}).items():
        if isinstance(period_ms, int | float) and period_ms < limit_ms:
            overrides = overrides | period_overrides
    one_window_overrides = hyperparams.pop("without_windows", {})
    if requested_env_kwargs.get("windows") is None:
        overrides = overrides | one_window_overrides
    saved_hyperparams.pop("by_observation", None)
    saved_hyperparams.pop("without_windows", None)
    for name, value in overrides.items():
        if name not in (manager.custom_hyperparams or {}):
            set_hyperparameter(name, value)

    config_env_kwargs = hyperparams.get("env_kwargs") or {}
    if cli_env_kwargs:
        env_kwargs = config_env_kwargs | cli_env_kwargs
        set_hyperparameter("env_kwargs", env_kwargs)
        manager.args.env_kwargs = env_kwargs  # `enjoy` reads them from the saved arguments
    # The zoo passes the config's `env_kwargs` to the training envs only.
    manager.eval_env_kwargs = config_env_kwargs | manager.eval_env_kwargs

    wrappers = hyperparams.get("env_wrapper") or []
    if not isinstance(wrappers, list):
        wrappers = [wrappers]
    manager._has_user_wrappers = any(wrapper != MASK_WRAPPER for wrapper in wrappers)
    # Evaluation and `enjoy` pass only the observation to `predict`, so the mask must be part of it.
    set_hyperparameter("env_wrapper", wrappers if MASK_WRAPPER in wrappers else [*wrappers, MASK_WRAPPER])

    # `-n` requests a number of timesteps, and tuning evaluates at fixed timesteps. `max_episodes` could end both early.
    has_timestep_budget = manager.n_timesteps > 0 or manager.optimize_hyperparameters
    has_cli_max_episodes = "max_episodes" in (manager.custom_hyperparams or {})
    if has_timestep_budget and "max_episodes" in hyperparams and not has_cli_max_episodes:
        print("The budget is in timesteps, so the config's max_episodes is ignored.")
        set_hyperparameter("max_episodes", None)

    # With the zoo's default, a long run would spend most of its time on evaluations.
    config_eval_freq = hyperparams.pop("eval_freq", manager.eval_freq)
    if manager.eval_freq == ZOO_DEFAULT_EVAL_FREQ:
        manager.eval_freq = int(config_eval_freq)

    for name in INTEGER_HYPERPARAMETERS:
        if isinstance(hyperparams.get(name), float):  # the zoo's configs write large integers as `!!float 1e5`
            hyperparams[name] = int(hyperparams[name])
    return hyperparams, saved_hyperparams


def _load_trial(manager: Any) -> Hyperparameters:
    """Return the hyperparameters of the trial that `--trial-id` selects."""
    if not (manager.storage and manager.study_name):
        raise InputError(f"--trial-id {manager.trial_id} requires --storage and --study-name")
    try:
        return manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
    except LookupError as error:
        raise InputError(
            f"--trial-id: {manager.storage} has no study {manager.study_name!r} with a trial {manager.trial_id} of "
            f"{manager.algo} ({error})"
        ) from error


def _preprocess_hyperparams(original_method: Callable[..., Any], manager: Any, hyperparams: Hyperparameters) -> Any:
    """Replace the zoo's linear schedule with SB3's, so that the saved model loads without the zoo."""
    result = original_method(hyperparams)
    processed_hyperparams = result[0]
    schedule = processed_hyperparams.get("learning_rate")
    if hasattr(schedule, "initial_value"):
        processed_hyperparams["learning_rate"] = LinearSchedule(schedule.initial_value, end=0.0, end_fraction=1.0)
    return result


def _create_envs(original_method: Callable[..., VecEnv], manager: Any, **arguments: Any) -> VecEnv:
    """Use the compiled vector env where it is equivalent, and give the evaluation envs a different seed."""
    env_id = manager.env_name.gym_id
    requested_class = manager.vec_env_class
    is_eval_env = arguments.get("eval_env")
    has_default_setup = requested_class is DummyVecEnv and not (manager.monitor_kwargs or manager._has_user_wrappers)
    if manager.n_envs > 1 and has_default_setup and has_compiled_vector_env(env_id):
        monitor_dir = None if is_eval_env or arguments.get("no_log") else manager.save_path
        env_kwargs = manager.eval_env_kwargs if is_eval_env else manager.env_kwargs
        manager.vec_env_class = lambda env_fns: make_vec_env(env_id, len(env_fns), None, monitor_dir, **env_kwargs)
    try:
        env = original_method(**arguments)
    finally:
        manager.vec_env_class = requested_class
    if is_eval_env and manager.seed is not None:
        env.seed((manager.seed + EVALUATION_SEED_OFFSET) % SEED_MODULUS)
    return env


def _maybe_normalize(original_method: Callable[..., VecEnv], manager: Any, env: VecEnv, eval_env: bool) -> VecEnv:
    """Exclude the mask and the candidates from `VecNormalize`, unless the config sets `norm_obs_keys`."""
    space: Any = env.observation_space
    if has_mask_entry(space):
        normalized_keys = [
            key
            for key, subspace in space.items()
            if isinstance(subspace, spaces.Box) and key not in (MASK_KEY, CANDIDATES_KEY)
        ]
        manager.normalize_kwargs.setdefault("norm_obs_keys", normalized_keys)
    return original_method(env, eval_env)


def _create_callbacks(original_method: Callable[..., None], manager: Any) -> None:
    """Use the progress bar that can count episodes, and add an evaluation at the end of training."""
    original_method()
    callbacks = [ProgressBar() if type(callback) is ProgressBarCallback else callback for callback in manager.callbacks]
    final_evaluations = [FinalEvaluation(callback) for callback in callbacks if isinstance(callback, EvalCallback)]
    manager.callbacks = [*callbacks, *final_evaluations]


def _learn_with_resume(original_method: Callable[..., None], manager: Any, model: Any) -> None:
    """Resume a MaskedDQN from its saved timestep and epsilon, and scale its log interval with the number of envs."""
    learn_kwargs: dict[str, Any] = {"reset_num_timesteps": True}
    if isinstance(model, MaskedDQN):
        log_interval = SB3_DEFAULT_LOG_INTERVAL * model.n_envs
        if model.max_episodes is not None:
            log_interval = min(log_interval, max(model.max_episodes // MIN_LOG_ENTRIES, SB3_DEFAULT_LOG_INTERVAL))
        learn_kwargs = {
            "reset_num_timesteps": not manager.continue_training,
            "log_interval": log_interval,
            "gentle_resume": manager.continue_training,
        }
    # The zoo's method only calls `model.learn` and `model.env.close`, and has no parameter for these arguments.
    model_proxy = SimpleNamespace(
        learn=functools.partial(model.learn, **learn_kwargs),
        env=SimpleNamespace(close=functools.partial(_close_env, model.env)),
    )
    with name_path_on_full_disk(manager.save_path):
        original_method(model_proxy)


def _close_env(env: VecEnv) -> None:
    # Ctrl-C also terminates the workers of a SubprocVecEnv. An error here would prevent the zoo from saving the model.
    with contextlib.suppress(ConnectionError):
        env.close()


def _save_trained_model(original_method: Callable[..., None], manager: Any, model: Any) -> None:
    """Save the model, and print its path and the commands that use it."""
    with name_path_on_full_disk(manager.save_path):
        original_method(model)
    env_name = str(manager.env_name)
    run_directory = Path(manager.save_path)
    model_path = str(run_directory / f"{env_name}.zip")
    run_id = run_directory.name.rpartition("_")[2]
    commands = {}
    if env_name.startswith("NRSlice") and isinstance(model, MaskedDQN):
        has_windows = manager.env_kwargs.get("windows") is not None
        scenario = manager.env_kwargs.get("scenario") or ("fading-slices" if has_windows else "training-cell")
        scenario_argument = scenario if isinstance(scenario, str) else "CELL.yml"
        command_name = "simulate" if has_windows else "schedule"
        commands["Schedule a cell"] = ["sb3-nr", command_name, scenario_argument, "--scheduler", model_path]
    if run_id.isdigit():  # `enjoy` cannot find a run that has a `--uuid`
        experiment_options = ["--algo", manager.algo, "--env", manager.env_name.gym_id]
        run_options = ["-f", manager.log_folder, "--exp-id", run_id, "-n", "200"]
        if gym_packages := getattr(manager.args, "gym_packages", None):
            run_options += ["--gym-packages", *gym_packages]
        commands["Run the policy"] = ["python", "-m", "rl_zoo3.enjoy", *experiment_options, *run_options]
    commands["Plot the logs"] = ["tensorboard", "--logdir", manager.tensorboard_log]
    print(f"\nThe model is {model_path}")
    for label, command in commands.items():
        print(f"  {label + ':':17}{shlex.join(command)}")


class FinalEvaluation(BaseCallback):
    """Evaluate once more at the end of training, so that a short run also has a model for `--load-best`.

    A run with `max_episodes` may end before its first periodic evaluation, so it is evaluated at its start too. The
    zoo's `all_plots` skips a run that has only one evaluation.

    :param eval_callback: The run's periodic evaluation.
    """

    def __init__(self, eval_callback: EvalCallback) -> None:
        super().__init__()
        self._eval_callback = eval_callback

    def _on_training_start(self) -> None:
        if getattr(self.model, "max_episodes", None) is not None:
            self._run_evaluation()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._eval_callback.n_calls % self._eval_callback.eval_freq != 0:
            self._run_evaluation()

    def _run_evaluation(self) -> None:
        # `on_step` increments `n_calls`, and evaluates at each multiple of `eval_freq`.
        self._eval_callback.n_calls = self._eval_callback.eval_freq - 1
        self._eval_callback.on_step()


EXTENSIONS: dict[str, Callable[..., Any]] = {
    "__init__": _init_manager,
    "read_hyperparameters": _read_hyperparameters,
    "_preprocess_hyperparams": _preprocess_hyperparams,
    "create_envs": _create_envs,
    "_maybe_normalize": _maybe_normalize,
    "create_callbacks": _create_callbacks,
    "learn": _learn_with_resume,
    "save_trained_model": _save_trained_model,
}
