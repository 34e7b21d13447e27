"""Run many jobs on all cores or on a Ray cluster, and reuse each result while its inputs are unchanged."""

from sb3_nr.evaluation.campaign.jobs import Job, report_progress
from sb3_nr.evaluation.campaign.runner import Campaign, Outcome

__all__ = ["Campaign", "Job", "Outcome", "report_progress"]
