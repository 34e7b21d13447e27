"""The only code that changes a gNB: it checks each command, and records what it has to restore."""

from collections.abc import Sequence

from sb3_nr.envs.quota_ocudu import Ratios
from sb3_nr.ran.connection import CommandError, GnbConnection
from sb3_nr.ran.protocol import SliceId, build_ratio_command


class QuotaWriter:
    """Sets the quotas of a gNB's slices, one command for each, so that the minima never add up to more than 100%.

    Quotas cannot be read back. A slice that has had no command is assumed to have its original quota.

    :param slice_ids: The slices.
    :param original_ratios: The quota of each slice that `restore_ratios` sets.
    """

    def __init__(self, slice_ids: Sequence[SliceId], original_ratios: Sequence[Ratios]) -> None:
        self._slice_ids = slice_ids
        self._original_ratios = original_ratios
        self.ratios = list(original_ratios)
        """The quota of each slice that the gNB has last confirmed."""
        self.changed_indices: set[int] = set()
        """The slices that have had a command since they were last restored."""
        # The highest minimum that each slice may have, since a command without a reply may have been applied
        self._min_bounds = [ratios.min for ratios in original_ratios]

    def set_ratios(self, connection: GnbConnection, all_ratios: Sequence[Ratios]) -> None:
        """Send the quotas that the gNB is not known to have, and stop at the first `CommandError`.

        :param connection: The connection to the gNB.
        :param all_ratios: The quota of each slice.
        """
        for slice_index in self._order_slices(all_ratios):
            if slice_index not in self.changed_indices or all_ratios[slice_index] != self.ratios[slice_index]:
                self._send_ratios(connection, slice_index, all_ratios[slice_index])

    def restore_ratios(self, connection: GnbConnection) -> None:
        """Send the original quota of every changed slice. The first `CommandError` is raised after all were tried.

        :param connection: The connection to the gNB.
        """
        errors = []
        for slice_index in self._order_slices(self._original_ratios):
            if slice_index in self.changed_indices:
                try:
                    self._send_ratios(connection, slice_index, self._original_ratios[slice_index])
                    self.changed_indices.remove(slice_index)
                except CommandError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _order_slices(self, all_ratios: Sequence[Ratios]) -> list[int]:
        """Return the slices' indices, with those first whose minimum falls."""
        return sorted(range(len(all_ratios)), key=lambda index: all_ratios[index].min - self._min_bounds[index])

    def _send_ratios(self, connection: GnbConnection, slice_index: int, ratios: Ratios) -> None:
        slice_id = self._slice_ids[slice_index]
        command = build_ratio_command(slice_id, ratios.min, ratios.max)
        min_sum = sum(self._min_bounds) - self._min_bounds[slice_index] + ratios.min
        if min_sum > 100:
            raise CommandError(f"a minimum of {ratios.min}% for {slice_id} would make the minima add up to {min_sum}%")
        self.changed_indices.add(slice_index)
        self._min_bounds[slice_index] = max(self._min_bounds[slice_index], ratios.min)
        connection.send_command(command)
        self._min_bounds[slice_index] = ratios.min
        self.ratios[slice_index] = ratios
