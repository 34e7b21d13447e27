"""The rank and the beam of a grant. With a gNB array, both follow the link's CSI reports."""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.mac.gnb_state import LinkState
from sb3_nr.mac.grant import Grant


@inline_kernel
def apply_reported_precoder(link: LinkState, grant: Grant) -> None:
    """Give a grant the rank and the beam of its link's latest CSI report.

    :param link: The link's state.
    :param grant: Its grant.
    """
    grant.profile_index = link.profile_index
    grant.layers = link.layers
    grant.beam_index = link.beam_index


@inline_kernel
def keep_rank(link: LinkState, grant: Grant, earlier_grant: Grant) -> None:
    """Give a grant an earlier one's rank. A reported beam belongs to one rank, so another rank keeps its beam too.

    :param link: The link's state.
    :param grant: A retransmission, or an occasion of a configured grant.
    :param earlier_grant: The previous transmission, or the configuration.
    """
    grant.profile_index = earlier_grant.profile_index
    grant.layers = earlier_grant.layers
    grant.beam_index = link.beam_index if link.layers == earlier_grant.layers else earlier_grant.beam_index
