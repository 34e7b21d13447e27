"""The render modes and the bar chart that the envs share."""

from typing import Any

import numpy as np

from sb3_nr._utils.errors import InputError

BAR_WIDTH_PIXELS = 400
_BAR_RGB = (0, 114, 178)
_BACKGROUND_RGB = (255, 255, 255)


def validate_render_mode(render_mode: str | None, metadata: dict[str, Any]) -> None:
    """Raise `InputError` unless an env supports a render mode.

    :param render_mode: The requested mode, or None for no rendering.
    :param metadata: The env's `metadata`.
    """
    if render_mode not in (None, *metadata["render_modes"]):
        raise InputError(f"render_mode must be one of {metadata['render_modes']} or None, not {render_mode!r}")


def render_bars(is_filled: np.ndarray) -> np.ndarray:
    """Return the RGB image of a bar chart.

    :param is_filled: Whether a pixel belongs to a bar, indexed by [y, x].
    """
    return np.where(is_filled[..., None], _BAR_RGB, _BACKGROUND_RGB).astype(np.uint8)
