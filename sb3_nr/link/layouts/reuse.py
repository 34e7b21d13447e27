"""The `frequency_reuse` entry of a scenario, and the plan that gives each cell one part of the carrier."""

from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sb3_nr._utils.strict_model import StrictModel
from sb3_nr.link.layouts.geometry import drop_ues
from sb3_nr.link.layouts.spec import Layout

MAX_REUSE_FACTOR = 7
_PLANNING_UES_PER_CELL = 40
_PLANNING_BANDWIDTH_MHZ = 20  # the losses do not depend on it
_PLANNING_START_COUNT = 20  # of the local search


class FrequencyReuse(StrictModel):
    """Divides the carrier into `factor` bands, and gives each cell one of them."""

    scheme: Literal["hard", "soft"]
    """With `hard`, a cell uses only its band. With `soft`, only its edge UEs keep to that band."""
    factor: int = Field(default=3, ge=2, le=MAX_REUSE_FACTOR)
    """The number of bands. Each needs at least one RBG."""
    edge_boost_db: float = Field(default=3.0, ge=0, le=12)
    """With `soft`, the downlink power per PRB in the cell's band over that in the other bands."""
    edge_threshold_db: float = Field(default=3.0, ge=0, le=30)
    """With `soft`, a UE is at the edge if its cell's RSRP exceeds the strongest neighbour's by less than this."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.scheme == "hard":
            self.require_defaults(("edge_boost_db", "edge_threshold_db"), "applies only to `scheme: soft`")
        return self


def assign_cell_bands(layout: Layout, factor: int) -> np.ndarray:
    """Return the index of each cell's band. It depends on the layout alone, and not on a run's UEs.

    If the sites have as many sectors as there are bands, a cell has the band of its sector. Otherwise a local search
    minimises the interference within the bands.

    :param layout: The layout.
    :param factor: The number of bands.
    """
    if layout.deployment.sectors == factor:
        return np.arange(layout.cell_count) % factor
    if layout.coupling_loss is not None:
        return _minimize_interference(layout.file_losses_db, factor)
    return _assign_by_model(layout, factor)


@lru_cache(maxsize=32)
def _assign_by_model(layout: Layout, factor: int) -> np.ndarray:
    positions_m = np.full((_PLANNING_UES_PER_CELL * layout.cell_count, 3), np.nan)
    unshadowed_layout = layout.model_copy(update={"shadowing": False})
    geometry = drop_ues(unshadowed_layout, positions_m, _PLANNING_BANDWIDTH_MHZ, np.random.SeedSequence(0))
    return _minimize_interference(geometry.coupling_loss_db, factor)


def _minimize_interference(losses_db: np.ndarray, factor: int) -> np.ndarray:
    """Colour the cells, given the losses by [position, cell], so that the cells of a colour interfere least."""
    cell_count = losses_db.shape[1]
    relative_gains = 10 ** ((losses_db.min(axis=1, keepdims=True) - losses_db) / 10)
    weights = np.zeros((cell_count, cell_count))
    np.add.at(weights, losses_db.argmin(axis=1), relative_gains)
    weights = weights + weights.T
    np.fill_diagonal(weights, 0)

    rng = np.random.default_rng(0)
    colourings = []
    for _ in range(_PLANNING_START_COUNT):
        band_indices = rng.permutation(cell_count) % factor
        has_changed = True
        while has_changed:
            has_changed = False
            for cell_index in range(cell_count):
                costs = np.bincount(band_indices, weights[cell_index], factor)
                if costs.min() < costs[band_indices[cell_index]]:
                    band_indices[cell_index] = costs.argmin()
                    has_changed = True
        colourings.append(band_indices)
    return min(colourings, key=lambda band_indices: weights[band_indices[:, None] == band_indices].sum())
