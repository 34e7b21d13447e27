"""The parameters of the joint allocation. `scripts/tune_slot_heuristic.py --scheduler coordinated` finds them."""

from typing import NamedTuple


class JointParameters(NamedTuple):
    """The constants of the joint allocation."""

    overload_factor: float = 0.122  # on a bit's value, if the flow's queue grows faster than the carrier could serve it
    value_decay: float = 0.264  # the fraction of that value that is gone once the plan holds all of the link's data
    loss_price: float = 1.484  # the factor on the other links' loss
    uplink_loss_price: float = 0.992
    max_forced_rbgs: float = 0.535  # a link with an SLA that needs no more is planned whatever the others lose
    packing_bonus: float = 0.638  # in bits per resource element, for such a link in an RBG that is partly used
    # The interference that is predicted in any case, as a fraction of that which a CSI report assumes
    interference_floor: float = 0.033
    array_interference_floor: float = 0.2  # with a gNB array, whose beams RSRP reports do not describe
