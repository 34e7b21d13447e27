"""How many more UEs `tuned` and `learned` expect to schedule at an occasion."""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.mac.resource_grid import SlotGrants


@inline_kernel
def count_remaining_grants(grants: SlotGrants) -> int:
    """Return `GridTotals.remaining_grants`, without a last DCI that fits only below the mean aggregation level.

    A scheduler that keeps the last UE grant for a large flow thus keeps enough CCEs for it.

    :param grants: The grants so far.
    """
    totals = grants.totals[0]
    return min(totals.remaining_grants, max(totals.free_cces // totals.mean_aggregation_level, 1))
