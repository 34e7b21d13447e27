"""The scenario schema, its loader, the scenario generators and the shipped scenarios."""

from sb3_nr.scenario.loader import ScenarioSpec, list_shipped_scenarios, load_scenario, load_slicing_scenario
from sb3_nr.scenario.schema import Scenario

__all__ = ["Scenario", "ScenarioSpec", "list_shipped_scenarios", "load_scenario", "load_slicing_scenario"]
