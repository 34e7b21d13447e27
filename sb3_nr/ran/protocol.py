"""The commands of OCUDU's remote control interface, which is JSON over a WebSocket."""

import re
from typing import Any, NamedTuple

SUBSCRIBE_COMMAND = "metrics_subscribe"
SET_RATIOS_COMMAND = "rrm_policy_ratio_set"
MIN_RATIO_KEY = "min_prb_policy_ratio"
MAX_RATIO_KEY = "max_prb_policy_ratio"
MEMBERS_KEY = "rRMPolicyMemberList"

MAX_SST = 255
NO_SD = 0xFFFFFF  # the highest slice differentiator stands for none (TS 23.003 28.4.2)


class SliceId(NamedTuple):
    """A slice of the network: a PLMN and an S-NSSAI (TS 23.003 28.4.2)."""

    plmn: str
    sst: int  # the slice/service type
    sd: int  # the slice differentiator, or NO_SD

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.to_json().items())

    def to_json(self) -> dict[str, Any]:
        """Return the slice as an entry of a command's member list."""
        return {"plmn": self.plmn, "sst": self.sst} | ({} if self.sd == NO_SD else {"sd": self.sd})


def is_valid_plmn(plmn: str) -> bool:
    """Return whether a text is an MCC of three digits and an MNC of two or three (TS 23.003 2.2).

    :param plmn: The text.
    """
    return re.fullmatch("[0-9]{5,6}", plmn) is not None


def build_ratio_command(slice_id: SliceId, min_ratio: int, max_ratio: int) -> dict[str, Any]:
    """Return the command that sets a slice's quota. It has both ratios, since the gNB resets an absent one.

    :param slice_id: The slice.
    :param min_ratio: The minimum, in percent of the PRBs.
    :param max_ratio: The maximum, in percent of the PRBs.
    :raises ValueError: If the gNB would reject the ratios, or would ignore them and still reply with success.
    """
    if not (type(min_ratio) is type(max_ratio) is int and 0 <= min_ratio <= max_ratio <= 100):
        raise ValueError(f"ratios must be integers with 0 <= min <= max <= 100, not {min_ratio!r} and {max_ratio!r}")
    policies = {
        "resourceType": "PRB",
        MEMBERS_KEY: [slice_id.to_json()],
        MIN_RATIO_KEY: min_ratio,
        MAX_RATIO_KEY: max_ratio,
    }
    return {"cmd": SET_RATIOS_COMMAND, "policies": policies}
