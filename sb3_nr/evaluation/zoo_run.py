"""Run the zoo's training script inside a campaign's worker."""

import io
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization
from yaml import YAMLError

from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.campaign import report_progress
from sb3_nr.zoo import register
from sb3_nr.zoo.checkpoints import add_checkpoint_callback

_TEST_SEED = 2_000_000  # the zoo evaluates during training on seeds near 1,000,000
_PROGRESS_INTERVAL_S = 1


class _TrainingCurveCallback(BaseCallback):
    """Records the training curve, and reports progress to the campaign."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._last_report_time_s = time.monotonic()
        self.curve: dict[str, Any] = {"episode_steps": [], "episode_rewards": [], "episode_metrics": {}}

    def _on_step(self) -> bool:
        for info in self.locals.get("infos", ()):
            if "episode" in info:
                self.curve["episode_steps"].append(self.num_timesteps)
                self.curve["episode_rewards"].append(float(info["episode"]["r"]))
                for tag, value in info.get("metrics", {}).items():
                    self.curve["episode_metrics"].setdefault(tag, []).append(value)
        if time.monotonic() - self._last_report_time_s > _PROGRESS_INTERVAL_S:
            self._last_report_time_s = time.monotonic()
            report_progress(self._directory, min(1, 1 - self.model._current_progress_remaining))
        return True


def run_zoo_training(
    directory: Path, arguments: Sequence[str], config: Path | None, test_episodes: int
) -> dict[str, Any]:
    """Run `rl_zoo3.train` in this process, and test the final model.

    :param directory: The job's directory, which becomes the zoo's log folder.
    :param arguments: The script's command-line arguments.
    :param config: A zoo config that replaces the algorithm's default one.
    :param test_episodes: Number of episodes on which the final model is tested.
    :return: The value that `sb3_nr.evaluation.training.create_training_job` describes.
    """
    register()
    script: Any = import_module("rl_zoo3.train")
    curve_callback = _TrainingCurveCallback(directory)
    result: dict[str, Any] = {}
    job_log = sys.stderr
    argparse_output = io.StringIO()

    class CampaignExperimentManager(script.ExperimentManager):
        def setup_experiment(self) -> Any:
            sys.stderr = job_log  # argparse has accepted the arguments
            return super().setup_experiment()

        def learn(self, model: BaseAlgorithm) -> None:
            self.callbacks.append(curve_callback)
            add_checkpoint_callback(self)  # also for algorithms from other packages
            super().learn(model)

        def save_trained_model(self, model: BaseAlgorithm) -> None:
            super().save_trained_model(model)
            result["model"] = Path(self.save_path, f"{self.env_name}.zip").relative_to(directory).as_posix()
            result["test_rewards"] = _test_model(self, model, test_episodes) if test_episodes else []

    # Workers that share one GPU would wait for each other. A `--device` in `arguments` overrides this default.
    argv = ["train", "--device", "cpu", *arguments, "--log-folder", str(directory)]
    if config is not None:
        argv += ["--conf-file", str(config)]
    # The script reads only `sys.argv`, and has no hook for callbacks.
    original_argv = sys.argv
    original_manager_class = script.ExperimentManager
    sys.argv = argv
    script.ExperimentManager = CampaignExperimentManager
    try:
        with redirect_stderr(argparse_output):
            script.train()
    except SystemExit as error:
        raise InputError(argparse_output.getvalue().rpartition("train: error: ")[2].strip() or error) from error
    except (ValueError, TypeError, ImportError, NameError, YAMLError) as error:
        if curve_callback.n_calls:  # training has started, so the settings were valid
            raise
        raise InputError(f"the zoo cannot set this run up: {error}") from error
    finally:
        sys.argv = original_argv
        script.ExperimentManager = original_manager_class
    return result | curve_callback.curve


def _test_model(manager: Any, model: BaseAlgorithm, episode_count: int) -> Any:
    """Return the reward of each test episode."""
    env = manager.create_envs(1, eval_env=True)
    if model.get_vec_normalize_env() is not None:
        sync_envs_normalization(model.get_env(), env)  # type: ignore[arg-type]
    env.seed(_TEST_SEED)
    rewards, _ = evaluate_policy(model, env, episode_count, deterministic=True, return_episode_rewards=True)
    env.close()
    return rewards
