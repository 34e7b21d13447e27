"""Drop a scenario's UE groups: by a propagation model or from a file's rows, and in all or for each cell."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.link.layouts.geometry import Geometry, compute_geometry_sinr_db, drop_ues
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.paths import SiteLinks, sample_paths
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.link.rng import UeGenerator, derive_seed

_MAX_CANDIDATE_COUNT = 20_000  # of one UE group, which bounds the memory of a drop
# A `coupling_loss` file has no directions, so a link gets a random one within a sector, at this distance.
_FILE_SECTOR_WIDTH_RAD = 2 * math.pi / 3
_FILE_DISTANCE_M = 150


class GroupDrop(NamedTuple):
    """What an entry of `ues` requires of the drop."""

    ue_count: int  # in all cells together
    count_per_cell: int | None = None  # if set, cell i % cell_count serves the group's UE i
    positions_m: Sequence[Sequence[float]] = ()  # the x, y and optional height of the first UEs


def drop_ue_groups(
    layout: Layout,
    groups: Sequence[GroupDrop],
    bandwidth_mhz: float,
    seed: np.random.SeedSequence,
    array: GnbArray | None = None,
) -> Geometry:
    """Drop the UEs of all groups, in order. No UE depends on the size of any group.

    :param layout: The layout.
    :param groups: The UE groups.
    :param bandwidth_mhz: The channel bandwidth, for the geometry SINR.
    :param seed: The seed of the drop.
    :param array: Each cell's array.
    """
    if layout.coupling_loss is not None:
        geometry = _drop_on_file_rows(layout, groups, bandwidth_mhz, seed)
        return geometry if array is None else geometry._replace(paths=_sample_file_paths(layout, groups, seed))
    # A group's candidates are a fixed random sequence. It is extended until every cell serves enough of them.
    candidate_counts = [group.ue_count for group in groups]
    while True:
        first_indices = np.cumsum([0, *candidate_counts])
        positions_m = np.full((first_indices[-1], 3), np.nan)  # NaN where a coordinate is not given
        for group, first_index in zip(groups, first_indices, strict=False):
            for candidate_index, position_m in enumerate(group.positions_m, first_index):
                positions_m[candidate_index, : len(position_m)] = position_m
        candidates = drop_ues(layout, positions_m, bandwidth_mhz, seed, candidate_counts, array)

        selections = []
        for group_index, serving_cells in enumerate(np.split(candidates.serving_cell, first_indices[1:-1])):
            selected_indices = _select_candidates(serving_cells, layout.cell_count, groups[group_index].count_per_cell)
            if selected_indices is None:
                candidate_counts[group_index] *= 2
            else:
                selections.append(first_indices[group_index] + selected_indices)
        if len(selections) == len(groups):
            return candidates.select_ues(np.concatenate(selections))


def _select_candidates(serving_cells: np.ndarray, cell_count: int, count_per_cell: int | None) -> np.ndarray | None:
    """Return the indices of the candidates that become a group's UEs, or None if more candidates are needed."""
    if count_per_cell is None:
        return np.arange(len(serving_cells))
    served_counts = np.bincount(serving_cells, minlength=cell_count)
    if served_counts.min() >= count_per_cell:
        first_indices = [
            np.flatnonzero(serving_cells == cell_index)[:count_per_cell] for cell_index in range(cell_count)
        ]
        return np.column_stack(first_indices).ravel()
    if 2 * len(serving_cells) <= _MAX_CANDIDATE_COUNT:
        return None
    raise InputError(
        f"count_per_cell: cell {served_counts.argmin()} is the strongest at only {served_counts.min()} of "
        f"{len(serving_cells):,} random positions; move its site, or give `count`"
    )


def _drop_on_file_rows(
    layout: Layout, groups: Sequence[GroupDrop], bandwidth_mhz: float, seed: np.random.SeedSequence
) -> Geometry:
    losses_db = layout.file_losses_db
    row_count, cell_count = losses_db.shape
    serving_cells = losses_db.argmin(axis=1)
    selections = []
    for group_index, group in enumerate(groups):
        group_seed = derive_seed(seed, "rows", group_index)
        if group.count_per_cell is None:
            selections.append(_sample_rows(np.arange(row_count), group.ue_count, group_seed))
            continue
        rows_by_cell = []
        for cell_index in range(cell_count):
            served_rows = np.flatnonzero(serving_cells == cell_index)
            if len(served_rows) == 0:
                raise InputError(
                    f"count_per_cell: cell {cell_index} is the strongest in no row of {layout.coupling_loss}; "
                    "add a row that it serves, or give `count`"
                )
            cell_seed = derive_seed(group_seed, "cell", cell_index)
            rows_by_cell.append(_sample_rows(served_rows, group.count_per_cell, cell_seed))
        selections.append(np.column_stack(rows_by_cell).ravel())
    row_indices = np.concatenate(selections)
    return Geometry(
        coupling_loss_db=losses_db[row_indices],
        serving_cell=serving_cells[row_indices],
        geometry_sinr_db=compute_geometry_sinr_db(layout, losses_db[row_indices], bandwidth_mhz),
        ue_positions_m=np.full((len(row_indices), 3), np.nan),
        cell_positions_m=np.full((cell_count, 2), np.nan),
        cell_azimuths_deg=np.full(cell_count, np.nan),
        position_indices=row_indices,
    )


def _sample_file_paths(layout: Layout, groups: Sequence[GroupDrop], seed: np.random.SeedSequence) -> np.ndarray:
    """Sample the paths of a `coupling_loss` file's links, as those of outdoor UEs in UMa without line of sight."""
    group_sizes = [group.ue_count for group in groups]
    rng = UeGenerator(seed, "path", group_sizes)
    shape = (sum(group_sizes), layout.cell_count)
    deployment = layout.deployment
    links = SiteLinks(
        model="uma",
        carrier_ghz=deployment.carrier_ghz,
        site_height_m=deployment.site_height_m,
        volume_per_surface_m=math.nan,
        offsets_m=_FILE_DISTANCE_M * np.exp(1j * _FILE_SECTOR_WIDTH_RAD * (rng.random(shape) - 0.5)),
        ue_height_m=np.full((shape[0], 1), deployment.ue_height_m),
        is_indoor=np.zeros((shape[0], 1), bool),
        is_los=np.zeros(shape, bool),
        shadowing_scores=rng.standard_normal(shape),
    )
    return sample_paths(links, rng)


def _sample_rows(row_indices: np.ndarray, ue_count: int, seed: np.random.SeedSequence) -> np.ndarray:
    """Sample a row for each UE without replacement, and start over whenever all rows are used."""
    rng = np.random.default_rng(seed)
    permutations = [rng.permutation(row_indices) for _ in range(math.ceil(ue_count / len(row_indices)))]
    return np.concatenate(permutations)[:ue_count]
