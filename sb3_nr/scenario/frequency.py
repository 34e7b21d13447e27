"""The defaults and constraints between a layout's `carrier_ghz` and the carrier's other keys."""

from typing import TYPE_CHECKING, Any

from sb3_nr import nr
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.nr.carrier import FR2_2_CARRIERS, FR2_2_MIN_GHZ, TYPICAL_CARRIERS_GHZ, find_frequency_range

if TYPE_CHECKING:
    from sb3_nr.scenario.schema import Scenario


def apply_frequency_range_default(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a scenario's keys with the `frequency_range` of its layout's `carrier_ghz`, if only that is given.

    :param fields: The keys before validation. Values of a wrong type are left for field validation to report.
    """
    layout = fields.get("layout")
    if isinstance(layout, Layout):
        layout = layout.model_dump(exclude_unset=True)
    carrier_ghz = layout.get("carrier_ghz") if isinstance(layout, dict) else None
    if fields.get("frequency_range") is not None or not isinstance(carrier_ghz, int | float):
        return fields
    return fields | {"frequency_range": find_frequency_range(carrier_ghz)}


def apply_carrier_default(layout: Layout, frequency_range: int) -> Layout:
    """Return a layout whose default `carrier_ghz` lies in a frequency range. Each model's own lies in range 1.

    :param layout: The scenario's layout.
    :param frequency_range: 1 or 2.
    """
    return layout.apply_defaults(carrier_ghz=TYPICAL_CARRIERS_GHZ[2] if frequency_range == 2 else None)


def validate_carrier_frequency(scenario: Scenario) -> None:
    """Raise `ValueError` unless the standard lists the carrier at the `carrier_ghz` that the layout gives.

    :param scenario: A scenario that is scheduled slot by slot.
    """
    if scenario.layout is None or "carrier_ghz" not in scenario.layout.model_fields_set:
        return
    carrier_ghz = scenario.carrier_ghz
    frequency_range = find_frequency_range(carrier_ghz)
    prefix = f"layout.carrier_ghz: {carrier_ghz:g} GHz lies in frequency range {frequency_range}"
    if frequency_range != scenario.resolved_frequency_range:
        raise ValueError(f"{prefix}, but frequency_range is {scenario.resolved_frequency_range}")
    carriers = [
        (bandwidth_mhz, numerology)
        for bandwidth_mhz, carrier_range in nr.CARRIERS
        if carrier_range == frequency_range
        for numerology in nr.get_carrier_numerologies(bandwidth_mhz, frequency_range)
    ]
    if carrier_ghz > FR2_2_MIN_GHZ:
        prefix += "-2"
        carriers = list(FR2_2_CARRIERS)
    numerologies = [numerology for bandwidth_mhz, numerology in carriers if bandwidth_mhz == scenario.bandwidth_mhz]
    if not numerologies:
        bandwidths_mhz = sorted({bandwidth_mhz for bandwidth_mhz, _ in carriers})
        raise ValueError(f"{prefix}, where bandwidth_mhz must be one of {bandwidths_mhz}, not {scenario.bandwidth_mhz}")
    if scenario.numerology not in numerologies:
        raise ValueError(
            f"{prefix}, where the numerology of a {scenario.bandwidth_mhz} MHz carrier must be one of {numerologies}, "
            f"not {scenario.numerology}"
        )
