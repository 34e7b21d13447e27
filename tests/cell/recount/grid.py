"""Checks of how simultaneous grants share the resource grid."""

from functools import reduce
from itertools import combinations
from operator import or_

from recount.config import get_direction


def check_overlaps(run):
    """Grants share no resource element, unless a downlink mini-slot pre-empts a running grant."""
    for earlier, later in list_overlaps(run):
        pair = f"{earlier} and {later}"
        assert run.config.document.get("preemption"), f"grants overlap without `preemption`: {pair}"
        assert later.row.direction == "down", f"uplink grants overlap: {pair}"
        assert earlier.start < later.start, f"grants overlap from their first symbol: {pair}"
        assert earlier.row.preempted, f"the overwritten grant is not marked as preempted: {pair}"


def check_preempted_flags(run):
    """A grant is marked as preempted only if a later one overlaps it."""
    overwritten_grants = {earlier for earlier, _ in list_overlaps(run)}
    for grant in run.grants:
        assert not grant.row.preempted or grant in overwritten_grants, f"nothing overwrites this grant: {grant}"


def check_one_grant_per_ue(run):
    """A UE has one grant at a time in each direction."""
    latest_by_link = {}
    for grant in run.grants:
        latest = latest_by_link.get(grant.link)
        assert latest is None or latest.end <= grant.start, f"a UE has two grants at once: {latest} and {grant}"
        latest_by_link[grant.link] = grant


def check_guard_prbs(run):
    """`guard_prbs` PRBs of the wider spacing separate simultaneous grants of different numerologies."""
    for interval in run.intervals:
        for (earlier, earlier_mask), (later, later_mask) in combinations(interval.unit_masks.items(), 2):
            if earlier.row.numerology == later.row.numerology:
                continue
            guard_units = run.config.guard_prbs << max(earlier.row.numerology, later.row.numerology)
            for distance in range(1, guard_units + 1):
                neighbour_mask = later_mask << distance | later_mask >> distance
                assert not earlier_mask & neighbour_mask, f"the guard is too narrow between {earlier} and {later}"


def check_quotas(run):
    """The log does not say which slices a block carries, so the grants of a link with several give only bounds."""
    config = run.config
    names_by_link = {link: {sla["name"] for sla in slices} for link, slices in config.slices_by_link.items()}
    carrier_prbs = config.get_prb_count(config.numerology)
    carrier_units = config.get_max_unit_count(config.ue_numerologies)
    for name, quota in config.document.get("quotas", {}).items():
        directions = {get_direction(sla) for _, sla in config.flows if sla["name"] == name}
        max_units = carrier_units * (carrier_prbs * quota.get("max", 100) // 100) / carrier_prbs
        max_other_units = carrier_units - (carrier_prbs * quota.get("dedicated", 0) // 100 << config.numerology)
        if config.ue_numerologies != {config.numerology}:  # each numerology rounds the quota down to its own PRBs
            max_other_units += 1 << max(config.ue_numerologies)
        for interval in run.intervals:
            if interval.direction not in directions:
                continue
            masks = interval.unit_masks.items()
            if "max" in quota:
                slice_units = count_units(mask for grant, mask in masks if names_by_link[grant.link] == {name})
                assert slice_units <= max_units, f"slice {name} exceeds its max: {interval}"
            if "dedicated" in quota:
                other_units = count_units(mask for grant, mask in masks if name not in names_by_link[grant.link])
                assert other_units <= max_other_units, f"{name}'s PRBs are used: {interval}"


def count_units(unit_masks):
    return reduce(or_, unit_masks, 0).bit_count()


def list_overlaps(run):
    """Return the pairs of grants that share a resource element, each in order of their start."""
    return [
        (earlier, later)
        for interval in run.intervals
        for (earlier, earlier_mask), (later, later_mask) in combinations(interval.unit_masks.items(), 2)
        if earlier_mask & later_mask
    ]
