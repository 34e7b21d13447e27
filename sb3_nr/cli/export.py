"""`sb3-nr export`."""

import pickle
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.pretrained import pretrained
from sb3_nr.cli.options import JsonOption
from sb3_nr.cli.output import print_json, print_table, redirect_stdout_to_stderr

_DEFAULT_ENV_ID = "NRQoS-v0"  # that of the slot scheduler `learned`


def export_model(
    model: Annotated[
        str, typer.Argument(help="`learned`, or a saved MaskedDQN or RecurrentDQN. Loading a file can run code.")
    ],
    out: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    vec_normalize: Annotated[
        Path | None, typer.Option(help="A saved VecNormalize that overrides the model's. Loading it can run code.")
    ] = None,
    env_id: Annotated[
        str | None,
        typer.Option("--env", help="The env whose shipped model `learned` stands for.", show_default=_DEFAULT_ENV_ID),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Export a model's greedy policy to ONNX, with its VecNormalize, and with the action mask as an input."""
    if out.suffix.lower() != ".onnx":  # swapped arguments must not overwrite the model
        raise typer.BadParameter(f"the name must end in .onnx, but is {out.name!r}", param_hint="OUT")
    if env_id is not None and model != "learned":
        raise typer.BadParameter(f"it applies only to `learned`, but the model is {model!r}", param_hint="--env")
    model_path = pretrained(env_id or _DEFAULT_ENV_ID) if model == "learned" else Path(model)
    from sb3_nr.deployment.export import export_onnx
    from sb3_nr.deployment.loading import load_model

    with redirect_stdout_to_stderr():
        agent = load_model(model_path, device="cpu")
        # A zip of SB3's DQN or of sb3-nr 0.1.0 does not contain the statistics.
        if vec_normalize is None and agent.normalization is None:
            vec_normalize = _find_vec_normalize(model_path)
        normalization = agent.normalization if vec_normalize is None else _load_normalization(vec_normalize)
        tensors = export_onnx(agent.policy, out, normalization)
    if as_json:
        print_json({"path": str(out), "normalizes": normalization is not None, "tensors": tensors})
        return
    rows = [
        (tensor["role"], tensor["name"], tensor["type"], " x ".join(map(str, tensor["shape"]))) for tensor in tensors
    ]
    title = f"Wrote {out}, {'with' if normalization else 'without'} VecNormalize"
    print_table(title, ("role", "name", "type", "shape"), rows)


def _find_vec_normalize(model_path: Path) -> Path | None:
    """Return the VecNormalize file that SB3's `CheckpointCallback` or the zoo saved with a model, if there is one."""
    checkpoint_path = model_path.with_name(re.sub(r"(\d+_steps)$", r"vecnormalize_\1.pkl", model_path.stem))
    zoo_paths = [path for path in model_path.parent.glob("*/vecnormalize.pkl") if path.with_name("args.yml").is_file()]
    for path in (checkpoint_path, *zoo_paths):
        if path.suffix == ".pkl" and path.is_file():
            return path
    return None


def _load_normalization(path: Path) -> dict[str, Any] | None:
    from stable_baselines3.common.vec_env import VecNormalize

    from sb3_nr.masked_dqn.save_util import get_normalization

    try:
        vec_normalize = pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError, ImportError, AttributeError) as error:
        raise InputError(f"{path} is not a saved VecNormalize, or it is corrupt ({error}).") from error
    if not isinstance(vec_normalize, VecNormalize):
        raise InputError(f"{path} contains a {type(vec_normalize).__name__}, not a VecNormalize.")
    return get_normalization(vec_normalize)
